"""Processes: the mesh, the launcher, signals, the watchdog and process-wide settings."""
