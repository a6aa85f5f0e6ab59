"""The command line that every app shares: `main.py` lists the commands, and each has a file."""
