"""All that knows an earlier release. It is entered only when a stored thing does not match."""
