"""Showing text that comes from data."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(value: object) -> str:
    """With control characters escaped, so that a terminal does not act on them."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(value))
