"""Draws the SVRT pictures that the docs show."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

import feedline as fl
from feedline.contract.facts import Facts
from feedline.sheets import draw_sheet

HERE = Path(__file__).parent
_MARGIN, _CELL = 40, 132


def all_problems() -> Image.Image:
    sheet = Image.new("L", (_MARGIN + 6 * _CELL + 16, 23 * _CELL + 4), 225)
    for row in range(23):
        batch = fl.source("svrt", problem=row + 1).read(np.arange(32))
        ImageDraw.Draw(sheet).text(
            (8, row * _CELL + 56), str(row + 1), 0, ImageFont.load_default(18)
        )
        for label in (0, 1):
            for place, image in enumerate(batch["image"][batch["label"] == label][:3, 0]):
                left = _MARGIN + (3 * label + place) * _CELL + 16 * label
                sheet.paste(Image.fromarray(image), (left, row * _CELL + 4))
    return sheet


if __name__ == "__main__":
    all_problems().save(HERE / "svrt.png", optimize=True)
    samples = list(fl.source("svrt", problem="all").shuffle().take(8))
    draw_sheet(samples, Facts(), "feedline preview svrt problem=all").save(
        HERE / "preview.png", optimize=True
    )
