"""Parameter groups and the optimizers that update each rank's shards."""
