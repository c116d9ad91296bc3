"""Drawing samples from the user's data, and looking into batches."""
