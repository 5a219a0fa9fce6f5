"""Putting values for patches back onto the map."""
