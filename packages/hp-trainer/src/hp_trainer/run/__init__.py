"""A run in a folder: the checks before it, the loop, evaluation, guards, saving and resuming."""
