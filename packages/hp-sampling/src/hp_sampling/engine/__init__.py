"""The generation engine: a scheduler, a paged cache with shared prefixes, and the passes of a model."""
