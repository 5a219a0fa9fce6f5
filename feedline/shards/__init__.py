"""Writing and reading shard sets. Codecs are handed in; pipelines are unknown here."""
