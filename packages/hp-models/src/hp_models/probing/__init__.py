"""Checks on a tiny random copy of a model, which find the fastest exact way to run it."""
