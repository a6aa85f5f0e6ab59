"""Reads the rows behind an address, or of a collection in memory."""
