"""The operators of a decoding step: attention to a paged cache, and the choice of a token."""
