"""One module for each command that needs torch."""
