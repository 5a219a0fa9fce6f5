"""The loader: the only part that knows about ranks, threads and devices."""
