"""Jobs in each state, and workers' utilisation, over time."""

from collections import Counter
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from flowsim.markup import clipped
from flowsim.record import STATES
from flowsim.results.history import History
from flowsim.results.plots import style
from flowsim.results.spans import CODES, Spans, telling_times

_MOST_POINTS = 1000
_MOST_EXACT_POINTS = 150
_MOST_QUEUES = 6


def states(history: History, ax: Axes | None) -> Axes:
    record, ax = history.record, style.axes(ax)
    spans, times = Spans.of_jobs(record), telling_times(record, _MOST_POINTS)
    counts = {state: spans.in_state(state).count_at(times) for state in reversed(STATES)}
    shown = [state for state in counts if counts[state].any()]
    # The last counts go on to the edge, or they would not be seen.
    edges, floor = np.append(times, 1.025 * max(record.end_time, 1)), np.zeros(len(times))
    for state in shown:
        top = floor + counts[state]
        ax.stairs(top, edges, baseline=floor, fill=True, color=style.COLOURS[state], lw=0)
        floor = top
    ax.set_ylim(0, max(floor.max(), 1))
    ax.set_ylabel("jobs")
    ax.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    ax.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    style.time_axis(ax, record.end_time)
    return style.finish(ax, "Jobs in each state", "", style.swatches(shown))


def busy_spans(history: History) -> Spans:
    """A span for each stint, in the state that it led to."""
    rows = [(s.job, CODES[s.result], s.start, history.busy_until(s)) for s in history.stints]
    job, state, start, finish = np.array(rows, dtype=np.int64).reshape(-1, 4).T
    return Spans(job, state, start.astype(float), finish.astype(float))


def utilisation(history: History, ax: Axes | None) -> Axes:
    record, ax = history.record, style.axes(ax)
    end, busy = max(record.end_time, 1), busy_spans(history)
    workers = [worker for worker in record.workers if worker.started_at is not None]
    lives = np.array(
        [(w.started_at, end if w.stopped_at is None else w.stopped_at) for w in workers],
        dtype=float,
    ).reshape(-1, 2)
    edges = np.unique([0, end, *busy.start, *busy.end, *np.minimum(lives, end).flat])
    if averaged := len(edges) > _MOST_EXACT_POINTS:
        edges = np.linspace(0, end, _MOST_EXACT_POINTS)
    job_queues = np.array(
        [history.jobs[job].queue_key for job in busy.owner.tolist()], dtype=object
    )
    work = Counter(dict.fromkeys((worker.queue_key for worker in workers), 0))
    work.update(job_queues.tolist())
    colours = [style.COLOURS[state] for state in ("active", "waiting", "completed", "delayed")]
    legend = {}
    for (queue, _), colour, dashes in zip(
        work.most_common(_MOST_QUEUES), cycle(colours), cycle(["-", "--", ":"]), strict=False
    ):
        own = np.array([worker.queue_key == queue for worker in workers])
        sizes = np.array([worker.concurrency for worker in workers])[own]
        slots = Spans(sizes, sizes, *lives[own].T).mean_between(edges, sizes)
        used = busy.where(job_queues == queue).mean_between(edges)
        share = np.divide(used, slots, out=np.full(len(used), np.nan), where=slots > 1e-9)
        mean = used @ np.diff(edges) / max(slots @ np.diff(edges), 1e-9)
        name = f"{clipped(queue.removeprefix('bull:'), 24)} ({mean:.0%})"
        legend[name] = ax.stairs(share, edges, baseline=None, color=colour, ls=dashes, lw=1.8)
    ax.set_ylim(-0.03, 1.05)
    ax.set_ylabel("slots in use")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    style.time_axis(ax, end)
    notes = ["averaged over short spans"] * averaged
    notes += [f"the {_MOST_QUEUES} busiest of {len(work):,} queues"] * (len(work) > _MOST_QUEUES)
    return style.finish(ax, "Worker utilisation", "; ".join(notes), legend)
