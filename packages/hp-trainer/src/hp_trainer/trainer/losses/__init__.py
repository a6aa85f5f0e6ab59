"""The losses beside the cross-entropy: any function of log-probabilities, and sums over groups."""
