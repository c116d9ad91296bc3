"""Exchanges between processes, and passes through sharded models."""
