"""What all figures share: axes of time, legends, marks of faults, and saving."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, MaxNLocator, MultipleLocator

from flowsim.record.format import REDIS, FaultRow
from flowsim.results.export import check_free, replacing
from flowsim.results.plots.fonts import as_typed as as_typed
from flowsim.results.plots.palette import COLOURS as COLOURS
from flowsim.results.plots.palette import QUIET_FAULTS
from flowsim.support.errors import InputError
from flowsim.support.markup import shortened
from flowsim.support.times import UNITS, readable

INK = "#222222"
GREY = "#888888"
FAINT = "#DDDDDD"
# For series that are not states, such as queues. The dashes tell them apart without colour.
LINES: list[dict[str, Any]] = [
    {"color": colour, "ls": dashes}
    for colour, dashes in zip(
        ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#555555"],
        ["-", "--", "-.", "-", "--", ":"],
        strict=True,
    )
]

_UNIT_NAMES = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds", "ms": "ms"}
WIDTH_INCHES = 9
_NARROW_INCHES = 6  # a narrower figure has its legends above the axes
_INCHES_PER_ROW = 0.26
_CHARACTERS_PER_INCH = 13
_MOST_FAULT_LABELS = 6


def axes(ax: Axes | None, rows: int = 8) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=figure_size(rows), layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def figure_size(rows: int) -> tuple[float, float]:
    return WIDTH_INCHES, 1.5 + _INCHES_PER_ROW * max(rows, 3)


def inches(ax: Axes) -> float:
    """The width of the figure that the axes are in."""
    return float(ax.figure.bbox.width / ax.figure.dpi)


def characters(ax: Axes, share: float = 1) -> int:
    """About how many characters fit in a share of the figure's width."""
    return int(inches(ax) * share * _CHARACTERS_PER_INCH)


def check_figure_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell a format from {path}. End it in .png, .svg or .pdf.")
    check_free(path, overwrite)


def save(plot: Callable[..., Axes], path: Path, overwrite: bool) -> None:
    check_figure_path(path, overwrite)
    figure = Figure(figure_size(10), layout="constrained")
    plot(ax=figure.add_subplot())
    save_figure(figure, path, overwrite)


def save_figure(figure: Figure, path: Path, overwrite: bool) -> None:
    with replacing(path, overwrite) as unfinished:
        figure.savefig(unfinished, dpi=150, format=path.suffix.lower()[1:])


def time_axis(ax: Axes, end: float, label: str = "virtual time", start: float = 0) -> None:
    length = max(end - start, 1)
    # A short span late in a run is counted from its start, to keep the ticks short.
    origin = int(start) if start > 5 * length else 0
    unit = time_ticks(ax.xaxis, length, origin, 8 if inches(ax) >= _NARROW_INCHES else 5)
    ax.set_xlabel(f"{label} ({unit} after {_exactly(origin)})" if origin else f"{label} ({unit})")
    ax.set_xlim(start - 0.015 * length, start + 1.025 * length)


def _exactly(time: int) -> str:
    minutes, rest = divmod(time, UNITS["m"])
    days, minutes = divmod(minutes, 24 * 60)
    parts = days * UNITS["d"], minutes * UNITS["m"], rest
    return " ".join(readable(part) for part in parts if part)


def time_ticks(axis: Axis, length: float, origin: int = 0, most: int = 8) -> str:
    """Labels an axis of milliseconds in the largest unit that fits, and returns its name."""
    length = max(length, 1)
    unit = next((unit for unit in _UNIT_NAMES if length >= 3 * UNITS[unit]), "ms")
    size = UNITS[unit]
    steps = [1, 2, 3, 6, 10] if unit == "h" and length >= 12 * size else [1, 2, 5, 10]
    ticks = MaxNLocator(most, steps=steps, integer=size == 1).tick_values(0, length / size)
    axis.set_major_locator(MultipleLocator((ticks[1] - ticks[0]) * size, origin))
    axis.set_major_formatter(FuncFormatter(lambda time, _: f"{(time - origin) / size:,.10g}"))
    return _UNIT_NAMES[unit]


def count_axis(ax: Axes, most: float, ticks: int | str = "auto") -> None:
    ax.set_ylim(0, 1.05 * max(most, 1))
    ax.yaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 5, 10], integer=True))  # type: ignore[arg-type]
    ax.yaxis.set_major_formatter(FuncFormatter(lambda count, _: f"{count:,.0f}"))


def fitted(labels: Sequence[str], width: int) -> list[str]:
    """Shortens labels to `width`, but keeps them longer if two would then look the same."""
    while len(set(short := [shortened(label, width) for label in labels])) < len(set(labels)):
        if width > max(map(len, labels)):
            break
        width += width // 4 + 1
    return short


def name_rows(ax: Axes, labels: Sequence[str]) -> None:
    labels = fitted(labels, characters(ax, 0.4))
    ax.set_yticks(range(len(labels)), labels, fontsize=9, parse_math=False)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    as_typed(ax.get_yticklabels())


def swatches(states: Iterable[str]) -> dict[str, Artist]:
    present = set(states)
    return {state: Patch(color=colour) for state, colour in COLOURS.items() if state in present}


def mark_faults(ax: Axes, faults: Sequence[FaultRow], routine: bool = True) -> dict[str, Artist]:
    """Mark the faults that are within the axes' limits, and return entries for a legend.

    A fault is a dotted line, shaded while it lasts. A routine event is a small tick at the top.
    """
    (left, right), legend = ax.get_xlim(), dict[str, Artist]()
    shown = [row for row in faults if row.time <= right and (row.until or row.time) >= left]
    where: Any = {"transform": ax.get_xaxis_transform()}
    if lasting := [(row.time, row.until - row.time) for row in shown if row.until is not None]:
        ax.broken_barh(lasting, (0, 1), color=FAINT, lw=0, zorder=0, **where)
        legend["frozen or cut off"] = Patch(color=FAINT)
    if times := sorted({row.time for row in shown if row.fault not in QUIET_FAULTS}):
        ax.vlines(times, 0, 1, color=INK, ls=":", lw=1.2 if len(times) < 30 else 0.5, **where)
        legend["fault"] = Line2D([], [], color=INK, ls=":", lw=1.2)
    if routine and (times := sorted({row.time for row in shown if row.fault in QUIET_FAULTS})):
        look: Any = {"ls": "", "marker": 3, "ms": 4, "mew": 0.7, "color": GREY}
        legend["start or stop"] = ax.plot(times, [1] * len(times), **look, **where)[0]
    ax.set_xlim(left, right)
    return legend


def name_faults(ax: Axes, faults: Sequence[FaultRow]) -> bool:
    """Write the first few faults' names at the top, as far as they fit. True if any was."""
    left, right = ax.get_xlim()
    per_character = (right - left) / characters(ax, 0.6)
    free_from, texts = left, list[Text]()
    for row in faults:
        if row.fault in QUIET_FAULTS or not left <= row.time <= right:
            continue
        is_plain = row.target == REDIS and row.fault != "outage"
        words = f" {row.fault} " if is_plain else f" {row.fault} {shortened(row.target, 14)} "
        length = len(words) * per_character
        start = row.time if row.time + length <= right else row.time - length
        if start >= free_from and len(texts) < _MOST_FAULT_LABELS:
            free_from, side = start + length, "left" if start == row.time else "right"
            place = ax.get_xaxis_transform()
            texts.append(ax.text(row.time, 0.99, words, size=8, ha=side, va="top", transform=place))
    as_typed(texts)
    return bool(texts)


def add_legend(ax: Axes, entries: dict[str, Any]) -> int:
    """Adds a legend beside the axes, or above narrow ones. Returns its lines above the axes."""
    if not entries:
        return 0
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.01, 1)}
    lines = 0
    if inches(ax) < _NARROW_INCHES:
        columns = max(characters(ax, 0.9) // (max(map(len, entries)) + 5), 1)
        place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": columns}
        place |= {"columnspacing": 0.8, "handlelength": 1.4}
        lines = ceil(len(entries) / columns)
    # The labels are set afterwards, since one that starts with an underscore would be left out.
    blanks = [" "] * len(entries)
    look: dict[str, Any] = {"borderaxespad": 0, "frameon": False, "labelspacing": 0.3}
    box = ax.legend(list(entries.values()), blanks, fontsize=9, **look, **place)
    for text, label in zip(box.get_texts(), entries, strict=True):
        text.set_text(label)
    as_typed(box.get_texts())
    return lines


def heading(ax: Axes, title: str, note: str) -> str:
    width = characters(ax, 0.85)
    return "\n".join(fill(line, width) for line in (title, note) if line)


def finish(ax: Axes, title: str, note: str, legend: dict[str, Any]) -> Axes:
    """Adds the title, the note under it and the legend."""
    lines = add_legend(ax, legend)
    # Row labels can push narrow axes far to the right, so the title then ends where they do.
    side: Any = "right" if inches(ax) < _NARROW_INCHES else "left"
    as_typed([ax.set_title(heading(ax, title, note), loc=side, size=10, pad=6 + 13 * lines)])
    return ax


def notes(*parts: str) -> str:
    return "; ".join(filter(None, parts))
