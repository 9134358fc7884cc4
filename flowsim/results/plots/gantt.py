"""Gantt charts, by job or by worker slot."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from flowsim.record.format import ENDED, STATES
from flowsim.results.focus import Focus
from flowsim.results.folding import SETBACKS, Group, fold, folding_note
from flowsim.results.history import Stint
from flowsim.results.lanes import Lane, slot_numbers, worker_lanes
from flowsim.results.plots import style
from flowsim.results.plots.load import job_spans
from flowsim.results.spans import CODES, Array, Spans
from flowsim.support.markup import shortened

_MOST_ROWS = 36
_MOST_BARS = 150
_MOST_FULL_SIZE_MARKS = 8
_MARKS_ACROSS = 70
_LONGEST_PATH_APART = 10
_BINS = 400
_HEIGHT = 0.62
_MARKS: dict[str, dict[str, Any]] = {
    "completed": {"marker": "o", "color": style.COLOURS["completed"], "mec": "white"},
    "failed": {"marker": "X", "color": style.COLOURS["failed"], "mec": "white", "ms": 9},
    "removed": {"marker": "s", "color": style.COLOURS["removed"], "mec": "white", "ms": 5},
    "retry": {"marker": "v", "color": "white", "mec": style.INK},
    "stall": {"marker": "D", "color": "white", "mec": style.INK, "ms": 5},
    "rolled back": {"marker": "<", "color": style.INK, "mec": "white", "ms": 8},
    "lost": {"marker": "^", "color": style.COLOURS["failed"], "mec": "white", "ms": 9},
}


@dataclass
class _Row:
    label: str
    spans: Spans
    size: int  # how many jobs or slots it stands for


class _Chart:
    def __init__(self, focus: Focus, ax: Axes | None, rows: list[_Row], to_peak: bool) -> None:
        """Draws the bars. A row that stands for several jobs or slots is a stacked area.

        With `to_peak` the area's peak fills the row's height. Otherwise the row's `size` does.
        """
        self._focus = focus
        self._start, self._end = focus.start, focus.end
        self._to_peak = to_peak
        self.ax = style.axes(ax, len(rows))
        self._states: list[str] = []
        self._legend: dict[str, Any] = {}
        self._has_stacks = False
        for y, row in enumerate(rows):
            self._bars(y, row)
        style.name_rows(self.ax, [row.label for row in rows])

    def _bars(self, y: int, row: _Row) -> None:
        start, end = (a.clip(self._start, self._end) for a in (row.spans.start, row.spans.end))
        spans = Spans(row.spans.owner, row.spans.state, start, end).where(end > start)
        by_state = {STATES[c]: spans.in_state(STATES[c]) for c in np.unique(spans.state)[::-1]}
        self._states += by_state
        if row.size == 1 and len(spans.start) <= _MOST_BARS:
            for state, own in by_state.items():
                bars = list(zip(own.start, own.end - own.start, strict=True))
                # A white edge parts one bar from the next, but would cover a thin bar.
                colour, thin = style.COLOURS[state], (self._end - self._start) / _BINS
                rims = ["white" if length > thin else colour for _, length in bars]
                look: Any = {"facecolor": colour, "edgecolor": rims, "lw": 0.4}
                self.ax.broken_barh(bars, (y - _HEIGHT / 2, _HEIGHT), **look)
        elif by_state:
            self._has_stacks = True
            edges = np.linspace(self._start, self._end, _BINS + 1)
            means = {state: own.mean_between(edges) for state, own in by_state.items()}
            full = np.max(sum(means.values())) if self._to_peak else row.size
            floor = np.full(_BINS, y + _HEIGHT / 2)
            for state, mean in means.items():
                top = floor - _HEIGHT * mean / full
                xs, low, high = np.repeat(edges, 2)[1:-1], np.repeat(floor, 2), np.repeat(top, 2)
                self.ax.fill_between(xs, low, high, color=style.COLOURS[state], lw=0)
                floor = top

    def mark(self, kind: str, times: Array, ys: Array) -> None:
        within = (self._start <= times) & (times <= self._end)
        times, ys = times[within], ys[within]
        if len(times):
            # One mark for each place that the eye can tell apart.
            across = np.round((times - self._start) / (self._end - self._start) * _MARKS_ACROSS)
            _, kept = np.unique(across + ys * (_MARKS_ACROSS + 1), return_index=True)
            look: Any = {"ls": "", "mew": 0.7, "ms": 7, **_MARKS[kind]}
            if np.bincount(ys[kept].astype(int)).max() > _MOST_FULL_SIZE_MARKS:
                ys, look = ys - _HEIGHT / 2 - 0.08, {**look, "ms": look["ms"] * 0.55, "mew": 0.4}
            zorder = 5 if kind in ("failed", "lost") else 4
            self._legend[kind] = self.ax.plot(times[kept], ys[kept], zorder=zorder, **look)[0]

    def mark_setbacks(self, ends: Sequence[tuple[int, int, Stint]]) -> None:
        """Marks the retries and stalls among these stints, each of which has a time and a row."""
        setbacks = [end for end in ends if end[2].reason is not None and end[2].result != "failed"]
        for kind, stalled in (("retry", False), ("stall", True)):
            chosen = [(time, y) for time, y, stint in setbacks if stint.stalled == stalled]
            self.mark(kind, *np.array(chosen, dtype=float).reshape(-1, 2).T)

    def underline(self, steps: Sequence[tuple[int, int, int]]) -> None:
        merged: list[list[int]] = []
        for y, start, end in steps:
            if end < self._start or start > self._end:
                continue
            if merged and merged[-1][0] == y and merged[-1][2] == start:
                merged[-1][2] = end
            else:
                merged.append([y, start, end])
        if merged:
            ys, starts, ends = np.array(merged, dtype=float).T
            self.ax.hlines(ys + _HEIGHT / 2 + 0.08, starts, ends, color=style.INK, lw=1.8)
            self._legend["critical path"] = Line2D([], [], color=style.INK, lw=1.8)

    def finish(self, title: str, note: str) -> Axes:
        faults = self._focus.record.faults
        style.time_axis(self.ax, self._end, start=self._start)
        self._legend |= style.mark_faults(self.ax, faults)
        if style.name_faults(self.ax, faults):
            self.ax.set_ylim(top=-1.3)
        height = "the jobs in each state" if self._to_peak else "the share in use"
        note = style.notes(
            self._focus.note, note, f"height is {height}" if self._has_stacks else ""
        )
        return style.finish(self.ax, title, note, style.swatches(self._states) | self._legend)


def folded(focus: Focus) -> list[Group]:
    """The rows of a figure. In a single flow, the jobs on the critical path keep their own."""
    on_path = {step.job for step in focus.path} if len(focus.flows) == 1 else set()
    apart = on_path if len(on_path) <= _LONGEST_PATH_APART else set()
    return fold(focus.history, _MOST_ROWS, focus.jobs, apart)


def _label(group: Group) -> str:
    """The row's label, with a setback that all of its jobs had, such as `retried`."""
    shared = [word for word in SETBACKS if group.setbacks[word] == len(group.jobs)]
    return " ".join([group.label, *shared[:1]])


def by_job(focus: Focus, ax: Axes | None) -> Axes:
    """A row for each job, or for each group of similar jobs, coloured by state."""
    groups = folded(focus)
    spans = job_spans(focus).by_row([group.jobs for group in groups])
    unfinished = [each.where(each.state < CODES["completed"]) for each in spans]
    rows = [_Row(_label(g), each, len(g.jobs)) for g, each in zip(groups, unfinished, strict=True)]
    chart = _Chart(focus, ax, rows, to_peak=True)
    for state in ENDED:
        times = [each.in_state(state).start for each in spans]
        if state != "failed":  # for a row of many, only the last is marked
            times = [t[-1:] if len(g.jobs) > 1 else t for t, g in zip(times, groups, strict=True)]
        ys = np.repeat(np.arange(len(rows)), [len(each) for each in times])
        chart.mark(state, np.concatenate([[], *times]), ys)
    row_of = {job: y for y, group in enumerate(groups) for job in group.jobs}
    chart.mark_setbacks(
        [(s.end, row_of[s.job], s) for s in focus.history.stints if s.job in row_of]
    )
    record = focus.record
    lost = {(row.time, row.job) for row in record.losses}
    undone = {(row.time, row.job) for row in record.rollbacks} - lost
    for kind, hits in (("rolled back", undone), ("lost", lost)):
        places = [(time, row_of[job]) for time, job in sorted(hits) if job in row_of]
        chart.mark(kind, *np.array(places, dtype=float).reshape(-1, 2).T)
    if len(focus.flows) <= _MOST_ROWS:
        chart.underline([(row_of[s.job], s.start, s.end) for s in focus.path if s.job in row_of])
    return chart.finish("Jobs", folding_note(groups))


def by_worker(focus: Focus, ax: Axes | None) -> Axes:
    """A row for each slot of a worker. A bar has the colour of the state that its job went to."""
    history, jobs = focus.history, set(focus.jobs)
    stints = [
        s for s in history.stints if s.job in jobs and s.start <= focus.end and s.end >= focus.start
    ]
    ends = list(map(history.busy_until, stints))
    names, sizes, ys = _worker_rows(focus, stints, ends)
    columns = ys, [CODES[s.result] for s in stints], [s.start for s in stints], ends
    spans = Spans(*map(np.array, columns, (np.intp, np.intp, float, float)))
    parts = spans.by_row([[y] for y in range(len(names))])
    chart = _Chart(focus, ax, list(map(_Row, names, parts, sizes)), to_peak=False)
    instant = spans.where(spans.end == spans.start)  # a job that took no time has no bar
    for state in ENDED:
        marked = (spans if state == "failed" else instant).in_state(state)
        chart.mark(state, marked.end, marked.owner)
    chart.mark_setbacks(list(zip(ends, ys, stints, strict=True)))
    if len(focus.flows) <= _MOST_ROWS:
        row_at = {(stint.job, stint.end): y for stint, y in zip(stints, ys, strict=True)}
        steps = [step for step in focus.path if (step.job, step.end) in row_at]
        running = [step for step in steps if step.phase in ("running", "lost to a stall")]
        chart.underline([(row_at[step.job, step.end], step.start, step.end) for step in running])
    slots = sum(sizes)
    note = f"{slots:,} slots folded into {len(names):,} rows" if len(names) < slots else ""
    return chart.finish("Worker slots, by where each job went", note)


def _worker_rows(
    focus: Focus, stints: list[Stint], ends: list[int]
) -> tuple[list[str], list[int], list[int]]:
    """The rows' labels, how many slots each stands for, and the row of each stint."""
    lanes, keys = worker_lanes(focus.record), [job.queue_key for job in focus.record.jobs]
    lane_of = {(lane.queue_key, name): n for n, lane in enumerate(lanes) for name in lane.names}
    for stint in stints:  # a job that was taken by hand has no worker in the record
        if (keys[stint.job], stint.worker) not in lane_of:
            lane_of[keys[stint.job], stint.worker] = len(lanes)
            lanes.append(Lane(keys[stint.job]))
    owners = [lane_of[keys[stint.job], stint.worker] for stint in stints]
    numbers = slot_numbers(list(zip([stint.start for stint in stints], ends, owners, strict=True)))
    slots = list(zip(owners, numbers, strict=True))
    distinct = sorted(set(slots))
    several = {lane for lane, number in distinct if number > 1}
    workers = _lane_labels(lanes)
    # From the finest rows to the coarsest, until they fit. Each gives a row's key and its label.
    ways: list[Callable[[int, int], tuple[object, str]]] = [
        lambda lane, slot: (
            (lane, slot),
            f"{workers[lane]} · {slot}" if lane in several else workers[lane],
        ),
        lambda lane, _: (lane, workers[lane]),
        lambda lane, _: (key := lanes[lane].queue_key, shortened(key.removeprefix("bull:"), 40)),
        lambda *_: (None, "all workers"),
    ]
    for row_of_slot in ways:
        members = defaultdict(list)
        for slot in distinct:
            members[row_of_slot(*slot)].append(slot)
        if len(members) <= _MOST_ROWS:
            break
    y_of = {slot: y for y, row in enumerate(members.values()) for slot in row}
    return [name for _, name in members], list(map(len, members.values())), [y_of[s] for s in slots]


def _lane_labels(lanes: list[Lane]) -> list[str]:
    """The first worker's name, its queue if it serves several, and how many replaced it."""
    firsts = [next(iter(lane.names), "no worker") for lane in lanes]
    shared = {name for name, count in Counter(firsts).items() if count > 1}
    labels = []
    for name, lane in zip(firsts, lanes, strict=True):
        label = shortened(name, 32)
        if name in shared:
            label += f" ({shortened(lane.queue_key.removeprefix('bull:'), 20)})"
        if len(lane.names) > 1:
            label += f" +{len(lane.names) - 1:,}"
        labels.append(label)
    return labels
