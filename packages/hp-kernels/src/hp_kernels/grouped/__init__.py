"""A matmul for each expert of a mixture, whose numbers of tokens the host never reads."""
