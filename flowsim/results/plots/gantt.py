"""Gantt charts, by job or by worker slot."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from flowsim.markup import clipped
from flowsim.record import ENDED, STATES
from flowsim.results.folding import Group, fold, folding_note
from flowsim.results.history import History, Stint
from flowsim.results.plots import style
from flowsim.results.plots.load import busy_spans
from flowsim.results.spans import CODES, Array, Spans
from flowsim.results.why.critical_path import Step

MOST_ROWS = 36
_MOST_BARS = 150
_MOST_FULL_SIZE_MARKS = 8
_MOST_FAULT_LABELS = 6
_BINS = 400
_HEIGHT = 0.62
_MARKS: dict[str, dict[str, Any]] = {
    "completed": {"marker": "o", "color": style.COLOURS["completed"], "mec": "white"},
    "failed": {"marker": "X", "color": style.COLOURS["failed"], "mec": "white", "ms": 9},
    "removed": {"marker": "s", "color": style.COLOURS["removed"], "mec": "white", "ms": 5},
    "retry": {"marker": "v", "color": "white", "mec": style.INK},
    "stall": {"marker": "D", "color": "white", "mec": style.INK, "ms": 5},
}


@dataclass
class _Row:
    label: str
    spans: Spans
    size: int  # how many spans can be open at once


class _Chart:
    def __init__(self, history: History, ax: Axes | None, rows: list[_Row]) -> None:
        self._record = history.record
        self._end = max(history.record.end_time, 1)
        self.ax = style.axes(ax, len(rows))
        self._states: list[str] = []
        self._legend: dict[str, Any] = {}
        self._shows_shares = False
        for y, row in enumerate(rows):
            self._bars(y, row)
        style.name_rows(self.ax, [row.label for row in rows])

    def _bars(self, y: int, row: _Row) -> None:
        spans = row.spans.where(np.minimum(row.spans.end, self._end) > row.spans.start)
        edges = np.linspace(0, self._end, _BINS + 1)
        floor = np.full(_BINS, y + _HEIGHT / 2)
        for state in [STATES[code] for code in np.unique(spans.state)][::-1]:
            self._states.append(state)
            some, colour = spans.in_state(state), style.COLOURS[state]
            if row.size == 1 and len(spans.start) <= _MOST_BARS:
                bars = list(
                    zip(some.start, np.minimum(some.end, self._end) - some.start, strict=True)
                )
                across = y - _HEIGHT / 2, _HEIGHT
                self.ax.broken_barh(bars, across, facecolor=colour, edgecolor="white", lw=0.4)
            else:
                self._shows_shares = True
                top = floor - _HEIGHT * np.minimum(some.mean_between(edges) / row.size, 1)
                self.ax.stairs(top, edges, baseline=floor, fill=True, color=colour, lw=0)
                floor = top

    def mark(self, kind: str, times: Array, ys: Array) -> None:
        if len(times):
            # One mark for each place that the eye can tell apart.
            _, kept = np.unique(np.round(times / self._end * 70) + ys * 100, return_index=True)
            look: Any = {"ls": "", "mew": 0.7, "ms": 7, **_MARKS[kind]}
            if np.bincount(ys[kept].astype(int)).max() > _MOST_FULL_SIZE_MARKS:
                ys, look = ys - _HEIGHT / 2 - 0.08, {**look, "ms": look["ms"] * 0.55, "mew": 0.4}
            self._legend[kind] = self.ax.plot(times[kept], ys[kept], zorder=4, **look)[0]

    def mark_setbacks(self, stints: Sequence[Stint], ys: Sequence[int]) -> None:
        setbacks = [
            (s, y) for s, y in zip(stints, ys, strict=True) if s.reason and s.result != "failed"
        ]
        for kind in ("retry", "stall"):
            chosen = [
                (s.end, y) for s, y in setbacks if (s.reason == "stalled") == (kind == "stall")
            ]
            self.mark(kind, *np.array(chosen, dtype=float).reshape(-1, 2).T)

    def underline(self, steps: Sequence[tuple[int, int, int]]) -> None:
        merged: list[list[int]] = []
        for y, start, end in steps:
            if merged and merged[-1][0] == y and merged[-1][2] == start:
                merged[-1][2] = end
            else:
                merged.append([y, start, end])
        if merged:
            ys, starts, ends = np.array(merged, dtype=float).T
            self.ax.hlines(ys + _HEIGHT / 2 + 0.08, starts, ends, color=style.INK, lw=1.8)
            self._legend["critical path"] = Line2D([], [], color=style.INK, lw=1.8)

    def finish(self, title: str, note: str) -> Axes:
        faults, last_labelled = self._record.faults, -np.inf
        for number, fault in enumerate(faults[:: max(len(faults) // 100, 1)]):
            self._legend["fault"] = self.ax.axvline(fault.time, color=style.INK, ls=":", lw=1.2)
            if fault.until is not None:
                self.ax.axvspan(fault.time, fault.until, color=style.FAINT, zorder=0)
                self._legend["frozen or cut off"] = Patch(color=style.FAINT)
            if number < _MOST_FAULT_LABELS and fault.time - last_labelled > 0.2 * self._end:
                last_labelled = fault.time
                words = f" {fault.fault} {clipped(fault.target, 14)} "
                side = "left" if fault.time < 0.8 * self._end else "right"
                style.as_typed([self.ax.text(fault.time, -0.45, words, fontsize=8, ha=side)])
                self.ax.set_ylim(top=-1.1)
        style.time_axis(self.ax, self._end)
        shares = "height is the share in a state" if self._shows_shares else ""
        legend = {**style.swatches(self._states), **self._legend}
        return style.finish(self.ax, title, "; ".join(filter(None, [note, shares])), legend)


def by_job(
    history: History, path: list[Step], ax: Axes | None, groups: list[Group] | None = None
) -> Axes:
    groups = fold(history, MOST_ROWS) if groups is None else groups
    spans = Spans.of_jobs(history.record).by_row([group.jobs for group in groups])
    still_open = [each.where(each.state < CODES["completed"]) for each in spans]
    rows = [_Row(g.label, each, len(g.jobs)) for g, each in zip(groups, still_open, strict=True)]
    chart = _Chart(history, ax, rows)
    for state in ENDED:
        times = [each.in_state(state).start for each in spans]
        if state != "failed":  # of many, the last says enough
            times = [t[-1:] if len(g.jobs) > 1 else t for t, g in zip(times, groups, strict=True)]
        ys = np.repeat(np.arange(len(rows)), [len(each) for each in times])
        chart.mark(state, np.concatenate([[], *times]), ys)
    row_of = {job: y for y, group in enumerate(groups) for job in group.jobs}
    chart.mark_setbacks(history.stints, [row_of[stint.job] for stint in history.stints])
    chart.underline([(row_of[step.job], step.start, step.end) for step in path])
    return chart.finish("Jobs", folding_note(groups))


def by_worker(history: History, path: list[Step], ax: Axes | None) -> Axes:
    """A bar has the colour of the state that its job went to."""
    stints, spans = history.stints, busy_spans(history)
    slots = _slots(stints, spans)
    queue_of = {worker.name: worker.queue_key for worker in history.record.workers}
    rank = {name: number for number, name in enumerate(queue_of)}
    distinct = sorted(set(slots), key=lambda slot: (rank[slot[0]], slot[1]))
    several = {worker for worker, number in distinct if number > 1}
    for name_of in (
        lambda worker, number: f"{worker} · {number}" if worker in several else worker,
        lambda worker, _: worker,
        lambda worker, _: queue_of[worker].removeprefix("bull:"),
        lambda *_: "all workers",
    ):
        members = defaultdict(list)
        for slot in distinct:
            members[name_of(*slot)].append(slot)  # type: ignore[no-untyped-call]
        if len(members) <= MOST_ROWS:
            break
    row_of = {slot: y for y, group in enumerate(members.values()) for slot in group}
    ys = [row_of[slot] for slot in slots]
    spans.owner = np.array(ys, dtype=np.intp)
    parts = spans.by_row([[y] for y in range(len(members))])
    rows = [
        _Row(clipped(name, 40), part, len(group))
        for (name, group), part in zip(members.items(), parts, strict=True)
    ]
    chart = _Chart(history, ax, rows)
    # A job that took no time has no bar.
    instant = spans.where(spans.end == spans.start)
    for state in ENDED:
        chart.mark(state, instant.in_state(state).start, instant.in_state(state).owner)
    chart.mark_setbacks([s._replace(end=history.busy_until(s)) for s in stints], ys)
    row_at = {(stint.job, stint.end): y for stint, y in zip(stints, ys, strict=True)}
    running = [step for step in path if step.phase in ("running", "lost to a stall")]
    chart.underline([(row_at[step.job, step.end], step.start, step.end) for step in running])
    note = f"{len(distinct):,} slots folded into {len(rows):,} rows" * (len(rows) < len(distinct))
    return chart.finish("Worker slots, by where each job went", note)


def _slots(stints: Sequence[Stint], spans: Spans) -> list[tuple[str, int]]:
    """Give each stint its worker's lowest free slot."""
    slots = [("", 0)] * len(stints)
    busy: dict[str, list[tuple[float, int]]] = defaultdict(list)
    free: dict[str, list[int]] = defaultdict(list)
    for index in np.lexsort((spans.end, spans.start)).tolist():
        worker, start = stints[index].worker, stints[index].start
        while busy[worker] and busy[worker][0][0] <= start:
            heappush(free[worker], heappop(busy[worker])[1])
        number = heappop(free[worker]) if free[worker] else len(busy[worker]) + 1
        heappush(busy[worker], (spans.end[index], number))
        slots[index] = worker, number
    return slots
