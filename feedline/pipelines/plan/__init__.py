"""The contract of a node, a pipeline's calls, and functions over the tree of nodes."""
