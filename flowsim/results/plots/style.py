"""What all figures share: the palette, time axes, and labels that show text as typed."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from flowsim.errors import InputError
from flowsim.results.export import check_free, replacing
from flowsim.results.plots.fonts import as_typed as as_typed
from flowsim.times import UNITS

# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = {
    "waiting-children": "#56B4E9",
    "delayed": "#CC79A7",
    "prioritized": "#F0E442",
    "waiting": "#E69F00",
    "active": "#0072B2",
    "completed": "#009E73",
    "failed": "#D55E00",
    "removed": "#777777",
}
INK = "#222222"
FAINT = "#DDDDDD"

_UNIT_NAMES = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "ms"}
_WIDTH_INCHES = 9
_INCHES_PER_ROW = 0.26


def axes(ax: Axes | None, rows: int = 8) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=figure_size(rows), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def figure_size(rows: int) -> tuple[float, float]:
    return _WIDTH_INCHES, 1.5 + _INCHES_PER_ROW * max(rows, 3)


def check_figure_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell a format from {path}. End it in .png, .svg or .pdf.")
    check_free(path, overwrite)


def save(plot: Callable[..., Axes], path: Path, overwrite: bool) -> None:
    check_figure_path(path, overwrite)
    figure = Figure(figure_size(10), layout="constrained")
    plot(ax=figure.add_subplot())
    with replacing(path, overwrite) as unfinished:
        figure.savefig(unfinished, dpi=150)


def time_axis(ax: Axes, end: float, label: str = "virtual time") -> None:
    end = max(end, 1)
    ax.set_xlabel(f"{label} ({time_ticks(ax.xaxis, end)})")
    ax.set_xlim(-0.015 * end, 1.025 * end)


def time_ticks(axis: Axis, end: float) -> str:
    """Data stay in milliseconds; ticks are in the largest unit that fits a few times, returned."""
    end = max(end, 1)
    unit = next((unit for unit, size in UNITS.items() if end >= 3 * size), "ms")
    size = UNITS[unit]
    ticks = MaxNLocator(8, steps=[1, 2, 5, 10], integer=size == 1).tick_values(0, end / size)
    axis.set_major_locator(MultipleLocator((ticks[1] - ticks[0]) * size))
    axis.set_major_formatter(FuncFormatter(lambda time, _: f"{time / size:,.10g}"))
    return _UNIT_NAMES[unit]


def name_rows(ax: Axes, labels: Sequence[str]) -> None:
    ax.set_yticks(range(len(labels)), labels, fontsize=9, parse_math=False)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    as_typed(ax.get_yticklabels())


def swatches(states: Iterable[str]) -> dict[str, Artist]:
    present = set(states)
    return {state: Patch(color=colour) for state, colour in COLOURS.items() if state in present}


def finish(ax: Axes, title: str, note: str, legend: dict[str, Any]) -> Axes:
    as_typed([ax.set_title(f"{title}\n{note}" if note else title, loc="left", fontsize=10)])
    if legend:
        box = ax.legend(
            list(legend.values()),
            [" " * len(legend)] * len(legend),  # set below: a leading underscore would hide one
            loc="upper left",
            bbox_to_anchor=(1.01, 1),
            borderaxespad=0,
            frameon=False,
            fontsize=9,
        )
        for text, label in zip(box.get_texts(), legend, strict=True):
            text.set_text(label)
        as_typed(box.get_texts())
    return ax
