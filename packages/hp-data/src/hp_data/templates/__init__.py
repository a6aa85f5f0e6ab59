"""Applies chat templates, finds the assistant's turns in their output, and checks what they drop."""
