"""Small real runs, healthy or with one planted fault, to score the findings. Run `python -m benchmarks.faults -h`."""
