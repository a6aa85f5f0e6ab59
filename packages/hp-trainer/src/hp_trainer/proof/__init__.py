"""Evidence that a layout gives the one-device result."""
