"""Common layers computed in fewer passes over memory, and with less kept for backward."""
