"""Encodes a Record as token ids and loss weights."""
