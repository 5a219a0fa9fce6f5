"""A stream's source, and finding out whether it divides itself between ranks."""

import copy
import inspect
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.contract.signatures import parameters_of
from feedline.core.errors import UsageError
from feedline.pipelines.streams import web_dataset

GIVEN_TO_FACTORIES = ("rank", "world_size", "epoch")

_SIGNS_OF_SPLITTING = {"get_rank", "RANK", "split_by_node", "rank", "process_index", "_distributed"}


@dataclass(frozen=True)
class StreamSource:
    name: str
    #: A function or class that makes an iterable, or else the iterable itself.
    what: Any
    arguments: dict[str, Any]
    fields: tuple[str, ...] | None
    #: Whether it yields only this rank's samples by itself; None to find out.
    partitioned: bool | None
    seeds_globals: bool
    key: int
    #: Of an object that keeps its place, so that each use can begin where the first did.
    first_state: Any

    def make(self, epoch: int, rank: int, world_size: int) -> tuple[Any, bool]:
        """The iterable, and whether it holds this rank's samples alone."""
        made, given = self.what, {}
        if callable(made) and (isinstance(made, type) or not hasattr(made, "__iter__")):
            offered = zip(GIVEN_TO_FACTORIES, (rank, world_size, epoch), strict=True)
            given = {name: value for name, value in offered if name in parameters_of(made)}
            made = made(**self.arguments | given)
        if callable(getattr(made, "set_epoch", None)):
            made.set_epoch(epoch)
        if self.partitioned or {"rank", "world_size"} <= given.keys():
            return made, self.partitioned is not False
        if web_dataset.is_web_dataset(made):
            return web_dataset.part_of(made, rank, world_size), True
        in_doubt = self.partitioned is None and world_size > 1
        if in_doubt and ("rank" in given or _seems_to_split(made)):
            raise UsageError(
                f"{self.name} seems to divide its samples between ranks by itself, and they must "
                "not be divided twice. Tell fl.stream(): partitioned=True if it does, else False."
            )
        if in_doubt and not isinstance(made, Sequence):
            warnings.warn(
                f"Nothing says how {self.name} is divided, so Feedline assumes that it yields the "
                f"same samples on all {world_size} ranks, and keeps one in {world_size} on each. "
                "If it finds its own rank's part, the others are lost. Tell fl.stream(): "
                "partitioned=True if it does, else False.",
                stacklevel=2,
            )
        return made, False


def _seems_to_split(made: Any) -> bool:
    parts = [made]
    for part in parts:  # A node graph, or a DataLoader, may wrap what splits.
        inner = (getattr(part, name, None) for name in ("source", "sampler", "iterable", "dataset"))
        parts += [each for each in inner if each is not None and len(parts) < 64]
    methods = [
        each for part in parts for kind in type(part).__mro__ for each in vars(kind).values()
    ]
    codes = [each.__code__ for each in methods if inspect.isfunction(each)]
    codes += [part.gi_code for part in parts if inspect.isgenerator(part)]
    words = (word for code in codes for word in (*code.co_names, *code.co_consts))
    wraps_web_dataset = any(map(web_dataset.is_web_dataset, parts))
    return wraps_web_dataset or any(type(w) is str and w in _SIGNS_OF_SPLITTING for w in words)


def is_node(made: Any) -> bool:
    return isinstance(made, getattr(sys.modules.get("torchdata.nodes"), "BaseNode", ()))


def state_of(made: Any) -> Any:
    """None if it cannot save and load one."""
    has_state = is_node(made) or (hasattr(made, "state_dict") and hasattr(made, "load_state_dict"))
    return copy.deepcopy(made.state_dict()) if has_state else None
