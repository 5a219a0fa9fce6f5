"""Files wherever they lie: folders, remote stores, the disk cache and memory maps."""
