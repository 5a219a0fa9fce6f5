"""Which epoch a loader is in, how far it has come, and where its next pass begins."""

from collections.abc import Callable
from typing import NamedTuple


class Cursor(NamedTuple):
    #: The number of the pass. Without ``steps=``, that is the pipeline's epoch.
    epoch: int
    #: The first position that no rank has been given yet. A stream counts one rank's samples.
    position: int
    #: Batches delivered in this pass.
    step: int


class _Mark(NamedTuple):
    cursor: Cursor
    stays: bool
    loaded: Cursor | None


class EpochKeeper:
    """A pass is ``steps`` batches if that is given, and otherwise an epoch of ``size`` samples.

    A stream has no size and cannot jump, so each of its passes goes on from the one before.

    A pass that is left after one batch is a *look*. A pass from another place in the program
    takes back the looks before it. One from the same place is a loop, and gets the next epoch.
    """

    def __init__(self, size: int | None, steps: int | None) -> None:
        self.cursor = Cursor(0, 0, 0)
        self._size, self._steps = size, steps
        # Whether the next pass goes on from the cursor. Otherwise it starts the epoch after.
        self._stays = True
        self._is_chosen = False
        # A loaded state that no pass has used yet; set_epoch() of its epoch comes back to it.
        self._loaded: Cursor | None = None
        self._before_looks: _Mark | None = None
        self._look_sites: frozenset[int] = frozenset()

    @property
    def epoch(self) -> int:
        return self.cursor.epoch + (self._is_finished(self.cursor) and not self._stays)

    @property
    def next_start(self) -> Cursor:
        return self.cursor if self._stays else self._after(self.cursor)

    @property
    def is_untouched(self) -> bool:
        """Whether nothing has been read, loaded or chosen, looks aside."""
        cursor, stays, loaded = self._before_looks or (self.cursor, self._stays, self._loaded)
        return stays and loaded is None and not any(cursor) and not self._is_chosen

    @property
    def has_looked(self) -> bool:
        return self._before_looks is not None

    def takes_back(self, site: int | None = None, epoch: int | None = None) -> bool:
        """Undo the looks for a pass from a new site, or for a choice of the epoch that they had."""
        if (mark := self._before_looks) is None or site in self._look_sites:
            return False
        looked_at = mark.cursor.epoch + (not mark.stays)
        if epoch is not None and epoch not in (looked_at, mark.loaded and mark.loaded.epoch):
            return False
        self.cursor, self._stays, self._loaded = mark
        return True

    def may_look(self, site: int) -> None:
        if self._before_looks is None:
            self._before_looks = _Mark(self.cursor, self._stays, self._loaded)
            self._look_sites = frozenset()
        self._look_sites |= {site}

    def keep_looks(self) -> None:
        self._before_looks = None

    def load(self, cursor: Cursor) -> None:
        self.cursor = self._loaded = cursor
        self._before_looks = None
        self._stays = not self._is_finished(cursor)

    def set_epoch(self, epoch: int, start_of: Callable[[int, Cursor], int]) -> None:
        """``start_of`` is asked only if it is needed, since ranks may not be known yet."""
        latest = self._loaded or self.cursor
        self._before_looks, self._is_chosen = None, True
        if self._loaded is not None and epoch == latest.epoch:
            self.cursor = latest
        elif self._size is None:
            self.cursor = Cursor(epoch, latest.position, 0)
        elif epoch == latest.epoch + 1 and latest.step:
            self.cursor = self._after(latest)
        elif self._steps is None:
            self.cursor = Cursor(epoch, epoch * self._size, 0)
        else:
            self.cursor = Cursor(epoch, max(start_of(epoch, latest), 0) if epoch else 0, 0)
        self._stays = True

    def begin_pass(self, start: Cursor) -> None:
        self.cursor, self._stays, self._loaded = start, False, None

    def delivered(self, cursor: Cursor) -> None:
        """Move past a batch, unless ``set_epoch`` has chosen the next pass meanwhile."""
        if not self._stays:
            self.cursor = cursor
        elif self._size is None:
            self.cursor = self.cursor._replace(position=cursor.position)

    def _is_finished(self, cursor: Cursor) -> bool:
        if self._steps is not None:
            return cursor.step >= self._steps
        return cursor.position >= self._after(cursor).position

    def _after(self, cursor: Cursor) -> Cursor:
        epoch = cursor.epoch + 1
        if self._steps is None and self._size is not None:
            return Cursor(epoch, epoch * self._size, 0)
        return Cursor(epoch, cursor.position, 0)
