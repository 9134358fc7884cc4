"""Names the points of one run, so that a fault can be put at the same point of another."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from flowsim.hosts.waits import Point
from flowsim.record.format import JobRow
from flowsim.record.traces import JobTrace
from flowsim.search.faults import NO_JOB, FaultKind, InjectedFault, Target
from flowsim.timing.triggers import AFTER_WAIT


class Place(NamedTuple):
    """A point of a run, named as in an action's `when`: a job, and the nth time it got there."""

    position: int  # among the run's points
    job: Target
    nth: int
    point: Point

    def fault(self, kind: FaultKind, amount: int = 0) -> InjectedFault:
        point = self.point
        process = point.process if self.job == NO_JOB or kind == "shutdown" else None
        return InjectedFault(
            kind, self.job, amount, point.moment, self.nth, point.wait, process or ""
        )

    def has(self, fault: InjectedFault) -> bool:
        """Whether this is where the fault hits."""
        point = self.point
        if fault.time is not None:
            return point.time >= fault.time
        if (self.job, point.moment, self.nth) != (fault.job, fault.moment, fault.nth):
            return False
        is_same_process = self.job != NO_JOB or point.process == fault.process
        return is_same_process and (point.wait.code if point.wait else "") == fault.code


# For each application, by time: the place at which it added a job.
Adds = dict[str, dict[int, Place]]


def target_of(job: JobRow | JobTrace, by_name: bool) -> Target:
    queue = job.queue if isinstance(job.queue, str) else job.queue.name
    return Target("" if by_name else job.id, job.name, queue)


def places_of(points: Sequence[Point], by_name: bool) -> list[Place]:
    counts: Counter[tuple[object, ...]] = Counter()
    places = []
    for position, point in enumerate(points):
        job = NO_JOB if point.job is None else target_of(point.job, by_name)
        code = point.wait.code if point.wait else ""
        # A `when` matches jobs by id or by name, so count this point under both.
        texts = {point.job.id, point.job.name} if point.job else {point.process}
        for text in texts:
            for counted in {code, ""}:
                counts[text, job.queue, point.moment, counted] += 1
        text = job.reference if point.job else point.process
        places.append(Place(position, job, counts[text, job.queue, point.moment, code], point))
    return places


def outline(points: Iterable[Point]) -> Counter[tuple[str, str, str]]:
    """Who reached which moment, at what code, and how often. It leaves out what chance decides."""
    return Counter(
        (p.job.name if p.job else p.process or "", p.moment, p.wait.code if p.wait else "")
        for p in points
        if not (p.wait and p.wait.may_be_for_a_piece)
    )


def own_adds(places: Sequence[Place], applications: Collection[str]) -> Adds:
    """The adds that applications make outside any processor. A transaction counts as one."""
    adds: Adds = defaultdict(dict)
    added = set()
    for place in places if applications else ():
        job, moment, time, wait, process, sender, _ = place.point
        if job is not None and job not in added:
            added.add(job)
            if sender in applications and sender and job.generation:
                adds[sender][time] = place
        elif job is not None and moment == AFTER_WAIT and wait and wait.kind == "write":
            adds[process or ""].pop(time, None)  # a processor made that add
    return {application: its_adds for application, its_adds in adds.items() if its_adds}


def outside_processors(places: Iterable[Place]) -> list[Place]:
    """The places outside processors. A poll's rounds count as one while nothing changes."""
    kept, seen = [], set[object]()
    for place in places:
        job, moment, _, wait, process, *_ = place.point
        if job is None and (process, moment, wait) not in seen:
            kept.append(place)
            seen.add((process, moment, wait))
        if wait is None or (moment == AFTER_WAIT and wait.kind == "write"):
            seen.clear()
    return kept
