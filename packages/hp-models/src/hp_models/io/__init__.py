"""Reading a model from a folder or the Hub, and exporting it in the same format."""
