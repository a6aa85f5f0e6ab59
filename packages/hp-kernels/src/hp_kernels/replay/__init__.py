"""A step that is captured once and replayed with no Python: a CUDA graph, or a CPU's list of kernels."""
