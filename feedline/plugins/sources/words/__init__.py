"""LightRNN's row and column streams from plain text."""
