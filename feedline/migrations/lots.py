"""The shards of both earlier releases have origins, but no lots."""

import re

from feedline.kernels.origins import MIXED
from feedline.shards.format.index import Index

_MIXING = re.compile(r"\.pack\(|\.apply\('mixup'")


def lot_of(index: Index) -> int:
    """Whether their rows were mixed shows only in the text of what wrote them."""
    texts = [index.pipeline, *(each.pipeline for each in index.earlier)]
    return int(MIXED) if any(map(_MIXING.search, texts)) else 0
