"""What is measured during a run, and where the metrics go."""
