"""A run's folder: its files, its lock, and which checkpoint a run may resume from."""
