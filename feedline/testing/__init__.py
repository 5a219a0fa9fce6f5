"""Checks for plugin authors. Each raises an AssertionError that lists faults and their remedies."""

from feedline.testing.codecs import check_codec
from feedline.testing.sources import check_source
from feedline.testing.stages import check_stage

__all__ = ["check_codec", "check_source", "check_stage"]
