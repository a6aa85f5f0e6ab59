"""Tokenizes whole sources into a cache, and gives their records an order."""
