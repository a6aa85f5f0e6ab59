"""Addresses to rows."""
