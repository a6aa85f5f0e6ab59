"""Scoring generated answers against the records' own, for a run's evaluations and for `eval`."""
