"""Batches, errors, digests, limits, locks and chunk sizes. Imports no other layer."""
