"""Putting a run's tables and chart into the docs."""

import re
from pathlib import Path

from benchmarks.harness import times

_DOCS = Path(__file__).parents[1] / "docs"


def publish(reports: dict[str, str], gains: dict[str, float]) -> None:
    """Each report replaces what stands between ``<!-- name -->`` and ``<!-- end -->``."""
    page = _DOCS / "benchmarks.md"
    text = page.read_text("utf-8")
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    text = marked.sub(lambda old: f"<!-- {old[1]} -->\n\n{reports[old[1]]}\n\n<!-- end -->", text)
    page.write_text(text, "utf-8")
    _chart(gains, _DOCS / "images" / "scoreboard.png")


def _chart(gains: dict[str, float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.3 * len(gains) + 1), layout="constrained")
    axes = figure.subplots()
    widths = [gain - 1 for gain in gains.values()]
    bars = axes.barh(
        list(gains), widths, left=1, color=["#2a6fb0" if w >= 0 else "#c8553d" for w in widths]
    )
    axes.bar_label(bars, [times(gain) for gain in gains.values()], padding=4)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(min(0.9, 0.6 * min(gains.values())), 1.8 * max(gains.values())))
    axes.set_xlabel("Feedline's speed over the fastest peer's (logarithmic)")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
