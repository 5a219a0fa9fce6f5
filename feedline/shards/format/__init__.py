"""The files of a shard set, as ``docs/shard-format.md`` describes them."""
