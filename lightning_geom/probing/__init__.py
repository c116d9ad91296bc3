"""From a model and its data to one matrix of rows per layer, leaving both as they were."""
