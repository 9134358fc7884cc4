"""Lists the faults to try on a run, the most promising first.

A fault is put at a point: a moment at which a job changed state, or its processor began or ended a
wait.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

from flowsim.client.codec import from_json
from flowsim.hosts.waits import Point, Wait
from flowsim.record.format import JobRow, Record
from flowsim.results.folding import stem
from flowsim.search.faults import FaultKind, InjectedFault, Target, Variation
from flowsim.search.grouping import JobGroup
from flowsim.support.globs import glob
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT, FINISHING, IN_CODE, RETURNING

Vary = Literal["failures", "durations", "order", "crashes", "freezes", "outages"]

VARIED_BY: dict[FaultKind, Vary] = {
    "failure": "failures",
    "late failure": "failures",
    "crash": "crashes",
    "producer crash": "crashes",
    "duration": "durations",
    "freeze": "freezes",
    "outage": "outages",
}

_MOST_PARTIAL_FAILURES = 3  # how many values of N are tried for "fails its first N attempts"
_MOST_ATTEMPTS_TO_FAIL_LATE = 100  # since a scenario needs an action for each
_FIRST_ROUNDS = 3  # of a loop, which are tried along with its last round
_DEFAULT_INTERVAL = 30_000  # BullMQ's, for both locks and stalled checks
# Long enough for a Redis call to give up, but too short for the job to lose its lock and run again.
_SHORT_OUTAGE = 10_000
_NO_WAIT = Wait("other", ())

# For each application, by time: the point at which it added a job, and that point's position.
Adds = dict[str, dict[int, tuple[int, Point]]]


class Faults(NamedTuple):
    """The faults that could be added to one run."""

    main: list[InjectedFault]
    # The faults in the middle rounds of a loop. They are tried last, and never in pairs.
    repeats: list[InjectedFault]
    is_all: bool = True  # false if some were left out because they cannot be carried out


class Candidates:
    """Makes the faults that a search may try, within the limits that the user gave."""

    def __init__(
        self,
        groups: Sequence[JobGroup],
        vary: Collection[Vary],
        may_fail: Sequence[str],
        end_time: int,
    ) -> None:
        self._groups = groups
        self._group_of = {job: group for group in groups for job in group.members}
        self._vary = vary
        self._may_fail = may_fail
        self._longest = end_time + 1000  # so that a job outlasts all others

    def members(self, job: Target) -> list[Target]:
        """The jobs that are equivalent to this one, including itself."""
        return self._group_of[job].members if job in self._group_of else [job]

    def signature(self, fault: InjectedFault) -> object:
        """A key that is equal for the same fault on equivalent jobs, or in any round of a loop."""
        job = fault.job
        who = self.members(job)[0] if job in self._group_of else (stem(job.name), job.queue)
        is_failure = VARIED_BY[fault.kind] == "failures"
        amount = fault.amount if is_failure else fault.amount == _SHORT_OUTAGE
        return fault.kind, who, fault.moment, fault.wait, amount

    def after(
        self,
        done: InjectedFault | None,
        record: Record,
        points: Sequence[Point],
        producers: Collection[str],
    ) -> Faults:
        """The faults that could be added to a run, which had the fault `done` or none."""
        jobs = self._chosen_jobs(record, done)
        first = 0  # the position of the first point after `done`, since a second fault comes later
        if done is not None and done.moment:
            name = done.job.id, done.job.queue, done.moment, done.nth
            hits = (
                position + 1
                for position, (job, moment, nth, *_) in enumerate(points)
                if (job.id, job.queue.name, moment, nth) == name
            )
            first = next(hits, len(points))
        own: dict[int, list[tuple[int, Point]]] = defaultdict(list)
        for position, point in enumerate(points):
            if point.job.index in jobs:
                own[point.job.index].append((position, point))
        lock_times = _times_to_lose_a_lock(record)
        adds = _own_adds(points, producers)
        faults = list(_producer_crashes(adds, first))
        for index, job in jobs.items():
            row = record.jobs[index]
            # A behavior changes the points of a run. So it always comes first in a pair with a
            # fault at a point, unless its job exists only because of that fault.
            if done is None or not done.moment or job not in self._group_of:
                faults += [
                    fault
                    for fault in self._behaviors(job, row)
                    if done is None or (fault.kind, job) != (done.kind, done.job)
                ]
            long_time = lock_times.get(row.queue_key, 0) + _first_run_time(own[index]) + 1000
            at_moments = self._at_moments(job, row, own[index], first, long_time)
            if own[index] and own[index][0][1].job.worker in adds:
                workers = sum(worker.queue_key == row.queue_key for worker in record.workers)
                at_moments = _sparing_the_process(at_moments, has_another_worker=workers > 1)
            faults += at_moments
        faults = [fault for fault in faults if VARIED_BY[fault.kind] in self._vary]
        possible = list(filter(_is_possible, faults))
        main, repeats, _ = self._without_repeats(possible)
        return Faults(_in_turns(main), repeats, len(possible) == len(faults))

    def _chosen_jobs(self, record: Record, done: InjectedFault | None) -> dict[int, Target]:
        """The jobs to put faults on, by index.

        They are the first of each group, a second one from the group that `done` hit, and one of
        each kind of job that only this run has.
        """
        wanted = {group.members[0] for group in self._groups}
        wanted.update(self.members(done.job)[:2] if done else ())
        chosen, new_sorts = {}, set()
        for index, row in enumerate(record.jobs):
            job = Target(row.id, row.name, row.queue)
            if job in wanted:
                chosen[index] = job
            elif job not in self._group_of and (stem(job.name), job.queue) not in new_sorts:
                new_sorts.add((stem(job.name), job.queue))  # it was added only after a fault
                chosen[index] = job
        return chosen

    def _is_fallible(self, job: Target, row: JobRow) -> bool:
        if job in self._group_of:
            return self._group_of[job].may_fail
        if not self._may_fail:
            return row.parent is not None
        return any(fits(job.id) or fits(job.name) for fits in map(glob, self._may_fail))

    def _behaviors(self, job: Target, row: JobRow) -> Iterator[InjectedFault]:
        """The faults that hold for a whole run: the job fails, or takes another time."""
        if self._is_fallible(job, row):
            counts = range(1, _attempts(row))
            for count in dict.fromkeys([0, *counts[: _MOST_PARTIAL_FAILURES - 1], *counts[-1:]]):
                yield InjectedFault("failure", job, count)
        yield InjectedFault("duration", job, self._longest)
        if job in self._group_of and self._group_of[job].has_duration:
            yield InjectedFault("duration", job, 0)

    def _at_moments(
        self,
        job: Target,
        row: JobRow,
        points: Sequence[tuple[int, Point]],
        first: int,
        long_time: int,
    ) -> Iterator[InjectedFault]:
        """The faults at a job's points, from position `first` on.

        `long_time` is how long a freeze or an outage must last for the job to lose its lock.
        """
        attempts, is_fallible = _attempts(row), self._is_fallible(job, row)
        # By default even a job with no parent may fail an attempt, if it has another one left.
        may_fail_late = is_fallible or (not self._may_fail and row.attempts_made < attempts)
        has_code = any(point.moment in IN_CODE for _, point in points)
        last_wait, is_active = None, False
        for position, (_, moment, nth, _, wait, _) in points:
            kinds: list[FaultKind] = []
            if wait is not None:
                kinds, last_wait = _kinds_at_wait(moment, wait), wait
            elif moment == "active":
                kinds = ["crash"] if has_code else ["crash", "freeze"]
                last_wait, is_active = _NO_WAIT if has_code else None, True
            elif moment == RETURNING:
                kinds, wait = ["late failure"], last_wait
            elif moment == FINISHING:
                kinds, wait = ["crash", "outage"], last_wait
                kinds += ["freeze"] if has_code else []
            elif is_active:  # the worker has just let go of the job, and may have fetched the next
                kinds, is_active = ["crash"], False
            for kind in kinds if position >= first else ():
                if kind != "late failure":
                    amount = 0 if kind == "crash" else long_time
                    if kind == "outage" and moment == BEFORE_WAIT:
                        yield InjectedFault(kind, job, _SHORT_OUTAGE, moment, nth, wait)
                    yield InjectedFault(kind, job, amount, moment, nth, wait)
                    continue
                if may_fail_late:
                    yield InjectedFault(kind, job, 1, moment, nth, wait)
                is_first_return = (moment, nth) == (RETURNING, 1)
                if is_fallible and is_first_return and 1 < attempts <= _MOST_ATTEMPTS_TO_FAIL_LATE:
                    yield InjectedFault(kind, job, attempts, moment, nth, wait)

    def _without_repeats(self, faults: list[InjectedFault]) -> Faults:
        """Sets apart the middle rounds of each loop, which seldom differ from the others."""
        keys = [
            (self.signature(fault), fault.kind == "producer crash" or fault.job) for fault in faults
        ]
        totals, seen = Counter(keys), Counter[object]()
        sorted_out = Faults([], [])
        for key, fault in zip(keys, faults, strict=True):
            seen[key] += 1
            is_repeat = _FIRST_ROUNDS < seen[key] < totals[key]
            (sorted_out.repeats if is_repeat else sorted_out.main).append(fault)
        return sorted_out

    def at_random(
        self, harmless: Sequence[InjectedFault], most_faults: int, seed: int, keeps_seed: bool
    ) -> Iterator[Variation]:
        """Endless random mixes of faults that did no harm alone, on any of the equivalent jobs."""
        chance = random.Random(seed)
        while harmless or "order" in self._vary:
            faults: dict[object, InjectedFault] = {}  # one of a kind for each job
            for _ in range(chance.randint(0, most_faults) if harmless else 0):
                fault = chance.choice(harmless)
                if fault.kind != "producer crash":
                    fault = fault._replace(job=chance.choice(self.members(fault.job)))
                if fault.kind == "duration":
                    fault = fault._replace(amount=chance.randint(0, self._longest))
                elif fault.is_slow:
                    fault = fault._replace(amount=chance.randint(1, fault.amount))
                faults.setdefault((VARIED_BY[fault.kind], fault.job), fault)
            shuffle = chance.randrange(10**6) if "order" in self._vary else None
            reseeds = "durations" in self._vary and not (faults and keeps_seed)
            new_seed = chance.randrange(10**6) if reseeds else None
            yield Variation(tuple(faults.values()), shuffle, new_seed)


def priority(fault: InjectedFault) -> int:
    """How early a fault is tried, from 0. Those that repeat or interrupt work find most bugs."""
    in_code = fault.wait is not None
    match fault.kind:
        case "failure":
            return 5 if fault.amount else 0
        case "crash" if in_code:
            return 1 if fault.is_after_the_work else 2 if fault.moment == AFTER_WAIT else 5
        case "producer crash":
            return 2
        case "late failure":
            return 3 if fault.is_after_the_work else 5
        case "duration":
            return 4
        case "freeze" if in_code and not fault.is_after_the_work:
            return 4
        case "crash":
            return 6
    return 7


def _in_turns(faults: list[InjectedFault]) -> list[InjectedFault]:
    """Sorts by priority. Each further fault of a kind ranks one later, so that kinds take turns."""
    seen, ranks = Counter[object](), {}
    for fault in faults:
        rank = priority(fault)
        # Before its first wait, a processor has seldom done anything.
        if (fault.kind, fault.moment, fault.nth) == ("crash", AFTER_WAIT, 1):
            rank += 2
        ranks[fault] = rank + (seen[fault.kind, rank] if rank else 0)
        seen[fault.kind, rank] += 1
    return sorted(ranks, key=ranks.__getitem__)


def _kinds_at_wait(moment: str, wait: Wait) -> list[FaultKind]:
    """The faults to try as a wait begins or ends. Only a write is worth hitting as it begins."""
    if moment == BEFORE_WAIT:
        return ["crash", "outage"] if wait.kind == "write" else []
    return ["crash", "freeze"] if wait.kind == "other" else ["crash", "freeze", "late failure"]


def _sparing_the_process(
    faults: Iterable[InjectedFault], has_another_worker: bool
) -> Iterator[InjectedFault]:
    """Turns crashes and freezes of a process into those of one attempt.

    This is for a Node script that both adds jobs and runs them. Restarting it would add them again.
    """
    for fault in faults:
        if fault.kind != "crash" and not (fault.kind == "freeze" and has_another_worker):
            yield fault
        elif fault.wait is not None:
            moment = RETURNING if fault.moment == FINISHING else fault.moment
            yield fault._replace(moment=moment, spares_process=True)


def _is_possible(fault: InjectedFault) -> bool:
    """False for a fault on one attempt at a raw socket, which the whole process shares."""
    is_at_socket = fault.moment != RETURNING and fault.wait and fault.wait.on_raw_socket
    return not (fault.spares_process and is_at_socket)


def _own_adds(points: Sequence[Point], producers: Collection[str]) -> Adds:
    """The adds that applications make outside any processor. A transaction counts as one."""
    adds: Adds = defaultdict(dict)
    added = set()
    for position, point in enumerate(points if producers else ()):
        if point.job not in added:
            added.add(point.job)
            if point.host in producers and point.host and point.job.generation:
                adds[point.host][point.time] = position, point
        elif point.moment == AFTER_WAIT and point.wait and point.wait.kind == "write":
            adds[point.job.worker or ""].pop(point.time, None)  # a processor made that add
    return {producer: its_adds for producer, its_adds in adds.items() if its_adds}


def _producer_crashes(adds: Adds, first: int) -> Iterator[InjectedFault]:
    """A crash of an application after each of its adds but the last."""
    for producer, its_adds in adds.items():
        for (position, (job, moment, *_)), _ in pairwise(its_adds.values()):
            if position >= first:
                target = Target(job.id, job.name, job.queue.name)
                yield InjectedFault("producer crash", target, 0, moment, producer=producer)


def _first_run_time(points: Sequence[tuple[int, Point]]) -> int:
    """How long a job's first attempt ran."""
    times = [point.time for _, point in points if point.moment in ("active", FINISHING)]
    return times[1] - times[0] if len(times) > 1 else 0


def _attempts(row: JobRow) -> int:
    return int(from_json(row.options).get("attempts") or 1)


def _times_to_lose_a_lock(record: Record) -> dict[str, int]:
    """By queue, how long it takes until a lock has expired and two stalled checks have seen it."""
    times: dict[str, int] = {}
    for queue, text in {(worker.queue_key, worker.options) for worker in record.workers}:
        options = from_json(text)
        lock, check = (
            int(options.get(key, _DEFAULT_INTERVAL)) for key in ("lockDuration", "stalledInterval")
        )
        times[queue] = max(times.get(queue, 0), lock + 2 * check)
    return times
