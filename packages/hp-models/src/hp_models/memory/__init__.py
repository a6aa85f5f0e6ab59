"""Ways to hold and run a model in less memory: packed weights, an embedding on the host, MLPs in slices."""
