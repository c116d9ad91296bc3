"""Speed and memory against their floors. Run `python -m benchmarks --help`."""
