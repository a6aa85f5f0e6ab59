"""One reader for each kind of file. `sources/files.py` chooses among them."""
