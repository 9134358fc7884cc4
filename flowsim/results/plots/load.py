"""Jobs in each state, and workers' utilisation, over time."""

from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from flowsim.record.format import ENDED, STATES
from flowsim.results.focus import Focus
from flowsim.results.plots import style
from flowsim.results.queue_figures import QueueFigures, queue_figures
from flowsim.results.spans import Array, Spans

_MOST_STATE_STEPS = 500
_MOST_UTILISATION_STEPS = 150
_BINNED = "averaged over short spans"
# Jobs that ended well are left out once they outnumber the unfinished ones this many times.
_MOST_ENDED_PER_UNFINISHED = 10


def job_spans(focus: Focus) -> Spans:
    spans = Spans.of_jobs(focus.record)
    is_all = len(focus.jobs) == len(focus.record.jobs)
    return spans if is_all else spans.where(np.isin(spans.owner, focus.jobs))


def even_edges(focus: Focus, bins: int) -> Array:
    return np.unique(np.linspace(focus.start, focus.end, bins + 1).round().astype(np.int64))


def _edges(focus: Focus, times: Iterable[float] | Array, most: int) -> tuple[Array, bool]:
    """The edges of a step chart, and whether they are even bins because `times` were too many."""
    within = np.fromiter(times, np.int64).clip(focus.start, focus.end)
    edges = np.unique(np.append(within, [focus.start, focus.end]))
    return (even_edges(focus, most), True) if len(edges) > most else (edges, False)


def states(focus: Focus, ax: Axes | None) -> Axes:
    ax, spans = style.axes(ax), job_spans(focus)
    edges, is_binned = _edges(focus, spans.start, _MOST_STATE_STEPS)
    counts = {}
    for state in reversed(STATES):
        if len((own := spans.in_state(state)).start):
            counts[state] = np.append(own.mean_between(edges), own.count_at(edges[-1:]))
    counts = {state: count for state, count in counts.items() if count.max() > 1e-9}
    unfinished = np.max(sum(counts[state] for state in counts if state not in ENDED))
    ended_well = [state for state in ("completed", "removed") if state in counts]
    dwarfed = (
        sum(counts[state][-1] for state in ended_well) > _MOST_ENDED_PER_UNFINISHED * unfinished
    )
    left_out = ended_well if dwarfed and is_binned else []
    # The final counts last no time, so they are drawn a little past the end to be visible.
    edges = np.append(edges, focus.end + 0.025 * (focus.end - focus.start))
    floor = np.zeros(len(edges) - 1)
    for state in (shown := [state for state in counts if state not in left_out]):
        top = floor + counts[state]
        ax.stairs(top, edges, baseline=floor, fill=True, color=style.COLOURS[state], lw=0)
        floor = top
    ax.set_ylabel("jobs")
    style.count_axis(ax, floor.max())
    style.time_axis(ax, focus.end, start=focus.start)
    legend = style.swatches(shown) | style.mark_faults(ax, focus.record.faults)
    without = f"without {' and '.join(left_out)} jobs" if left_out else ""
    note = style.notes(focus.note, _BINNED if is_binned else "", without)
    return style.finish(ax, "Jobs in each state", note, legend)


def busiest_queues(focus: Focus, edges: Array) -> dict[str, list[QueueFigures]]:
    """The figures of each queue in focus, with those that had the most jobs first."""
    figures = queue_figures(focus.history, edges.tolist())
    by_queue = {key: list(rows) for key, rows in groupby(figures, attrgetter("queue_key"))}

    def load(key: str) -> int:
        return sum(row.added + row.completed + row.failed for row in by_queue[key])

    ranked = sorted(filter(focus.has_queue, by_queue), key=load, reverse=True)
    return {key: by_queue[key] for key in ranked}


def queue_labels(keys: Iterable[str]) -> list[str]:
    return style.fitted([key.removeprefix("bull:") for key in keys], 24)


def queues_note(count: int) -> str:
    most = len(style.LINES)
    return f"the {most} busiest of {count:,} queues" if count > most else ""


def draw_utilisation(
    ax: Axes, edges: Array, queues: dict[str, list[QueueFigures]]
) -> dict[str, object]:
    """A line for each of the first few queues that had workers. Returns entries for a legend."""
    legend: dict[str, object] = {}
    labels = queue_labels(list(queues)[: len(style.LINES)])
    for name, rows, look in zip(labels, queues.values(), style.LINES, strict=False):
        if slot_time := sum(row.slot_time for row in rows):
            mean = sum(row.busy_time for row in rows) / slot_time
            shares = [row.utilisation for row in rows]
            legend[f"{name} ({mean:.0%})"] = ax.stairs(shares, edges, baseline=None, lw=1.5, **look)
    ax.set_ylim(-0.03, 1.05)
    ax.set_ylabel("slots in use")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return legend


def utilisation(focus: Focus, ax: Axes | None) -> Axes:
    record, ax = focus.record, style.axes(ax)
    times = [row[0] for rows in (record.transitions, record.slots) for row in rows]
    times += [time or 0 for row in record.workers for time in (row.started_at, row.stopped_at)]
    edges, is_binned = _edges(focus, times, _MOST_UTILISATION_STEPS)
    queues = busiest_queues(focus, edges)
    legend = draw_utilisation(ax, edges, queues)
    style.time_axis(ax, focus.end, start=focus.start)
    legend |= style.mark_faults(ax, record.faults)
    note = style.notes(focus.note, _BINNED if is_binned else "", queues_note(len(queues)))
    return style.finish(ax, "Worker utilisation", note, legend)
