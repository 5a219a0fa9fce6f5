"""Settling which of several writers gets a folder, with nothing but listing, writing and removing.

Each writer puts an empty mark there, named for what it writes, and then looks for marks of other
work. Of two that meet, at least one sees the other, and steps back for a random while.
"""

import re
import secrets

from feedline.core.stopping import pause
from feedline.storage.folder import Folder

MARK = re.compile(r"\.writing-(\w+)-[0-9a-f]{16}")

_TRIES, _LONGEST_PAUSE = 8, 0.3


class Mark:
    def __init__(self, folder: Folder, work: str) -> None:
        """Writers of the same ``work`` make the same bytes, and so may share a folder."""
        self._folder, self._work = folder, work
        self.name = f".writing-{work}-{secrets.token_hex(8)}"

    def take_folder(self, by_force: bool) -> bool:
        """Force removes the marks of others, who notice that before their next shard."""
        for attempt in range(_TRIES):
            self._folder.touch(self.name)
            if not (rivals := self._rivals()):
                return True
            if by_force and attempt == _TRIES - 1:
                for name in rivals:
                    self._folder.remove(name)
                return True
            self.remove()
            pause(_LONGEST_PAUSE * secrets.randbelow(1000) / 1000)
        return False

    def is_there(self) -> bool:
        return self._folder.exists(self.name)

    def remove(self) -> None:
        self._folder.remove(self.name)

    def _rivals(self) -> list[str]:
        marks = filter(None, map(MARK.fullmatch, self._folder.names()))
        return [mark[0] for mark in marks if mark[1] != self._work]
