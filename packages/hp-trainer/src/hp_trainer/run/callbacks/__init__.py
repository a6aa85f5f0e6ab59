"""A run's own callbacks. `session.py` lists them in the order in which they are called."""
