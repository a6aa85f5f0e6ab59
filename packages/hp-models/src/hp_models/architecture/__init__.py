"""A model's structure: building it without weights, and what its config says about it."""
