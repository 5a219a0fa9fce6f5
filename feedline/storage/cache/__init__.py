"""Keeping files at hand: in the disk cache, in memory maps and in the page cache."""
