"""Parses a row of any known shape into a Record."""
