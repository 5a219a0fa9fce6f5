"""The methods of a pipeline that keep some of its samples, the same in every epoch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from feedline.core.batch import Array
from feedline.core.checking import field_name
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.select.listed import subset
from feedline.pipelines.nodes.select.split import split, split_by_key
from feedline.pipelines.nodes.select.where import where
from feedline.pipelines.plan.lineage import Lineage
from feedline.pipelines.plan.node import Node, check_limits
from feedline.pipelines.released import keeps_twin
from feedline.pipelines.staging import Staging


class Selecting(Staging):
    __slots__ = ("_lineage", "_node")

    def __init__(self, node: Node, lineage: Lineage) -> None:
        check_limits(node.size, node.depth)
        self._node = node
        self._lineage = lineage

    @keeps_twin
    def split(
        self,
        fractions: Mapping[str, float],
        *,
        seed: int | None = None,
        stratify: str | None = None,
        group: str | Literal[False] | None = None,
        key: str | None = None,
    ) -> dict[str, Self]:
        """Divide the samples at random into disjoint parts, which are the same in every epoch.

        Without ``key``, take all the parts from one call. A source with other arguments or content,
        or another seed, is divided differently, so its parts may overlap these.

        Args:
            fractions: ``{name: share}``. The shares add up to 1, or are counts that add up to the
                length. Sizes are approximate where samples must stay together.
            seed: Seeds the division. By default, the last seed given earlier in the chain, else 0.
            stratify: A field whose classes are each divided in those shares.
            group: A field whose samples stay in one part if they have the same value. By default,
                samples made from one original stay together, such as repeats or the patches of a
                tile. False keeps none together.
            key: A field of ids, such as file names or patients. A sample's part then follows from
                its id, ``fractions`` and ``seed`` alone, so it stays as the data grows or changes.
                Sizes are approximate, ``seed`` is not inherited, and ``stratify``, ``group`` and
                counts cannot be given.

        Returns:
            ``{name: pipeline}``. Each part keeps its samples in their present order.

        Raises:
            UsageError: If the shares do not add up, there are fewer groups than parts, or this
                follows ``shuffle`` or another random order, where samples would leak between the
                parts.

        Example:
            >>> parts = fl.source("gaussian", size=100).split({"train": 0.8, "valid": 0.2})
            >>> len(parts["train"]), len(parts["valid"])
            (80, 20)
        """
        lineage, draws = self._lineage.keyed("split", seed)
        if self._node.group_runs() is not None:
            # Tiles are known by their content, so every grid over them can rank them alike.
            draws = derive_key(lineage.seed, "split")
        used_seed = 0 if key is not None and seed is None else lineage.seed
        if key is None:
            parts = split(self._node, fractions, stratify, group, draws)
        elif stratify is None and group is None:
            parts = split_by_key(self._node, fractions, key, derive_key(used_seed, "split by key"))
        else:
            raise UsageError(
                "split() takes key= with neither stratify= nor group=, since a sample's part must "
                "not depend on other samples. To keep groups together, make their field the key."
            )
        call = call_text(
            "split", fractions, seed=used_seed, stratify=stratify, group=group, key=key
        )
        return {
            name: type(self)(part, lineage.part(f"{call}[{name!r}]", part.stamp))
            for name, part in parts.items()
        }

    @keeps_twin
    def subset(self, indices: Sequence[int] | Array) -> Self:
        """Keep the samples at some indices, in that order, in every epoch.

        Args:
            indices: Whole numbers from 0 on, or one boolean for each sample. An index that comes
                again is augmented afresh. After ``shuffle`` they mean the order of epoch 0.

        Returns:
            A pipeline with a sample for each index.

        Raises:
            UsageError: If there is no index, one is outside the epoch, or this follows a step that
                gives other samples in each epoch, such as ``balance`` or ``mix``.

        Example:
            >>> fl.source("arrays", data={"x": [10, 11, 12]}).subset([2, 0]).column("x")
            array([12, 10])
        """
        node = subset(self._node, indices)
        return type(self)(node, self._lineage.part(f"subset(<{node.size:,} indices>)", node.stamp))

    @keeps_twin
    def where(self, field: str, predicate: Callable[[Array], Any]) -> Self:
        """Keep just the samples whose value of a field passes a test.

        This reads the column now, and keeps 4 bytes for each chosen sample. To judge whole samples,
        or values that augmentation changes, use ``redraw``.

        Args:
            field: The field or column to choose by.
            predicate: Called once, with the whole column as a read-only array. It returns one
                boolean for each sample.

        Returns:
            A pipeline of the matching samples.

        Raises:
            UsageError: If no sample matches, the predicate returns something else, a random stage
                changes the field, or this follows a step that gives other samples in each epoch,
                such as ``balance``, ``mix`` or ``shuffle().take()``.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> data.where("x", lambda x: x % 2 == 0).column("x")
            array([0, 2, 4])
        """
        if not callable(predicate):
            raise UsageError(f"where() takes a function, such as lambda v: v == {predicate!r}")
        node, keep = where(self._node, field_name("the field of where()", field), predicate)
        return type(self)(node, self._lineage.part(call_text("where", field), digest(keep)))
