"""A run's data set, the records of each step, and loading them ahead."""
