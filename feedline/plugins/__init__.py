"""The built-in sources, stages and codecs. They use the contract as any other plugin does."""
