"""Hooks, the registry, and the built-in sources, stages and codecs."""
