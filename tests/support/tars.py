"""Tars as other tools write them."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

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


def crawl(folder, tars, samples, side=24, is_broken=lambda number: False):
    """Pictures and captions, as img2dataset leaves them. Gives the tars' size in all."""
    folder.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(0).integers(0, 255, (side, side, 3), np.uint8)
    Image.fromarray(noise).save(picture := io.BytesIO(), "JPEG", quality=95)
    for tar in range(tars):
        members = {}
        for n in range(tar * samples, (tar + 1) * samples):
            members |= {
                f"{n:09d}.jpg": b"<html>gone</html>" if is_broken(n) else picture.getvalue(),
                f"{n:09d}.json": json.dumps({"id": n, "similarity": n % 10 / 20}).encode(),
                f"{n:09d}.txt": b"picture number %d" % n,
            }
        make(folder / f"{tar:05d}.tar", members, form=tarfile.USTAR_FORMAT)
        (folder / f"{tar:05d}_stats.json").write_text(json.dumps({"successes": samples}))
    return sum(path.stat().st_size for path in folder.glob("*.tar"))
