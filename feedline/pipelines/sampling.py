"""The methods of a pipeline that decide what each epoch draws, and in which order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

from feedline.contract.signatures import takes
from feedline.core.checking import whole_number
from feedline.core.digest import call_text, digest
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.balance import balance
from feedline.pipelines.nodes.length import Repeat, Take
from feedline.pipelines.nodes.node import LONGEST_EPOCH, Node
from feedline.pipelines.nodes.redraw import Redraw
from feedline.pipelines.nodes.shuffle import Shuffle, Windowed, WindowedShuffle
from feedline.pipelines.released import FIXED_CYCLE, keeps_twin
from feedline.pipelines.selecting import Selecting


class Sampling(Selecting):
    __slots__ = ()

    @keeps_twin
    def shuffle(
        self, seed: int | None = None, *, window: int | None = None, lanes: int = 8
    ) -> Self:
        """Put the samples in a new random order in each epoch.

        By default the order is global, and is computed without a table, so it needs no memory. For
        remote shards, or data that outgrows the disk cache, give ``window``. The ``blocks`` are
        then permuted and cut into lanes, and each lane is shuffled a few blocks at a time. A rank
        needs about ``window * lanes / world_size`` blocks at once.

        Args:
            seed: Seeds the order. By default, the last seed given earlier in the chain, else 0.
            window: How many blocks of a lane are shuffled together. None gives a global order.
            lanes: How many lanes a windowed order has. Ranks read different blocks if it is a
                multiple of the world size.

        Returns:
            A pipeline that has each sample once in every epoch.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(5)}).shuffle(seed=1)
            >>> data.read(range(10))["x"].reshape(2, 5)  # Two epochs.
            array([[4, 2, 1, 3, 0],
                   [0, 3, 1, 4, 2]])
        """
        lineage, key = self._lineage.keyed("shuffle", seed)
        windowing = _windowing(window, lanes)
        kind = WindowedShuffle if windowing else Shuffle
        call = call_text("shuffle", seed=lineage.seed, **windowing)
        node = kind(self._node, key, **windowing)
        return type(self)(node, lineage.then_ordering(call, **_blocks_stamp(node)))

    @keeps_twin
    def balance(
        self,
        by: str = "label",
        weights: Mapping[Any, float] | Sequence[float] | Literal["equal", "sqrt"] | None = None,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
    ) -> Self:
        """Draw samples in random order, with the classes in chosen shares.

        No sample repeats before its whole class has been used, also across epochs, and each repeat
        is augmented afresh. Shares are exact to within a few samples in each epoch. This reads the
        column ``by`` now, and keeps 4 bytes a sample.

        Args:
            by: The field that holds each sample's class. It may also be a row of booleans, and a
                sample then belongs to each class that is true.
            weights: None or ``"equal"`` for equal shares; ``"sqrt"`` for shares that follow the
                square root of each class's size; a list with a weight for every class from 0 on; or
                ``{class: weight}``. In a dict, a class is given by its value or by its name in
                ``meta["class_to_idx"]``, and one that is not listed is left out.
            size: The number of samples in an epoch. By default, as many as now.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            window: As for ``shuffle``. Shares then hold over an epoch, but only roughly in a batch,
                and each draw of an epoch takes 8 more bytes.
            lanes: As for ``shuffle``.

        Returns:
            A pipeline of ``size`` samples, which needs no further ``shuffle``.

        Raises:
            UsageError: If a class has a weight but no samples, a random stage changes ``by``, or
                this follows ``balance``, ``mix``, ``redraw`` or ``shuffle().take()``, which give
                other samples in each epoch.

        Example:
            >>> data = fl.source("arrays", data={"label": [0] * 9 + [1]})
            >>> np.bincount(data.balance("label").column("label"))
            array([5, 5])
            >>> np.bincount(data.balance("label", {0: 1, 1: 3}, size=20).column("label"))
            array([ 5, 15])
        """
        lineage, key = self._lineage.keyed("balance", seed)
        windowing = _windowing(window, lanes)
        length = self._node.size if size is None else whole_number("size", size)
        node = balance(self._node, by, weights, length, key, windowing, lineage.is_twin)
        settings = {"size": length, "seed": lineage.seed, **windowing}
        call = call_text("balance", by, weights=weights, **settings)
        deciding = call_text("balance", by, **settings)
        stamps = {"selection": node.classes.stamp, **_blocks_stamp(node)}
        if node.in_tiers:
            lineage, stamps = lineage.mended(FIXED_CYCLE), stamps | {"schedule": "in tiers"}
        return type(self)(node, lineage.then_ordering(call, deciding, **stamps))

    @keeps_twin
    def redraw(
        self,
        predicate: Callable[..., Any],
        *,
        seed: int | None = None,
        max_tries: int = 1000,
        thread_safe: bool = False,
    ) -> Self:
        """Replace each sample that a test rejects with another, drawn at random.

        Samples are judged as they are read, so nothing is scanned first, and each rejection costs
        one more read. Replacements are augmented afresh and judged in turn. A sample may therefore
        occur several times in an epoch.

        Args:
            predicate: ``predicate(sample)``, which returns whether to keep the sample. If it has a
                parameter named ``rng``, it gets a NumPy generator seeded for that position.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            max_tries: How many samples in a row may be rejected for one position. After that,
                reading it raises ``SampleError``.
            thread_safe: Whether the predicate may be called from several threads at once.

        Returns:
            A pipeline of the same length, all of whose samples pass the test.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(6)})
            >>> large = data.redraw(lambda sample: sample["x"] >= 4)
            >>> len(large), np.unique(large.column("x"))
            (6, array([4, 5]))
        """
        takes(predicate, "rng")
        lineage, key = self._lineage.keyed("redraw", seed)
        tries = whole_number("max_tries", max_tries)
        node = Redraw(self._node, predicate, tries, thread_safe, key)
        call = call_text("redraw", predicate, seed=lineage.seed)
        return type(self)(node, lineage.then_ordering(call))

    @keeps_twin
    def take(self, n: int) -> Self:
        """Keep the first ``n`` samples of each epoch.

        After ``shuffle`` they are other samples in every epoch. For a fixed random subset, use
        ``split``.

        Args:
            n: How many to keep, at least 1.

        Returns:
            A pipeline of ``n`` samples, or this one if it has no more than that.

        Example:
            >>> fl.source("arrays", data={"x": np.arange(6)}).take(2).column("x")
            array([0, 1])
        """
        count = whole_number("the n of take()", n)
        if count >= self._node.size:
            return self
        return type(self)(Take(self._node, count), self._lineage.then_ordering(f"take({count})"))

    @keeps_twin
    def repeat(self, k: int) -> Self:
        """Join ``k`` epochs into one, as for writing several augmented copies of each sample.

        Args:
            k: How many epochs to join, at least 1. Each keeps its own order and augmentation.

        Returns:
            A pipeline that is ``k`` times as long.

        Raises:
            UsageError: If an epoch would have more than 10**15 samples.

        Example:
            >>> fl.source("arrays", data={"x": [7, 8]}).repeat(3).column("x")
            array([7, 8, 7, 8, 7, 8])
        """
        times = whole_number("the k of repeat()", k)
        if self._node.size * times > LONGEST_EPOCH:
            raise UsageError(f"repeat({times}) gives more than {LONGEST_EPOCH:,} samples")
        node = Repeat(self._node, times)
        return type(self)(node, self._lineage.then_ordering(f"repeat({times})"))


def _blocks_stamp(node: Node) -> dict[str, str]:
    return {"blocks": digest(node.parent.blocks)} if isinstance(node, Windowed) else {}


def _windowing(window: int | None, lanes: int) -> dict[str, int]:
    lanes = whole_number("lanes", lanes)
    return {} if window is None else {"window": whole_number("window", window), "lanes": lanes}
