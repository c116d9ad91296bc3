"""The still figures for loggers, notebooks and papers."""
