"""Attention over ranges of packed tokens: one operator, and the backends that it chooses between."""
