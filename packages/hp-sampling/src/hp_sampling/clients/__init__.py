"""Clients of servers that generate."""
