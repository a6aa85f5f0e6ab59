"""The models that are only read: a teacher, and the reference."""
