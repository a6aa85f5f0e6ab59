"""Chat templates: what they render, where turns lie in it, and what they drop."""
