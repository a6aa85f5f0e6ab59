"""The comparison of one step in a layout with the same step in plain transformers."""
