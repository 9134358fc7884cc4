"""Fits a queue's workers.

Redis knows neither their concurrency nor their rate limiter. Both show in the times at which jobs
start after they have had to wait.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import partial

from flowsim.client.codec import Json
from flowsim.live.events import most_at_once
from flowsim.live.fitting.occupancy import Span, spans_in_stream
from flowsim.live.fitting.past_jobs import PastAttempt, PastJob
from flowsim.live.fitting.sources import Source
from flowsim.live.replay import prefix_option
from flowsim.live.translation import Assumptions
from flowsim.results.percentiles import percentile
from flowsim.support.times import UNITS

_WAITED = 25  # milliseconds; a free worker takes a job sooner
_HANDOVER = 5  # milliseconds from one job's end to the start of the job that takes its slot
# Without a limiter's key, only a job that waited this long while no other ended shows a limiter.
_HELD_BACK = 250
_SLOW_HANDOVER = 50
_ENOUGH = 5
_MOST = 0.6  # the share of observations that must agree
# A limit is still believed if this many windows exceed it, for each one that just met it. Clocks
# that differ can cause a few.
_BREACHES = 0.1
_WINDOWS = sorted(
    {100, 200, 250, 500, *(UNITS[unit] * n for unit in "smh" for n in (1, 2, 3, 5, 10, 15, 20, 30))}
)


def fit_workers(source: Source, jobs: Sequence[PastJob], assumed: Assumptions) -> Json | None:
    queue = source.queue
    note = partial(assumed.note, about=repr(queue.title))
    every = [attempt for job in jobs for attempt in job.attempts]
    in_stream = spans_in_stream(source)
    if not every and not in_stream and not queue.connected:
        note("A queue in which no job was seen to run has no worker")
        return None
    # Events are preferred: a hash lacks earlier attempts, and its times are by a worker's clock.
    exact = [attempt for job in jobs if job.position is not None for attempt in job.attempts]
    plain = [attempt for job in jobs if not job.is_parent for attempt in job.attempts]
    timeline = _Starts(in_stream, exact)
    spans = [(attempt.start, attempt.end) for attempt in every]
    spans += ((start, queue.seen.time) for start in source.running.values())
    if len(timeline.waits) < _ENOUGH:
        timeline = _Starts(spans, [*exact, *plain])
    most = max(most_at_once(spans), most_at_once(in_stream), len(queue.seen.active), 1)
    slots = timeline.slots()
    is_lower_bound = slots in (None, queue.seen.setting("concurrency"))
    if slots is None or is_lower_bound:
        slots = most
        note(
            "Workers that were seldom all busy have as many slots as were ever in use. They may"
            " have more, so correct `workers`"
        )
    elif most > 1.2 * slots + 1:
        note("A queue keeps its usual number of slots, though at times it had more")
    names = {job.live.fields.get("pb") for job in jobs[-100:] if job.live} - {None}
    count = queue.connected or (len(names) if len(names) > 1 else 0)
    if count and is_lower_bound:
        slots += -slots % count
    if not count or slots % count:
        count = slots
        note("Where the number of workers is not known, each slot is a worker")
    opts = {"concurrency": slots // count} | prefix_option(queue)
    if "max" not in queue.seen.meta and every:
        has_key = source.has_limiter or bool(queue.seen.limiter_count)
        if limiter := timeline.limiter(has_key):
            opts["limiter"] = dict(zip(("max", "duration"), limiter, strict=True))
            if has_key:
                note("A worker's `limiter` is inferred from when its jobs started")
            else:
                note(
                    "A `limiter` is guessed from when jobs started, though Redis showed none. If"
                    " your workers have none, delete it"
                )
            note(
                "Workers start a job as soon as their `limiter` allows. Those of BullMQ 4 and of"
                " early 5 may be later, so run the model with --bullmq node_modules/bullmq"
            )
        elif has_key:
            note(
                "A `limiter` that held too few jobs back to be measured is left out. Add it to"
                " `workers` before you raise the load"
            )
    if queue.seen.is_paused:
        note("A queue that is paused now is not paused")
    return {"queueName": queue.name, "count": count, "opts": opts}


class _Starts:
    """When a queue's attempts started and ended, and which starts came after a wait."""

    def __init__(self, spans: Sequence[Span], with_ready_times: Sequence[PastAttempt]) -> None:
        self._starts = sorted(start for start, _ in spans)
        self._ends = sorted(end for _, end in spans)
        waits = [(a.start, a.start - a.ready) for a in with_ready_times if a.ready is not None]
        # A wait that every job has is network time or a difference in clocks, so subtract it.
        least = max(min((wait for _, wait in waits), default=0), 0)
        self.waits = {
            start: wait - least for start, wait in sorted(waits) if wait > least + _WAITED
        }

    def slots(self) -> int | None:
        """The number of slots, or None if they were seldom full.

        When a job that has waited starts just as another ends, every slot is in use.
        """
        busy = sorted(
            bisect_right(self._starts, time) - bisect_right(self._ends, time)
            for time in self.waits
            if self._follows_an_end(time)
        )
        if len(busy) < _ENOUGH:
            return None
        # Other slots may be between two jobs at that instant, so the count can be a little low.
        slots = int(percentile(busy, 0.8))
        near = sum(0.9 * slots <= count <= slots for count in busy)
        return slots if slots > 0 and near >= _MOST * len(busy) else None

    def limiter(self, has_key: bool) -> tuple[int, int] | None:
        """The `max` and `duration` of the limiter that explains the most waits, if any does.

        If the limiter's key was not seen, it takes stronger evidence.
        """
        least, handover = (_WAITED, _HANDOVER) if has_key else (_HELD_BACK, _SLOW_HANDOVER)
        long_waits = (time for time, wait in self.waits.items() if wait > least)
        held = {time for time in long_waits if not self._follows_an_end(time, handover)}
        if not held:
            return None
        fits = [(*self._full_windows(duration, held), duration) for duration in _WINDOWS]
        support, most, duration = max(fits, key=lambda fit: (fit[0], fit[2]))
        return (most, duration) if support >= _ENOUGH else None

    def _full_windows(self, duration: int, held: set[int]) -> tuple[int, int]:
        """How many windows of this length held jobs back, and how many starts each allowed.

        BullMQ opens a window at the first start after the last window. A window was full if the
        start just after it is in `held`: that job had waited, and no other had made room by ending.
        """
        starts, sizes, full = self._starts, [], Counter[int]()
        first, lateness = 0, max(2 * _WAITED, min(duration // 5, 250))
        while (after := bisect_left(starts, starts[first] + duration - 1)) < len(starts):
            sizes.append(after - first)
            time = starts[after]
            is_prompt = time - starts[first] - duration <= lateness
            if is_prompt and time in held:
                full[sizes[-1]] += 1
            first = after
        most, count = full.most_common(1)[0] if full else (0, 0)
        is_a_limit = sum(size > most for size in sizes) <= _BREACHES * count
        return count if is_a_limit and count >= _MOST * full.total() else 0, most

    def _follows_an_end(self, time: int, within: int = _HANDOVER) -> bool:
        return bisect_right(self._ends, time) > bisect_left(self._ends, time - within)
