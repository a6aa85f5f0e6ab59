"""The attention primitive and its kernels."""
