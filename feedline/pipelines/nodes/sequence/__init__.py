"""Nodes that arrange sequences into rows and steps."""
