"""The figure of a comparison of failure policies."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from flowsim.results.plots import style
from flowsim.support.times import readable

_OUTCOME_COLOURS = {
    "completed": style.COLOURS["completed"],
    "failed": style.COLOURS["failed"],
    "stuck": style.COLOURS["waiting-children"],
    "lost": style.COLOURS["delayed"],
    "unfinished": style.COLOURS["removed"],
}


def policies(rows: Sequence[Sequence[Any]], ax: Axes | None) -> Axes:
    ax = style.axes(ax, 2 * len(rows))
    legend: dict[str, Any] = {}
    marks = {}
    for y, (_, outcome, end, root, wasted, saw) in enumerate(rows):
        ax.barh(y + 0.12, end, 0.36, color=_OUTCOME_COLOURS[outcome])
        legend[outcome] = Patch(color=_OUTCOME_COLOURS[outcome])
        if root is not None:
            marks["root finished"] = ax.plot(root, y + 0.12, "D", color="white", mec=style.INK)[0]
        words = f"{outcome}; {readable(wasted)} wasted; the parent saw {saw}"
        ax.text(0, y - 0.12, words, fontsize=8.5, va="bottom")
    style.name_rows(ax, [row[0] for row in rows])
    style.time_axis(ax, max(row[2] for row in rows), "end of the run")
    return style.finish(ax, "Failure policies", "", {**legend, **marks})
