"""The checkpoint format, and exporting from sharded parameters."""
