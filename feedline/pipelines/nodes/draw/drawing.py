"""What the nodes share that draw from a fixed order, and may draw a sample several times."""

from dataclasses import dataclass

from feedline.core.batch import Indices
from feedline.core.digest import derive_key
from feedline.core.errors import UsageError, warn
from feedline.core.runtime.locks import cached_property
from feedline.pipelines.nodes.draw.shuffle import Shuffle, windowed_orders
from feedline.pipelines.ordering.epochs import afresh
from feedline.pipelines.plan.node import Node, Wrapper
from feedline.pipelines.plan.tree import fixed_order, running, sources_among, walk


@dataclass(frozen=True, eq=False)
class Drawing(Wrapper):
    @cached_property
    def _most_epochs(self) -> int:
        """Epochs wrap before a position in any node below could overflow."""
        return 2**62 // max(each.size for each in walk(self.parent))

    def afresh(self, epochs: Indices, indices: Indices, repeats: Indices) -> Indices:
        """The parent's positions. A repeat is read in a spare epoch, for new augmentation."""
        return afresh(epochs, indices, repeats, self.parent.size, self._most_epochs)


def beneath_shuffles(node: Node, chooser: str, key: int, is_windowed: bool) -> tuple[Node, int]:
    """For a stage that replaces the shuffles before it: the node without them, and its new key.

    Their keys go into that key, so that their ``seed=`` still changes the order.
    """
    fixed = fixed_order(node, chooser)
    if not is_windowed and _loses_a_window(node):
        warn(
            f"{chooser} takes the place of the shuffle() before it, and so of its window=. Each "
            f"rank will fetch every file. Give window= to {chooser} itself."
        )
    return fixed, derive_key(key, *(each.key for each in walk(node) if isinstance(each, Shuffle)))


def _loses_a_window(node: Node) -> bool:
    windowed = windowed_orders(node)
    stores = (s.adapter.traits.store for each in windowed for s in sources_among(running(each)))
    return any(store and store.is_disk_cache for store in stores)


def refuse_shuffled(node: Node, chooser: str, given: str) -> None:
    """Numbers that the user worked out could be for the order before the shuffle, or after it."""
    if fixed_order(node, chooser) is not node:
        raise UsageError(
            f"{chooser} follows shuffle(), so it is unclear which samples its {given} mean. Leave "
            f"that shuffle() out: {chooser} decides the order anyway."
        )
