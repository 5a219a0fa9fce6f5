"""Every kind of source over the same records, so that a test can change those and open it anew.

A record is ``{"id", "label", "value"}``. Each maker takes the records and a folder, which it may
have filled before, and leaves the files of unchanged records alone.
"""

import io
import json
import tarfile

import numpy as np
import torch
from PIL import Image

import feedline as fl
from tests.support import geodata, put, whole

CLASSES = "ab"


def records(count):
    return [{"id": n, "label": n % 2, "value": n * 7 % 13} for n in range(count)]


def columns(rows):
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def saved(path, content):
    content = content.encode() if isinstance(content, str) else content
    return path if path.exists() and path.read_bytes() == content else put(path, content)


def picture(row):
    """Uncompressed, so that no edit changes its size."""
    pixels = np.uint8([[[row["id"] // 256, row["id"] % 256, row["value"]]]])
    Image.fromarray(pixels).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class RowsOnDisk:
    """Nothing tells Feedline of its file."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return len(self.path.read_text().splitlines())

    def __getitem__(self, index):
        return json.loads(self.path.read_text().splitlines()[index])


def jsonl(rows, folder):
    return saved(folder / "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def npy(rows, folder):
    for name, column in columns(rows).items():
        np.save(file := io.BytesIO(), column)
        saved(folder / "npy" / f"{name}.npy", file.getvalue())
    return fl.source("arrays", path=folder / "npy")


def csv(rows, folder):
    lines = [f"{row['id']},{CLASSES[row['label']]},{row['value']}" for row in rows]
    path = saved(folder / "rows.csv", "\n".join(["id,kind,value", *lines]))
    return fl.source("table", path=path, label="kind")


def table_of_files(rows, folder):
    for row in rows:
        saved(folder / "files" / f"{row['id']}.bmp", picture(row))
    lines = [f"{row['id']},{row['label']}" for row in rows]
    path = saved(folder / "files.csv", "\n".join(["id,label", *lines]))
    return fl.source("table", path=path, files={"image": "files/{id}.bmp"})


def frame(rows, folder):
    import pandas as pd

    return fl.source(pd.DataFrame(rows))


def hugging_face(rows, folder):
    import datasets

    return fl.source(datasets.Dataset.from_list(rows))


def image_folder(rows, folder):
    """A label is a part of a file's name, so here it follows the id."""
    for row in rows:
        saved(folder / "photos" / CLASSES[row["id"] % 2] / f"{row['id']}.bmp", picture(row))
    return fl.source("image_folder", path=folder / "photos")


def foreign_tars(rows, folder):
    for part in range(2):
        with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
            for row in (row for row in rows if row["id"] % 2 == part):
                for name, value in row.items():
                    info = tarfile.TarInfo(f"{row['id']}.{name}.cls")
                    info.size = len(content := b"%d" % value)
                    tar.addfile(info, io.BytesIO(content))
        saved(folder / "tars" / f"{part}.tar", file.getvalue())
    return fl.open(folder / "tars")


def land_cover(rows, folder):
    """A patch for each record, twenty side by side."""
    pixels = np.zeros((3, -(-len(rows) // 20), 20), np.uint8)
    for row in rows:
        pixels[:, row["id"] // 20, row["id"] % 20] = *divmod(row["id"], 256), row["value"]
    made = geodata.write(folder / "made.tif", pixels.repeat(2, 1).repeat(2, 2))
    return fl.source(
        "landcover", images=saved(folder / "a.tif", made.read_bytes()), patch=2, block=2
    )


def words(rows, folder):
    lines = [f"{row['id']} {row['value']}" for row in rows]
    vocab = [str(number) for number in range(len(rows) + 20)]
    path = saved(folder / "text.txt", "\n".join(lines))
    return fl.source("word_position", path=path, seq_len=1, vocab=vocab, seed=rows[0]["value"])


MAKERS = {
    "arrays": lambda rows, folder: fl.source("arrays", data=columns(rows)),
    "npy": npy,
    "list": lambda rows, folder: fl.source(rows),
    "Dataset": lambda rows, folder: fl.source(Rows(rows)),
    "TensorDataset": lambda rows, folder: fl.source(
        torch.utils.data.TensorDataset(*map(torch.from_numpy, columns(rows).values())),
        fields=list(rows[0]),
    ),
    "object over a file": lambda rows, folder: fl.source(RowsOnDisk(jsonl(rows, folder))),
    "csv": csv,
    "jsonl": lambda rows, folder: fl.source("table", path=jsonl(rows, folder)),
    "table of files": table_of_files,
    "DataFrame": frame,
    "Hugging Face": hugging_face,
    "image_folder": image_folder,
    "shards": lambda rows, folder: fl.source(rows).write(folder / "own", 16, overwrite=True),
    "foreign tars": foreign_tars,
    "landcover": land_cover,
    "word_position": words,
}


def ids_in(pipeline):
    batch = whole(pipeline)
    if "id" in batch or "word1" in batch:
        return np.ravel(batch["id"] if "id" in batch else batch["word1"]).tolist()
    return (np.asarray(batch["image"], int)[:, :2, 0, 0] @ [256, 1]).tolist()
