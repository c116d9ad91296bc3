"""Stored runs and checkpoint state. `migrations.py` alone knows of earlier releases."""
