"""Handing pipelines and streams to the shard writer."""
