"""The methods of a pipeline that keep some of its samples, the same in every epoch."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

from feedline.core.batch import Array
from feedline.core.digest import call_text, derive_key, digest
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.lineage import Lineage
from feedline.pipelines.nodes.node import Node, check_limits
from feedline.pipelines.nodes.split import split
from feedline.pipelines.nodes.where import where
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
    ) -> dict[str, Self]:
        """Divide the samples at random into disjoint parts, which are the same in every epoch.

        Take all the parts from one call. A source with other arguments or content, or another seed,
        is divided differently, so its parts may overlap these.

        Args:
            fractions: ``{name: share}``. The shares add up to 1, or are counts that add up to the
                length. Sizes are approximate where samples must stay together.
            seed: Seeds the division. By default, the last seed given earlier in the chain, else 0.
            stratify: A field whose classes are each divided in those shares.
            group: A field whose samples stay in one part if they have the same value. By default,
                samples made from one original stay together, such as repeats or the patches of a
                tile. False keeps none together.

        Returns:
            ``{name: pipeline}``. Each part keeps its samples in their present order.

        Raises:
            UsageError: If the shares do not add up, there are fewer groups than parts, or this
                follows ``shuffle``, ``balance``, ``mix`` or ``redraw``, where samples would leak
                between the parts.

        Example:
            >>> parts = fl.source("gaussian", size=100).split({"train": 0.8, "valid": 0.2})
            >>> len(parts["train"]), len(parts["valid"])
            (80, 20)
        """
        lineage, key = self._lineage.keyed("split", seed)
        if self._node.group_runs() is not None:
            # Tiles are known by their content, so every grid over them can rank them alike.
            key = derive_key(lineage.seed, "split")
        call = call_text("split", fractions, seed=lineage.seed, stratify=stratify, group=group)
        return {
            name: type(self)(part, lineage.part(f"{call}[{name!r}]", part.stamp))
            for name, part in split(self._node, fractions, stratify, group, key).items()
        }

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
                changes the field, or this follows ``balance``, ``mix``, ``redraw`` or
                ``shuffle().take()``, which give other samples in each epoch.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> data.where("x", lambda x: x % 2 == 0).column("x")
            array([0, 2, 4])
        """
        if not callable(predicate):
            raise UsageError(f"where() takes a function, such as lambda v: v == {predicate!r}")
        node, keep = where(self._node, field, predicate)
        return type(self)(node, self._lineage.part(call_text("where", field), digest(keep)))
