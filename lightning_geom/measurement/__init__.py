"""One measurement: options, the pass over the probe, the quantities and the snapshot."""
