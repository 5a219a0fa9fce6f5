"""The stages that a pipeline is a tree of. Each wraps its parents and never changes."""
