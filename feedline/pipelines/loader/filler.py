"""Making sure that an evaluation does not count filler."""

from collections.abc import Iterator
from typing import Any

from feedline.core.batch import VALID
from feedline.core.errors import UsageError, warn

_REMEDY = "Batches of 2 or more usually need none, and tail='drop' will do for training."


def hidden_filler(count: int) -> UsageError:
    return UsageError(
        f"the last step repeats {count:,} samples as filler, and its batch would hide which, so a "
        f"metric would count them twice. Add {VALID!r} to as_tuple, and leave out the rows where "
        f"it is false. {_REMEDY}"
    )


class WatchedBatch(dict[str, Any]):
    """A batch with filler, which notes the names that are asked for."""

    names: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> Any:
        self.names |= {name}
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.names |= {name}
        return super().get(name, default)

    def __iter__(self) -> Iterator[str]:
        """A copy may be looked at in its place."""
        self.names |= {VALID}
        return super().__iter__()

    def items(self) -> Any:
        self.names |= {VALID}
        return super().items()

    def warn_if_counted(self) -> None:
        if self.names and VALID not in self.names and VALID in self:
            self.names |= {VALID}
            warn(
                "The last batch repeats samples as filler, so a metric has counted those twice. "
                f"Leave out the rows where batch[{VALID!r}] is false. {_REMEDY}"
            )

    #: For the copy that a framework makes as it moves a batch to its device.
    __del__ = warn_if_counted
