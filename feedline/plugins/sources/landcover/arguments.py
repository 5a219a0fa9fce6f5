"""The types of the source's arguments, which must be known without loading rasterio."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal, TypeAlias

#: A file, folder, glob or URL.
Given: TypeAlias = str | Path
#: An inner list is one scene.
Images: TypeAlias = Given | Sequence[Given | Sequence[Given]] | None
#: In a list of labels, None stands for a tile that has none.
LabelFiles: TypeAlias = Given | Sequence[Given | None] | None
Names: TypeAlias = Literal["chesapeake", "nlcd"] | Mapping[int, str | list[str]] | list[str] | None
Roi: TypeAlias = Given | tuple[float, float, float, float] | None
