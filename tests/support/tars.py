"""Tars as other tools write them."""

import io
import tarfile

import numpy as np

from feedline.shards.format import npy


def tar_bytes(members, form=tarfile.PAX_FORMAT):
    """A member's content is bytes, or the type of one that has none."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                info.type, info.linkname = content
                tar.addfile(info)
            else:
                info.size, info.mtime = len(content), 1.5
                tar.addfile(info, io.BytesIO(content))
    return buffer.getvalue()


def make(path, members, **options):
    path.write_bytes(tar_bytes(members, **options))
    return path


def counting(start, stop):
    members = {}
    for n in range(start, stop):
        members |= {
            f"{n % 5}.x.npy": npy.dumps(np.full(3, n)),
            f"{n % 5}.cls": b"%d\n" % (n % 4 // 3),
        }
    return members
