"""Putting a run's tables and chart into the docs."""

import re
from pathlib import Path

from benchmarks.harness import Bar, times

_DOCS = Path(__file__).parents[1] / "docs"


def publish(reports: dict[str, str], bars: dict[str, list[Bar]]) -> None:
    """Each report replaces what stands between ``<!-- name -->`` and ``<!-- end -->``."""
    page = _DOCS / "benchmarks.md"
    text = page.read_text("utf-8")
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    text = marked.sub(lambda old: f"<!-- {old[1]} -->\n\n{reports[old[1]]}\n\n<!-- end -->", text)
    page.write_text(text, "utf-8")
    _chart(bars, _DOCS / "images" / "scoreboard.png")


def _chart(bars: dict[str, list[Bar]], path: Path) -> None:
    from matplotlib.figure import Figure

    counts = [len(each) for each in bars.values()]
    ratios = [bar.ratio for each in bars.values() for bar in each]
    figure = Figure(figsize=(9, 0.26 * len(ratios) + 1.5), layout="constrained")
    panels = figure.subplots(len(bars), sharex=True, height_ratios=counts)
    for axes, (heading, group) in zip(panels, bars.items(), strict=True):
        colours = ["#2a6fb0" if bar.ratio >= 1 else "#c8553d" for bar in group]
        axes.barh(range(len(group)), [bar.ratio - 1 for bar in group], left=1, color=colours)
        for row, bar in enumerate(group):
            text = f"{times(bar.ratio)} {bar.rival}"
            place = {"xytext": (4, 0), "textcoords": "offset points", "va": "center"}
            axes.annotate(text, (max(bar.ratio, 1), row), fontsize=9, **place)
        axes.set_yticks(range(len(group)), [bar.job for bar in group], fontsize=9)
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.set_ylim(len(group) - 0.4, -0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set(xscale="log", xlim=(min(0.8, 0.9 * min(ratios)), 80 * max(ratios)))
    axes.set_xlabel("Feedline's speed over that of the named rival (logarithmic)")
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.savefig(path, dpi=110)
