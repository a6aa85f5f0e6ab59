"""Chooses the keys that the user has not set, from the data and the model."""
