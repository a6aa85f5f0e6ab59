"""The output head's cross-entropy: one operator, and its kernel for a CPU."""
