"""Where hp-kernels meets a transformers model: which kernels it needs, and which modules they replace."""
