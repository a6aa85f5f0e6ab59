"""Data parallelism: how a rank holds its parameters, and how their gradients are summed."""
