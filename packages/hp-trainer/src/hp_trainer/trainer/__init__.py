"""The Trainer: a model that can be stepped. It knows no run folder or data set, and prints nothing."""
