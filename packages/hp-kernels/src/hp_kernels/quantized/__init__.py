"""Frozen weights that stay quantized in memory, and are decoded for each matmul."""
