"""The figure of a sweep."""

from collections.abc import Sequence
from itertools import cycle, product

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from flowsim.results.plots import style
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_LINE_STATES = ("active", "waiting", "completed", "delayed", "waiting-children", "failed")
_MOST_LINES = 12
_MOST_TICKS = 12


def against_parameter(
    table: pd.DataFrame,
    parameters: Sequence[str],
    metric: str,
    too_low: "pd.Series[bool]",
    ax: Axes | None,
) -> Axes:
    """Plots a metric against the first parameter, with a line for each value of the others.

    `too_low` marks the rows whose latency leaves out too many open flows.
    """
    ax = style.axes(ax, 10)
    along = table[parameters[0]] if parameters else pd.Series([""], name="")
    places = _x_axis(ax, along)
    others = list(parameters[1:])
    lines = list(table.groupby(others, sort=False)) if others else [((), table)]
    looks = cycle(product("os", (style.COLOURS[state] for state in _LINE_STATES)))
    legend = {}
    top = float(table[[metric, f"{metric}_high"]].fillna(0).to_numpy().max())
    is_numeric, count = pd.api.types.is_numeric_dtype(along), min(len(lines), _MOST_LINES)
    unbounded = False
    for number, (values, rows), (marker, colour) in zip(range(count), lines, looks, strict=False):
        rows = rows.loc[places[rows.index].sort_values().index]
        x, y = places[rows.index], rows[metric]
        x += 0 if is_numeric else 0.06 * (number - (count - 1) / 2)
        (line,) = ax.plot(x, y, marker=marker, ls="-" if is_numeric else "", color=colour, ms=4.5)
        if (doubtful := too_low[rows.index]).any():
            ax.plot(x[doubtful], y[doubtful], "^", color=colour, mfc="white", ms=9)
        low, high = rows[f"{metric}_low"], rows[f"{metric}_high"]
        ax.vlines(x, low.fillna(y), high.fillna(y), color=colour, alpha=0.5, lw=3)
        is_open = high.isna() & low.notna()
        ax.vlines(x[is_open], y[is_open], y[is_open] + 0.04 * top, color=colour, ls=":")
        unbounded |= bool(is_open.any())
        if others:
            legend[clipped(", ".join(map("{} {}".format, others, values)), 60)] = line
    _y_axis(ax, metric, top)
    notes = [f"{table['runs'].max():,} seeds, 95% intervals"]
    if unbounded:
        notes.append("dotted: no upper bound")
    if too_low.any():
        notes.append("triangle: omits open flows")
    if len(lines) > _MOST_LINES:
        notes.append(f"the first {_MOST_LINES} of {len(lines):,} lines")
    return style.finish(ax, metric.replace("_", " ").capitalize(), "; ".join(notes), legend)


def mark_deadline(ax: Axes, deadline: int) -> Axes:
    colour = style.COLOURS["failed"]
    ax.axhline(deadline, color=colour, ls="--", lw=1)
    place = {"xycoords": ax.get_yaxis_transform(), "xytext": (0, 3), "textcoords": "offset points"}
    ax.annotate(f"deadline: {readable(deadline)}", (0.01, deadline), color=colour, **place)  # type: ignore[arg-type]
    _y_axis(ax, "latency", max(ax.get_ylim()[1], 1.05 * deadline))
    return ax


def _x_axis(ax: Axes, along: "pd.Series[float] | pd.Series[str]") -> "pd.Series[float]":
    style.as_typed([ax.set_xlabel(clipped(str(along.name)))])
    if not pd.api.types.is_numeric_dtype(along):
        codes, names = pd.factorize(along)
        labels = [clipped(str(name), 30) for name in names]
        tilt = {"rotation": 20, "ha": "right"} if sum(map(len, labels)) > 60 else {}
        ax.set_xticks(range(len(names)), labels, parse_math=False, **tilt)  # type: ignore[arg-type]
        ax.set_xlim(-0.5, len(names) - 0.5)
        style.as_typed(ax.get_xticklabels())
        return pd.Series(codes, along.index, float)
    places = along.astype(float)
    if places.min() > 0 and places.max() >= 16 * places.min():
        ax.set_xscale("log")
        ax.xaxis.set_minor_locator(NullLocator())
    if places.nunique() <= _MOST_TICKS:
        ax.set_xticks(places.unique())
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    return places


def _y_axis(ax: Axes, metric: str, top: float) -> None:
    if metric == "throughput":
        ax.set_ylabel("jobs completed a second")
    elif metric in ("utilisation", "stuck", "failed", "open", "lost"):
        ax.yaxis.set_major_formatter(PercentFormatter(1))
        ax.set_ylabel("slots in use" if metric == "utilisation" else "share of flows")
    else:
        ax.set_ylabel(f"virtual time ({style.time_ticks(ax.yaxis, top)})")
    ax.set_ylim(-0.02 * (top or 1), 1.05 * (top or 1))
    ax.grid(axis="y", color=style.FAINT)
    ax.set_axisbelow(True)
