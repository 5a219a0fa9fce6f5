"""Nodes with several parents."""
