"""Checks on the real model: a layout against one device, and a run's invariants."""
