"""Sources that can only be iterated."""
