"""Holding samples in memory, for ``cache()``."""
