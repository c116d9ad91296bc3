"""Leaving the user's model and random generators as they were."""
