"""Adding a pipeline's samples to a finished set, except those that it holds already."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from feedline.contract.facts import Facts
from feedline.contract.values.pictures import codec_for_new_values
from feedline.core.errors import ShardError
from feedline.kernels.origins import LOT_COLUMN, MARKS, place_of
from feedline.pipelines.plan.node import every_position
from feedline.pipelines.plan.origins import origins
from feedline.pipelines.plan.reading import thread_count
from feedline.pipelines.plan.tree import code_of
from feedline.pipelines.writing.encoding import CodecChoice
from feedline.pipelines.writing.samples import NewSamples
from feedline.shards.format.index import Index, tar_name
from feedline.shards.writing.destination import BusyError, OtherSetError
from feedline.shards.writing.growing import refused_append
from feedline.shards.writing.holdings import Held, Holdings
from feedline.shards.writing.notes import notes_among
from feedline.shards.writing.planning import Plan, plan_name
from feedline.shards.writing.set_writer import explaining_failures

#: Writes after that set, or as the first write. Gives the set's version, if it is whole then.
_WriteAfter = Callable[[NewSamples, CodecChoice, Index | None], int | None]


def append_to(index: Index, write: _WriteAfter, new: NewSamples, choice: CodecChoice) -> int | None:
    folder = new.write.folder
    try:
        with explaining_failures(folder):
            return _Append(index, write, choice).of(new)
    except OtherSetError as error:
        raise ShardError(
            f"another append to {folder} is under way, or was left unfinished. Let it end, or run "
            "its call again, and then repeat this one. To give it up instead, delete the files "
            f"named .writing-*, and the shards and .idx files from {tar_name(len(index.shards))} "
            "on, as long as index.json does not list them."
        ) from error


class _Append:
    def __init__(self, index: Index, write: _WriteAfter, choice: CodecChoice) -> None:
        self._index, self._write, self._first_choice = index, write, choice
        self._choice = _with_codecs_of(index.at(1), choice)
        self._sizes = [index.starts[each.stop] - index.starts[each.start] for each in index.writes]

    def of(self, new: NewSamples) -> int | None:
        """An earlier write that may have been this one is run again, which also repairs it."""
        index, folder, count = self._index, new.write.folder, new.write.built.node.size
        notes = notes_among(folder.names())
        noted = {note.first_shard for note in notes if note.whole == new.write.grounds.whole}
        for version, shards in enumerate(index.writes, 1):
            if shards.start in noted and self._ran_again(version, new):
                return version
        holdings = Holdings(folder, index)
        for version, shards in enumerate(index.writes, 1):
            # A first write that has no lots may have stored the same samples in other bytes.
            is_other_kind = version == 1 and LOT_COLUMN not in index.shards[0].columns
            is_unknown = is_other_kind or not holdings.damaged.isdisjoint(shards)
            if is_unknown and self._sizes[version - 1] == count and self._ran_again(version, new):
                return version
        new.write.check_parts_agree(index)
        new, held = self._without_held(new, index, holdings)
        if not held.rows.all():
            return self._write(new, self._choice, index)
        if held.are_its_own:
            grounds = new.write.grounds._replace(are_compared=True)
            self._ran_again(held.version, new._replace(write=replace(new.write, grounds=grounds)))
        return held.version

    def _ran_again(self, version: int, new: NewSamples) -> bool:
        base = self._index.at(version - 1) if version > 1 else None
        if base:
            holdings = Holdings(new.write.folder, base)
            is_whole = self._sizes[version - 1] == new.write.built.node.size
            new = (
                _fitted(new, base, holdings)
                if is_whole
                else self._without_held(new, base, holdings)[0]
            )
        try:
            choice = self._choice if base else self._first_choice
            self._write(new.after(self._index.families), choice, base)
        except BusyError:
            raise
        except OtherSetError:
            return False
        return True

    def _without_held(
        self, given: NewSamples, base: Index, holdings: Holdings
    ) -> tuple[NewSamples, Held]:
        """The samples to add after ``base``; all of them if it holds them all."""
        given = _fitted(given, base, holdings)
        write, node, new = given.write, given.write.built.node, given.after(base.families)
        plan = Plan(new.samples(), self._choice, write.samples_per_shard, base)
        own = origins(node, every_position(node))
        threads = thread_count(code_of(node), None)
        names = new.kinship.settled(own)[0]
        held = holdings.among(plan, names, min(threads, plan.most_threads))
        if not held.rows.any() and write.grounds.whole:
            _refuse_same_call(
                base,
                plan,
                [np.array_equal(names, holdings.stored.names[s]) for s in holdings.spans],
            )
        if held.start is not None and len(given.kinship.families) == 1:
            # A list that has grown goes on counting its rows, so that the set is split as it is.
            place = place_of(holdings.stored.lots[held.start])
            grown = given.after(dict.fromkeys(given.kinship.families, place) | base.families)
            if place and grown.kinship.settled(own[:1])[0] == holdings.stored.names[held.start]:
                new = grown
        return new if held.rows.all() else new.only(~held.rows), held


def _fitted(new: NewSamples, base: Index, holdings: Holdings) -> NewSamples:
    """With the set's numbers for what both list, and its origins for the files that it has."""
    new, stored = new.numbered_as(Facts().given(base.meta)), holdings.stored
    is_named = stored.lots <= MARKS
    kinship = new.kinship.beside(
        new.write.built.node, stored.largest[is_named], stored.names[is_named]
    )
    return new._replace(kinship=kinship)


def _refuse_same_call(base: Index, plan: Plan, has_same_origins: list[bool]) -> None:
    """For samples of which the set has none."""
    for version in np.flatnonzero(has_same_origins).tolist():
        earlier = base.at(version) if version else None
        if base.at(version + 1).plan == plan_name(plan.samples.name, plan.settings, earlier):
            raise refused_append(
                "this same pipeline has added these samples to it, with other values (has a "
                "function changed?), and an append replaces nothing",
                "Write the set anew with overwrite=True. For a further variant of each sample, "
                "give a step of the pipeline another seed.",
            )


def _with_codecs_of(first: Index, choice: CodecChoice) -> CodecChoice:
    """Always those of the first write, so that a repeated append comes to the same plan."""
    preferred = dict(choice.preferred)
    for name, field in first.schema.items():
        codec = codec_for_new_values(field)
        if codec and not (name in preferred and choice.codecs(preferred[name]).extension == codec):
            preferred[name] = codec
    return replace(choice, preferred=preferred)
