"""`sweep` and `compare`: several runs on the same held-out records, and which is the best."""
