"""The one memory estimate, and the `auto` settings that follow from it."""
