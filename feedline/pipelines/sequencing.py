"""The methods of a pipeline that arrange sequences into rows and steps."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from feedline.core import limits
from feedline.core.batch import NUMBERS
from feedline.core.checking import field_name, whole_number
from feedline.core.digest import call_text, digest
from feedline.core.errors import UsageError, listing
from feedline.pipelines.nodes.sequence.bucket import bucket
from feedline.pipelines.nodes.sequence.pack import NUMBERING, pack, shuffled_as
from feedline.pipelines.nodes.sequence.tracks import tracks
from feedline.pipelines.released import keeps_twin
from feedline.pipelines.sampling import Sampling

_LONGEST_ROW = 2**24


class Sequencing(Sampling):
    __slots__ = ()

    @keeps_twin
    def pack(
        self,
        field: str | Sequence[str],
        length: int,
        whole: bool = True,
        pad: float | Mapping[str, float] = 0,
        *,
        lengths: str | None = None,
        seed: int | None = None,
    ) -> Self:
        """Pack documents into rows of one length, with every token exactly once in an epoch.

        The number of rows is fixed, and other documents share them in each epoch. Add ``shuffle``
        to change the order of the rows too. Planning needs each document's length: shards and
        arrays know it, as does a source with a ``<field>_length`` column, and anything else is
        read once now. The plan keeps about 20 bytes a document.

        Args:
            field: The field of tokens, or a list of fields that are equally long in each sample.
                Rows have no other field of the documents.
            length: The number of tokens in a row.
            whole: If true, only a document that is longer than a row is cut, and rows end in a
                little padding. If false, documents are joined and cut anywhere, and only the last
                row is padded.
            pad: What to pad with, or ``{field: value}``, with 0 for the fields that it leaves out.
            lengths: A column that holds each document's length, to spare reading them.
            seed: Seeds the packs. By default, the last seed given earlier in the chain, else 0.

        Returns:
            A pipeline of rows. Each has the packed fields in their own dtypes; ``position_ids``
            (int64), which count from 0 in each piece and in the padding; and ``document_ids``
            (int32), which number the pieces of the row from 0, with -1 on padding.

        Raises:
            UsageError: If a random stage changes the lengths, or this follows a step that gives
                other samples in each epoch, such as ``mix`` or ``balance``. Pack each part instead.

        Example:
            >>> documents = fl.source("arrays", data={"tokens": [[5, 6, 7], [8, 9]]})
            >>> row = documents.pack("tokens", 6)[0]
            >>> row["tokens"], row["position_ids"]
            (array([5, 6, 7, 8, 9, 0]), array([0, 1, 2, 0, 1, 0]))
            >>> row["document_ids"]
            array([ 0,  0,  0,  1,  1, -1], dtype=int32)
        """
        fills = _fills(field, pad)
        row_length = whole_number("the length of pack()", length, most=_LONGEST_ROW)
        if not isinstance(whole, bool):
            raise UsageError(f"the whole of pack() must be True or False, not {whole!r}")
        by = None if lengths is None else field_name("the lengths of pack()", lengths)
        lineage, key = self._lineage.keyed("pack", seed)
        node = pack(self._node, fills, row_length, whole, by, key)
        settings = {"length": row_length, "whole": whole, "seed": lineage.seed}
        call = call_text("pack", field, **settings, pad=pad)
        stamp = digest(node.documents.lengths, node.documents.group_starts)
        lineage = lineage.then_ordering(call, call_text("pack", **settings), lengths=stamp)
        return type(self)(shuffled_as(self._node, node), lineage)

    @keeps_twin
    def bucket(self, by: str, size: int, pool: int = 50, *, seed: int | None = None) -> Self:
        """Give each run of ``size`` positions samples of like length, so that little is padded.

        The order is cut into pools. Each pool is sorted and cut into runs, and its runs are
        shuffled. Put it after ``shuffle``, ``balance`` or ``mix``, and before ``pad``.

        Args:
            by: A field of sequences, to sort by their length, or a column of numbers.
            size: The batch size times the world size, or a multiple of that. All ranks then get
                like lengths at each step.
            pool: How many runs are sorted together. More give less padding and a less random order.
                An epoch's last pool also takes the runs that are left over.
            seed: Seeds the order of the runs. By default, the last seed given earlier in the chain,
                else 0.

        Returns:
            A pipeline with the same samples in each epoch, in another order.

        Raises:
            UsageError: If there is no such field, or it holds neither sequences nor numbers.

        Example:
            >>> data = fl.source("arrays", data={"text": ["a", "bbbb", "cc", "ddddd"]})
            >>> sorted(batch["text"] for batch in data.shuffle().bucket("text", 2).loader(2))
            [['a', 'cc'], ['bbbb', 'ddddd']]
        """
        field = field_name("the by of bucket()", by)
        width = whole_number("the size of bucket()", size, most=limits.COUNT)
        runs = whole_number("the pool of bucket()", pool, most=limits.COUNT)
        lineage, key = self._lineage.keyed("bucket", seed)
        node = bucket(self._node, field, width, runs, key)
        call = call_text("bucket", field, size=width, pool=runs, seed=lineage.seed)
        return type(self)(node, lineage.then_ordering(call, values=node.stamp))

    @keeps_twin
    def tracks(self, n: int) -> Self:
        """Let position p + n continue position p, for a model that carries a state between steps.

        The epoch is cut into ``n`` runs of consecutive samples, which are read side by side. If
        they cannot be equally long, the first have one more sample, and the last step is short.

        Args:
            n: The batch size times the world size. Each row of a batch then continues the same row
                of the batch before, until the epoch ends.

        Returns:
            A pipeline of the same samples.

        Raises:
            UsageError: If this follows ``shuffle`` or another order in which no sample continues
                the one before.

        Example:
            >>> data = fl.source("arrays", data={"x": np.arange(7)}).tracks(2)
            >>> [batch["x"].tolist() for batch in data.loader(2)]
            [[0, 4], [1, 5], [2, 6], [3]]
        """
        count = whole_number("the n of tracks()", n, most=limits.COUNT)
        return type(self)(
            tracks(self._node, count), self._lineage.then_ordering(f"tracks({count})")
        )


def _fills(field: Any, pad: Any) -> dict[str, float]:
    given = field if isinstance(field, list | tuple) and field else [field]
    names = [field_name("the field of pack()", name) for name in given]
    if taken := [name for name in names if name in (*NUMBERING, "attention_mask")]:
        raise UsageError(
            f"pack() cannot pack {listing(taken)}. Leave that out: it makes position_ids and "
            "document_ids itself, and with an attention_mask documents would see each other."
        )
    fills = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(names, pad)
    if fills.keys() - set(names) or not all(isinstance(each, NUMBERS) for each in fills.values()):
        raise UsageError(
            f"the pad of pack() must be a number, or a dict of numbers for {listing(names)}, not "
            f"{pad!r}"
        )
    return {name: fills.get(name, 0) for name in names}
