"""Batches, the source protocol, random keys and errors. Imports no other layer."""
