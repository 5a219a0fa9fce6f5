"""A pipeline's samples as the shard writer takes them."""

import functools
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.numbering import aligned
from feedline.contract.request import FOR_STORAGE
from feedline.core.batch import ORIGIN, Array, Batch, Indices
from feedline.core.errors import UsageError
from feedline.kernels.origins import LOT_COLUMN, Families, with_families
from feedline.pipelines.nodes.combine.renumbering import renumbered
from feedline.pipelines.nodes.select.subset import Subset
from feedline.pipelines.plan.node import Node, walk
from feedline.pipelines.plan.origins import Kinship
from feedline.pipelines.plan.reading import read_at
from feedline.pipelines.plan.tree import code_of, name_sample, sources_among
from feedline.pipelines.writing.claiming import Write
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.planning import Samples


class NewSamples(NamedTuple):
    write: Write
    kinship: Kinship

    def samples(self) -> Samples:
        node = self.write.built.node
        first, *others = sources_among(walk(node))
        is_alone = not others and first.adapter.traits.families is None
        return self.write.samples(
            source=first.identity if is_alone else None,
            count=node.size,
            read=functools.partial(_read_for_storage, node),
            name_sample=functools.partial(name_sample, node),
            row_wise=code_of(node).row_wise,
            origin_columns=functools.partial(_origin_columns, self.kinship),
            families=self.kinship.families,
        )

    def after(self, families: Families) -> Self:
        """As they go into a set that has these families."""
        joined = with_families(families, [self.kinship.families])
        return self._replace(kinship=replace(self.kinship, families=joined))

    def numbered_as(self, stored: Facts) -> Self:
        """With the set's numbers for the classes and the look-ups that it has."""
        built = self.write.built
        if stored.records.main("class_to_idx") and not built.facts.records.main("class_to_idx"):
            raise refused_append(
                "it names its classes, and the new samples do not",
                "If their numbers mean the same, say so with with_meta(class_to_idx=...).",
            )
        try:
            old, new = aligned([stored, built.facts])
            built = renumbered(built, new)
        except UsageError as error:
            raise refused_append(str(error).removesuffix("."), "") from None
        whole = Facts.of_parts([old.facts, new.facts])
        dispute = whole.dispute(also=["figures"])
        if not dispute and "normalize" in stored.meta and "normalize" in new.facts.lost_in(whole):
            dispute = "normalize has scaled it by other figures. Give its meta['normalize']"
        if dispute:
            raise refused_append(dispute.removesuffix("."), "")
        return self._replace(write=replace(self.write, built=built))

    def only(self, keep: Array) -> Self:
        if keep.all():
            return self
        built = self.write.built
        kept = Subset.of(built.node, keep)
        lineage = built.lineage.then_ordering(f"subset(<{kept.size:,} new>)", selection=kept.stamp)
        return self._replace(write=replace(self.write, built=built.then(kept, lineage)))


def _read_for_storage(node: Node, positions: Indices) -> Batch:
    """The request must not be pickled for Ray, since nodes know ALL_FIELDS by its identity."""
    return read_at(node, positions, FOR_STORAGE)


def _origin_columns(kinship: Kinship, batch: Batch, positions: Indices) -> dict[str, Array]:
    names, lots = kinship.settled(np.asarray(batch[ORIGIN]))
    return {ORIGIN: names, LOT_COLUMN: lots}
