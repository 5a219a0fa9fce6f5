"""Where shards lie: local folders, and remote ones through fsspec."""
