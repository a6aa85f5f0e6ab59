"""Packs a step's samples into the micro-batches of each rank."""
