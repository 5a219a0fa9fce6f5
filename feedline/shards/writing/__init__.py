"""Writing tars, their sidecars and the index."""
