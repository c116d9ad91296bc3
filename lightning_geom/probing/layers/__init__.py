"""Running the user's computation, and reading one row per sample at each layer."""
