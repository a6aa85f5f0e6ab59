"""The config: its sections, and how it is read and checked."""
