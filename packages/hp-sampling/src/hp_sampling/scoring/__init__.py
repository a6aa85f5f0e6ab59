"""Scoring functions, which serve as metrics and as rewards. They have the signature of TRL's rewards."""
