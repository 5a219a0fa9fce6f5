"""Nodes that keep or repeat the samples that they are told to."""
