"""The folder that a set is written to: what in it is ours, and how files appear."""

import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from feedline.core.errors import ShardError, listing
from feedline.shards.index import INDEX_NAME, SHARD_FILE, Index, read_index, sidecar_name
from feedline.shards.sidecar import MAGIC, Sidecar, parse_sidecar, stated_checksum

_TEMPORARY = re.compile(rf"\.({SHARD_FILE.pattern}|{re.escape(INDEX_NAME)})\.[0-9a-f]{{16}}\.part")
# File managers and file systems leave these in any folder.
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|lost\+found|\.nfs[0-9a-f]+")


class Destination:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def claim(self, plan: str, overwrite: bool) -> None:
        """Make the folder ready for the set of ``plan``, or refuse without touching it."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ShardError(f"{self.folder} is a file. Write shards to a new or empty folder.")
        self.folder.mkdir(parents=True, exist_ok=True)
        names = sorted(name for name in os.listdir(self.folder) if not _LITTER.fullmatch(name))
        index = self._index() if INDEX_NAME in names else None
        own = self._own_files(names, index)
        strangers = [name for name in names if name not in own]
        in_the_way = [n for n in strangers if n == INDEX_NAME or SHARD_FILE.fullmatch(n)]
        if in_the_way or (strangers and not overwrite):
            raise ShardError(
                f"{self.folder} holds files that are no part of a Feedline shard set "
                f"({listing((in_the_way or strangers)[:5])}). Write to a new or empty folder."
            )
        if overwrite:
            # In this order, what a kill leaves behind is still recognised as an unfinished set.
            for name in sorted(own, key=lambda name: (name != INDEX_NAME, name.endswith(".idx"))):
                (self.folder / name).unlink(missing_ok=True)
            return
        sidecars = (self.sidecar(name) for name in own if name.endswith(".idx"))
        plans = {index.plan} if index else {found[0].plan for found in sidecars if found}
        if plans - {plan}:
            raise self.occupied(f"written by {index.pipeline}" if index else "that is unfinished")

    def occupied(self, which: str) -> ShardError:
        return ShardError(
            f"{self.folder} holds a different shard set, {which}. Write to another folder, "
            "or replace it with overwrite=True (--overwrite)."
        )

    def sidecar(self, name: str) -> tuple[Sidecar, int] | None:
        """A sidecar and its checksum, if it is there and whole."""
        try:
            data = np.fromfile(self.folder / name, np.uint8)
            return parse_sidecar(data), stated_checksum(data)
        except (FileNotFoundError, ValueError):
            return None

    @contextmanager
    def publishing(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears under ``name``, whole and synced, if the block ends normally."""
        temporary = self.folder / f".{name}.{secrets.token_hex(8)}.part"
        try:
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            try:
                temporary.replace(self.folder / name)
            except FileNotFoundError:
                # Another writer of the same set finished it and swept our file away.
                if not (self.folder / name).exists():
                    raise
        finally:
            temporary.unlink(missing_ok=True)

    def publish_index(self, index: Index) -> None:
        self._sync()
        with self.publishing(INDEX_NAME) as file:
            file.write(index.to_bytes())
        for name in filter(_TEMPORARY.fullmatch, os.listdir(self.folder)):
            (self.folder / name).unlink(missing_ok=True)
        self._sync()

    def _sync(self) -> None:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            pass  # Some network file systems cannot sync a folder.
        finally:
            os.close(descriptor)

    def _index(self) -> Index | None:
        try:
            return read_index(self.folder)
        except ShardError:
            return None

    def _own_files(self, names: list[str], index: Index | None) -> set[str]:
        """Other tools name their tars as we do, so a tar is ours only if a file of ours says so."""
        tars = {entry.url for entry in index.shards} if index else set()
        for name in names:
            if SHARD_FILE.fullmatch(name) and name.endswith(".tar"):
                name = sidecar_name(name)
            if SHARD_FILE.fullmatch(name) and self._starts_with_magic(name):
                tars.add(name.removesuffix(".idx") + ".tar")
        own = {*tars, *map(sidecar_name, tars), *filter(_TEMPORARY.fullmatch, names)}
        return (own | {INDEX_NAME} if index else own) & set(names)

    def _starts_with_magic(self, name: str) -> bool:
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
        except OSError:
            return False
