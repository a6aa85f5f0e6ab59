"""Checks, versions, tags and builds hp's packages. It is never published."""
