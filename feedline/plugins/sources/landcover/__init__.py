"""Patches of GeoTIFF imagery and its labels."""
