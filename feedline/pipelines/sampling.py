"""The methods of a pipeline that decide what each epoch draws, and in which order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np

from feedline.contract.signatures import takes
from feedline.core.batch import Array
from feedline.core.checking import whole_number
from feedline.core.digest import call_text, digest
from feedline.core.errors import UsageError
from feedline.pipelines.nodes.draw.balance import Balance, Goal, balance
from feedline.pipelines.nodes.draw.redraw import Redraw
from feedline.pipelines.nodes.draw.shuffle import Shuffle, Windowed, WindowedShuffle
from feedline.pipelines.nodes.draw.weighted import sample
from feedline.pipelines.nodes.meta import with_meta
from feedline.pipelines.nodes.select.length import Repeat, Take
from feedline.pipelines.nodes.select.listed import reorder
from feedline.pipelines.nodes.select.repeat_each import repeat_each
from feedline.pipelines.plan.node import LONGEST_EPOCH, Node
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
        by: str | Sequence[str] = "label",
        weights: Mapping[Any, float] | Sequence[float] | Literal["equal", "sqrt"] | None = None,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
        max_repeats: int | None = None,
        background: float | None = None,
    ) -> Self:
        """Draw samples in random order, with the classes in chosen shares.

        Each class is used up before its samples come again, also across epochs, except that a
        repeat may overtake up to 512 of the class's draws. Each repeat is augmented afresh. Shares
        are exact to within a few samples in each epoch. This reads the column ``by`` now, and keeps
        4 bytes a sample.

        For a column of shares, or with ``max_repeats``, it fits a weight for each sample instead,
        and draws as ``sample`` does. The delivered shares then come as near to the target as
        ``max_repeats`` allows, and ``meta["expected_shares"]`` says what they are. The share of
        no data in land cover's ``shares`` is left out, unless ``weights`` gives it one.

        Args:
            by: The field that holds each sample's class. It may also be a row of booleans or a
                list of labels, and a sample then belongs to each of those classes; or a row of
                floats, with each class's share of the sample. With a list of fields, each
                combination of their values is a class, named by a tuple.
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
            max_repeats: The most draws of one sample in an epoch as long as the data. By default 20
                for a column of shares, and otherwise no limit.
            background: The share of the draws that goes to samples with no class. By default they
                are left out, with a warning.

        Returns:
            A pipeline of ``size`` samples, which needs no further ``shuffle``.

        Raises:
            UsageError: If a class has a weight but no samples, a random stage changes ``by``, or
                this follows a step that gives other samples in each epoch, such as ``balance``,
                ``mix`` or ``shuffle().take()``.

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
        goal = Goal.checked(by, weights, max_repeats, background)
        node, meta = balance(self._node, goal, length, key, windowing, lineage.is_twin)
        settings = {"size": length, "seed": lineage.seed, **windowing}
        extras = {"max_repeats": max_repeats, "background": background}
        call = call_text("balance", by, weights=weights, **settings, **extras)
        deciding = call_text("balance", by, **settings)
        stamps = {"selection": node.stamp, **_blocks_stamp(node)}
        if isinstance(node, Balance) and node.in_tiers:
            lineage, stamps = lineage.mended(FIXED_CYCLE), stamps | {"schedule": "in tiers"}
        lineage = lineage.then_ordering(call, deciding, **stamps)
        return type(self)(with_meta(node, meta) if meta else node, lineage)

    @keeps_twin
    def sample(
        self,
        weights: str | Sequence[float] | Array,
        size: int | None = None,
        *,
        seed: int | None = None,
        window: int | None = None,
        lanes: int = 8,
    ) -> Self:
        """Draw samples in random order, in proportion to a weight for each.

        In every epoch a sample comes ``size * weight / sum(weights)`` times, rounded up or down at
        random, and each repeat is augmented afresh. This keeps under 9 bytes a sample.

        Args:
            weights: The field that holds each sample's weight, or an array of them in the order of
                the samples. A sample with weight 0 is never drawn.
            size: The number of samples in an epoch. By default, as many as now. For repeat factors,
                give their sum, rounded.
            seed: Seeds the random draws. By default, the last seed given earlier in the chain, else
                0.
            window: As for ``shuffle``.
            lanes: As for ``shuffle``.

        Returns:
            A pipeline of ``size`` samples, which needs no further ``shuffle``.

        Raises:
            UsageError: If the weights are negative, all zero or not one for each sample, an array
                of them follows ``shuffle``, or this follows a step that gives other samples in each
                epoch, such as ``balance`` or ``mix``.

        Example:
            >>> data = fl.source("arrays", data={"id": [0, 1, 2]})
            >>> np.bincount(data.sample([3, 0, 1], size=8).column("id"))
            array([6, 0, 2])
        """
        lineage, key = self._lineage.keyed("sample", seed)
        windowing = _windowing(window, lanes)
        length = self._node.size if size is None else whole_number("size", size)
        node = sample(self._node, weights, length, key, windowing)
        settings = {"size": length, "seed": lineage.seed, **windowing}
        deciding = call_text("sample", **settings)
        call = call_text("sample", weights, **settings) if isinstance(weights, str) else deciding
        stamps = {"weights": node.stamp, **_blocks_stamp(node)}
        return type(self)(node, lineage.then_ordering(call, deciding, **stamps))

    @keeps_twin
    def reorder(
        self,
        fn: Callable[[int, np.random.Generator], Any],
        size: int | None = None,
        *,
        seed: int | None = None,
    ) -> Self:
        """Let a sampler of your own give each epoch's order, as for a curriculum.

        Every rank calls it for itself, possibly on a worker and ahead of time, so its result must
        follow from its arguments alone. An index that comes again is augmented afresh.

        Args:
            fn: ``fn(epoch, rng)``, which returns that epoch's indices, or a list of batches of
                them. ``rng`` is a NumPy generator seeded for that epoch.
            size: How many indices every epoch has. By default, as many as epoch 0.
            seed: Seeds ``rng``. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A pipeline of ``size`` samples.

        Raises:
            UsageError: If ``fn`` fails, gives a bad index or another number of them, or gives two
                orders for epoch 0; or if this follows ``shuffle`` or another random order.

        Example:
            >>> data = fl.source("arrays", data={"x": [10, 11, 12]})
            >>> data.reorder(lambda epoch, rng: [epoch, 0]).read(range(6))["x"]
            array([10, 10, 11, 10, 12, 10])
        """
        lineage, key = self._lineage.keyed("reorder", seed)
        length = None if size is None else whole_number("size", size)
        node, stamp = reorder(self._node, fn, length, key)
        settings = {"size": node.size, "seed": lineage.seed}
        call, deciding = call_text("reorder", fn, **settings), call_text("reorder", **settings)
        return type(self)(node, lineage.then_ordering(call, deciding, first=stamp))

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

    @keeps_twin
    def repeat_each(self, k: int) -> Self:
        """Give each sample ``k`` times running, augmented afresh each time.

        The repeats are at consecutive positions, so they go to different ranks of one step.

        Args:
            k: How many times, at least 1.

        Returns:
            A pipeline that is ``k`` times as long.

        Raises:
            UsageError: If an epoch would have more than 10**15 samples.

        Example:
            >>> fl.source("arrays", data={"x": [7, 8]}).repeat_each(3).column("x")
            array([7, 7, 7, 8, 8, 8])
        """
        times = whole_number("the k of repeat_each()", k)
        lineage = self._lineage.then_ordering(f"repeat_each({times})")
        return type(self)(repeat_each(self._node, times), lineage)


def _blocks_stamp(node: Node) -> dict[str, str]:
    return {"blocks": digest(node.parent.blocks)} if isinstance(node, Windowed) else {}


def _windowing(window: int | None, lanes: int) -> dict[str, int]:
    lanes = whole_number("lanes", lanes)
    return {} if window is None else {"window": whole_number("window", window), "lanes": lanes}
