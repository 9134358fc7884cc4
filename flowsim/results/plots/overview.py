"""A whole run at a glance: panels on one axis of time."""

import base64
import io
from bisect import bisect_right
from math import inf
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FixedLocator, FuncFormatter, NullLocator

from flowsim.results.focus import Focus
from flowsim.results.folding import SETBACKS
from flowsim.results.history import setback_of
from flowsim.results.lanes import worker_lanes
from flowsim.results.percentiles import percentile
from flowsim.results.plots import load, style
from flowsim.results.spans import Array
from flowsim.results.text import headline
from flowsim.support.times import UNITS, readable

_SIZE = style.WIDTH_INCHES, 9
_FEWEST_BINS, _MOST_BINS, _JOBS_PER_BIN = 20, 120, 20
_FEWEST_FLOWS_TO_COUNT = 50  # with fewer, jobs are counted
_TALLEST_BATCH = 5  # arrivals are cut off if they peak at over this many times the completions
_RATE_UNITS = {"s": "second", "m": "minute", "h": "hour", "d": "day"}
_LOG_TICKS = [100, *(count * size for size in UNITS.values() for count in (1, 10))]
_PALE = "#C4C9CF"

_Legend = dict[str, Any]


class _ShownOnce(Figure):
    """A figure that a notebook shows once, and not both as a value and as an open figure."""

    def _ipython_display_(self) -> None:
        from IPython.display import display
        from matplotlib import pyplot

        pyplot.close(self)
        display({"image/png": _png(self), "text/plain": repr(self)}, raw=True)  # type: ignore[no-untyped-call]


def blank_figure() -> Figure:
    """Makes a figure outside pyplot, so that saving it opens no window."""
    return Figure(_SIZE)


def html_image(focus: Focus) -> str:
    image = base64.b64encode(_png(overview(focus, blank_figure()))).decode()
    source = f"data:image/png;base64,{image}"
    return f'<img alt="The run at a glance" style="max-width:100%" src="{source}">'


def _png(figure: Figure) -> bytes:
    figure.savefig(output := io.BytesIO(), format="png")
    return output.getvalue()


def overview(focus: Focus, figure: Figure | None) -> Figure:
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=_SIZE, FigureClass=_ShownOnce)
    panels = _Panels(focus)
    draws = [panels.traffic, panels.backlog, panels.utilisation, panels.workers, panels.failures]
    if len(focus.flows) > 1:
        draws.insert(1, panels.latency)
    all_axes = figure.subplots(len(draws), sharex=True)
    style.time_axis(all_axes[-1], focus.end, start=focus.start)
    for draw, ax in zip(draws, all_axes, strict=True):
        style.axes(ax).tick_params(labelsize=9)
        legend = draw(ax)
        faults = style.mark_faults(ax, focus.record.faults, routine=draw == panels.workers)
        style.add_legend(ax, legend | faults if draw == panels.workers else legend)
        ax.yaxis.label.set_size(9)
    if style.name_faults(top := all_axes[0], focus.record.faults):
        top.set_ylim(top=1.25 * top.get_ylim()[1])
    figure.align_ylabels()
    note = style.notes(focus.note, load.queues_note(len(panels.queues)))
    outcome = headline(focus.record)
    title = style.heading(top, outcome[0].upper() + outcome[1:], note)
    style.as_typed([figure.suptitle(title, x=0.01, y=0.995, ha="left", size=10)])
    if figure.get_layout_engine() is None:  # lay it out once, and not each time it is drawn
        figure.tight_layout(pad=0.6)
        figure.set_layout_engine(None)
    return figure


class _Panels:
    """Each method draws one panel, and returns the entries of its legend."""

    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        bins = min(max(len(focus.jobs) // _JOBS_PER_BIN, _FEWEST_BINS), _MOST_BINS)
        self._edges = load.even_edges(focus, bins)
        self.queues = load.busiest_queues(focus, self._edges)
        self._looks = dict(zip(self.queues, style.LINES, strict=False))
        self._labels = dict(zip(self._looks, load.queue_labels(self._looks), strict=True))
        is_all = len(focus.jobs) == len(focus.record.jobs)
        chosen, rows = set(() if is_all else focus.jobs), focus.record.transitions
        self._changes = rows if is_all else [row for row in rows if row[1] in chosen]

    def _counts(self, times: list[int]) -> Array:
        return np.histogram(times, self._edges)[0]

    def _steps(self, ax: Axes, values: Any, **look: Any) -> Any:
        return ax.stairs(values, self._edges, **{"baseline": None, "lw": 1.5, **look})

    def traffic(self, ax: Axes) -> _Legend:
        flows = self._focus.flows
        if self._focus.queue is None and len(flows) >= _FEWEST_FLOWS_TO_COUNT:
            what, added = "flows", [flow.added_at for flow in flows]
            completed = [flow.finished_at or 0 for flow in flows if flow.state == "completed"]
        else:
            what, added = "jobs", [row[0] for row in self._changes if row[2] is None]
            completed = [row[0] for row in self._changes if row[3] == "completed"]
        arrivals, completions = (self._counts(t) / np.diff(self._edges) for t in (added, completed))
        peak = max(arrivals.max(), completions.max())
        # A batch that arrives at once would flatten all else, so its bar is cut off.
        if is_cut := peak > _TALLEST_BATCH * completions.max() > 0:
            peak = 1.5 * completions.max()
        unit = next((unit for unit in _RATE_UNITS if peak * UNITS[unit] >= 5), "d")
        ax.set_ylabel(f"{what}\nper {_RATE_UNITS[unit]}")
        style.count_axis(ax, peak * UNITS[unit], 3)
        name = f"arrivals, up to {arrivals.max() * UNITS[unit]:,.0f}" if is_cut else "arrivals"
        return {
            name: self._steps(ax, arrivals * UNITS[unit], baseline=0, fill=True, color=_PALE, lw=0),
            "completions": self._steps(
                ax, completions * UNITS[unit], color=style.COLOURS["completed"]
            ),
        }

    def latency(self, ax: Axes) -> _Legend:
        edges = self._edges.tolist()
        bins: list[list[int]] = [[] for _ in edges[1:]]
        for flow in self._focus.flows:
            if flow.latency is not None and edges[0] <= flow.added_at <= edges[-1]:
                bins[bisect_right(edges, flow.added_at, 0, len(bins)) - 1].append(flow.latency)
        ax.set_ylabel("flow latency,\nby arrival")
        if not any(bins):
            _say(ax, "no flow that arrived in this span finished")
            return {}
        middles, legend = (self._edges[:-1] + self._edges[1:]) / 2, {}
        p50, p95 = (np.array([percentile(sorted(b), share) for b in bins]) for share in (0.5, 0.95))
        dots = "" if all(bins) else "o"  # a line is not drawn for a bin without neighbours
        for name, values, state in (("p95", p95, "delayed"), ("p50", p50, "active")):
            look: Any = {"color": style.COLOURS[state], "lw": 1.5, "marker": dots, "ms": 3}
            legend[name] = ax.plot(middles, values, **look)[0]
        least, most = np.nanmin(p50), np.nanmax(p95)
        if least > 0 and most > 30 * least:
            ax.set_yscale("log")
            ax.yaxis.set_major_locator(FixedLocator(sorted(_LOG_TICKS)))
            ax.yaxis.set_minor_locator(NullLocator())
        else:
            ax.set_ylim(0, 1.1 * max(most, 1))
            style.time_ticks(ax.yaxis, most, most=3)
        ax.yaxis.set_major_formatter(FuncFormatter(lambda time, _: readable(round(time))))
        return legend

    def backlog(self, ax: Axes) -> _Legend:
        peaks = {key: [row.peak_backlog for row in self.queues[key]] for key in self._looks}
        ax.set_ylabel("most jobs\nwaiting")
        style.count_axis(ax, max(map(max, peaks.values()), default=0), 3)
        return {self._labels[key]: self._steps(ax, peaks[key], **self._looks[key]) for key in peaks}

    def utilisation(self, ax: Axes) -> _Legend:
        ax.set_yticks([0, 0.5, 1])
        return load.draw_utilisation(ax, self._edges, self.queues)

    def workers(self, ax: Axes) -> _Legend:
        """A row for each worker and its replacements, in the colour of its queue."""
        focus, legend = self._focus, _Legend()
        lanes = [lane for lane in worker_lanes(focus.record) if lane.queue_key in self._looks]
        lanes.sort(key=lambda lane: list(self._looks).index(lane.queue_key))
        boxes: list[list[tuple[float, float]]] = []
        colours, crashes, rows = [], [], 0
        for lane in lanes:
            low, high, count = rows + 0.1, rows + 0.9, len(boxes)
            for life in lane.lives:
                stopped_at = inf if life.stopped_at is None else life.stopped_at
                start, stop = max(life.started_at or 0, focus.start), min(stopped_at, focus.end)
                if start <= stop:
                    boxes.append([(start, low), (stop, low), (stop, high), (start, high)])
                    colours.append(self._looks[lane.queue_key]["color"])
                    if life.status == "crashed" and stop == stopped_at:
                        crashes.append((stop, rows + 0.5))
            if len(boxes) > count:
                rows += 1
        seam = 0.5 if rows <= 25 else 0  # shows where one worker replaced another
        bars = PolyCollection(boxes, facecolors=colours, edgecolors="white", lw=seam, alpha=0.7)
        ax.add_collection(bars, autolim=False)
        if crashes:
            look: Any = {"color": style.COLOURS["failed"], "mec": "white", "mew": 0.5, "ms": 7}
            legend["crash"] = ax.plot(*zip(*crashes, strict=True), "X", **look)[0]
        ax.set_ylabel("workers")
        style.count_axis(ax, 1.08 * rows, 3)
        return legend

    def failures(self, ax: Axes) -> _Legend:
        times: dict[str, list[int]] = {word: [] for word in SETBACKS}
        for row in self._changes:
            if (setback := setback_of(row)) is not None:
                times[setback].append(row[0])
        colours = style.COLOURS["failed"], style.INK, _PALE, "#CC79A7", "#7A1F00"
        floor, legend = np.zeros(len(self._edges) - 1), {}
        for (word, own), colour in zip(times.items(), colours, strict=True):
            if (counts := self._counts(own)).any():
                self._steps(ax, floor + counts, baseline=floor, fill=True, color=colour, lw=0)
                legend[f"{counts.sum():,} {word}"], floor = Patch(color=colour), floor + counts
        ax.set_ylabel(f"failures\nper {readable(int(self._edges[1] - self._edges[0]))}")
        if legend:
            style.count_axis(ax, floor.max(), 3)
        else:
            _say(ax, "nothing failed, stalled or was retried")
        return legend


def _say(ax: Axes, words: str) -> None:
    ax.set_yticks([])
    ax.text(
        0.5, 0.5, words, size=9, color="#666666", ha="center", va="center", transform=ax.transAxes
    )
