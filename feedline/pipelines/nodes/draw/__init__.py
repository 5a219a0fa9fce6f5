"""Nodes that draw each epoch's order at random."""
