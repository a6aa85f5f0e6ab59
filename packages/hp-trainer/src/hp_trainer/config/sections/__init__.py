"""The config's sections. The string under a key is its entry in the manual."""
