"""Fits the jobs that job schedulers added, as calls of `upsertJobScheduler`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.client.schedulers import RepeatOptions
from flowsim.live.fitting.arrival_fit import written
from flowsim.live.fitting.past_jobs import Kind, PastJob
from flowsim.live.replay import prefix_option
from flowsim.live.translation import Assumptions
from flowsim.support.times import UNIX_EPOCH
from flowsim.support.validation import BadValue, validate


class FittedScheduler(NamedTuple):
    """One scheduler, with the Unix times at which its first and last known jobs were due."""

    kind: Kind
    id: str
    repeat: Json  # `every`, or else `pattern` and perhaps `tz`
    opts: Json
    first: int
    last: int
    is_older: bool = False  # it may have made jobs before the first

    def upsert(self, start: int, longer_by: int) -> Json | None:
        """The action that makes it, in a run from `start`. None if it has ended by then."""
        every, first, last = self.repeat.get("every"), self.first, self.last + longer_by
        if last < start:
            return None
        repeat = self.repeat | ({"every": written(every)} if every else {})
        if first < start or self.is_older:
            first = start + (first - start) % every if every else start
        elif not every:
            repeat["immediately"] = True
        # With `every`, a job that starts by the endDate adds one more, so end just before the last.
        end = last - 1 if every else last
        repeat |= {"endDate": _iso(end)} if first <= end else {"limit": 1}
        template = {"name": self.kind.name} | ({"opts": dict(self.opts)} if self.opts else {})
        target = {"queue": self.kind.queue.name, **prefix_option(self.kind.queue)}
        call = {"call": "upsertJobScheduler", "args": [self.id, repeat, template]}
        return {"at": written(first - start), **target, **call}


def fit_schedules(
    jobs: Sequence[PastJob], opts: Json, is_older: bool, assumed: Assumptions
) -> list[FittedScheduler]:
    """The schedulers that made these jobs, which are of one kind.

    They are named after the jobs, since their own ids may hold users' data.
    """
    kind = jobs[0].kind
    times: dict[str, list[int]] = defaultdict(list)  # by "repeat:ID", which also names its hash
    for job in jobs:
        times[job.id.rpartition(":")[0]].append(job.added)
    asked = (("HMGET", kind.queue.base + key, "every", "pattern", "tz") for key in times)
    schedules = []
    for number, (dues, stored) in enumerate(
        zip(times.values(), kind.queue.server.ask_all(asked), strict=True), 1
    ):
        repeat, gaps = _stored_repeat(*stored), [b - a for a, b in pairwise(dues)]
        has_beat = bool(repeat or gaps)
        if repeat:
            assumed.note("A scheduler had its present schedule throughout")
        else:
            note = "A scheduler whose schedule is gone, or cannot be modelled, keeps its usual gap"
            assumed.note(note, repr(kind.name))
            repeat = {"every": max(median_low(gaps or [0]), 1)}
        name = kind.name if len(times) == 1 else f"{kind.name} {number}"
        schedules.append(
            FittedScheduler(kind, name, repeat, opts, dues[0], dues[-1], is_older and has_beat)
        )
    return schedules


def _stored_repeat(every: str | None, pattern: str | None, tz: str | None) -> Json:
    with suppress(BadValue, ValueError):
        given = {"every": float(every)} if every else {"pattern": pattern, "tz": pattern and tz}
        return dict(validate(RepeatOptions, given))
    return {}


def _iso(time: int) -> str:
    moment = UNIX_EPOCH + timedelta(milliseconds=time)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
