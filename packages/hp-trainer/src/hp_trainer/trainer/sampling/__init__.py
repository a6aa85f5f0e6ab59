"""Generating from a model that is being trained."""
