"""Fields whose numbers stand for entries of a list in ``meta``, when pipelines are combined.

``meta["lookups"]`` is ``{field: name of the list}``. Each part counts its own entries from 0, so a
combination needs one list for all, and has to renumber.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.contract.codec_adapter import Codecs
from feedline.contract.encoded import decoded
from feedline.contract.request import PLAIN, Request
from feedline.core.batch import Batch, Column, Indices
from feedline.pipelines.nodes.same_positions import SamePositions
from feedline.pipelines.plan.node import Node
from feedline.pipelines.plan.scanning import field_names


@dataclass(frozen=True, eq=False)
class Renumbered(SamePositions):
    field: str
    #: The new number for each old one.
    numbers: Indices
    entries: dict[str, Any]

    @property
    def meta(self) -> dict[str, Any]:
        return self.parent.meta | self.entries

    def read(self, positions: Indices, request: Request = PLAIN) -> Batch:
        batch = self.parent.read(positions, request)
        if self.field in batch:
            batch[self.field] = self.numbers[np.asarray(decoded(batch[self.field], Codecs()))]
        return batch

    def column(self, name: str, positions: Indices | None = None) -> Column:
        column = self.parent.column(name, positions)
        return self.numbers[np.asarray(column)] if name == self.field else column


def with_shared_lists(parts: Sequence[Node]) -> list[Node]:
    """An entry that several parts have gets one number."""
    shared = list(parts)
    for field, name in parts[0].meta.get("lookups", {}).items():
        metas = [part.meta for part in parts]
        if not all(each.get("lookups", {}).get(field) == name and name in each for each in metas):
            continue
        lists = [each[name] for each in metas]
        if all(each == lists[0] for each in lists):
            continue
        # A field that has been renamed cannot be renumbered, so its list must not be merged.
        if not all(field in field_names(part) for part in parts):
            continue
        texts = [[json.dumps(entry, sort_keys=True) for entry in each] for each in lists]
        distinct = dict.fromkeys(text for each in texts for text in each)
        places = {text: place for place, text in enumerate(distinct)}
        entries = {name: [*map(json.loads, distinct)]}
        shared = [
            Renumbered(part, field, np.array([places[text] for text in own]), entries)
            for part, own in zip(shared, texts, strict=True)
        ]
    return shared
