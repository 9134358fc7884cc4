"""Which variations to try: each fault alone, then pairs, then random ones."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

from flowsim.client.codec import Json, to_json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.results.folding import stem
from flowsim.results.history import History
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.copies import templates_in
from flowsim.studies.search.variations import Fault, Target, Variation, can_combine

_MOST_PARTIAL_FAILURES = 3


@dataclass
class Kind:
    """Like siblings, and the like children of those, which are tried as one."""

    members: list[Target]
    attempts: int
    may_fail: bool
    moments: list[str]  # at which a worker holds the job, or has just let go of it
    run_time: int


def kinds_of_job(scenario: Json, history: History, may_fail: Callable[[int], bool]) -> list[Kind]:
    jobs, forest, behaviors = history.jobs, history.forest, Behaviors(scenario["behaviors"])
    options: dict[tuple[str, str], Json] = {}
    for flow in scenario["flows"]:
        for node in templates_in([flow]):
            queue = node["queueName"]
            defaults = flow.get("queuesOptions", {}).get(queue, {}).get("defaultJobOptions", {})
            key = f"{node.get('prefix', DEFAULT_PREFIX)}:{queue}", node["opts"]["jobId"]
            options[key] = {**defaults, **node["opts"], "jobId": None}
    shapes: dict[object, int] = {}
    shape = [0] * len(jobs)
    for index in reversed(forest.top_down):
        job = jobs[index]
        behavior = behaviors.match(job.name, job.queue, job.id) or {}
        does = {
            k: v
            for k, v in behavior.items()
            if k not in ("match", "duration", "returns", "addChildren")
        }
        below = sorted(Counter(shape[child] for child in forest.children.get(index, ())).items())
        looks = [stem(job.name), job.queue_key, job.policy, options.get((job.queue_key, job.id))]
        shape[index] = shapes.setdefault(
            to_json([*looks, does, below, may_fail(index)]), len(shapes)
        )
    kinds: dict[tuple[int, int], Kind] = {}
    kind_of: dict[int | None, int] = {}
    for index in forest.top_down:
        job = jobs[index]
        place = kind_of.get(job.parent, -1), shape[index]
        if place not in kinds:
            changes = list(history.changes(index))
            moments = ["active", "finishing", *(row[3] for row in changes if row[2] == "active")]
            times = [row[0] for row in changes if "active" in row[2:4]]
            # A job that code added may have attempts that the scenario does not show.
            attempts = options.get((job.queue_key, job.id), {"attempts": 2}).get("attempts", 0)
            run_time = times[1] - times[0] if len(times) > 1 else 0
            kinds[place] = Kind(
                [], attempts, may_fail(index), list(dict.fromkeys(moments)), run_time
            )
        kinds[place].members.append(Target(job.id, job.name, job.queue))
        kind_of[index] = id(kinds[place])
    return list(kinds.values())


class Plan:
    def __init__(
        self, kinds: list[Kind], vary: Collection[str], end_time: int, keeps_seed: bool
    ) -> None:
        self._keeps_seed = keeps_seed
        self._vary = vary
        self._longest = end_time + 1000  # so that the job outlasts all others
        # Each fault, on the first job of its kind.
        self.singles: dict[Fault, Kind] = {}
        for make in (self._failures, self._partial_failures, self._durations, self._crashes):
            self.singles |= {fault: kind for kind in kinds for fault in make(kind)}

    def _failures(self, kind: Kind) -> Iterator[Fault]:
        if "failures" in self._vary and kind.may_fail:
            yield Fault("failure", kind.members[0])

    def _partial_failures(self, kind: Kind) -> Iterator[Fault]:
        counts = range(1, kind.attempts)
        for fault in self._failures(kind):
            for count in dict.fromkeys([*counts[: _MOST_PARTIAL_FAILURES - 1], *counts[-1:]]):
                yield fault._replace(amount=count)

    def _durations(self, kind: Kind) -> Iterator[Fault]:
        if "durations" in self._vary:
            yield Fault("duration", kind.members[0], self._longest)
            if kind.run_time:
                yield Fault("duration", kind.members[0], 0)

    def _crashes(self, kind: Kind) -> Iterator[Fault]:
        if "crashes" in self._vary:
            yield from (Fault("crash", kind.members[0], 1, moment) for moment in kind.moments)

    def pairs(self, harmless: Sequence[Fault]) -> Iterator[Variation]:
        """Of faults that did no harm alone. Pairs with a failure in them come first."""
        for one, other in combinations_with_replacement(harmless, 2):
            members = self.singles[other].members
            for job in members[:2] if self.singles[one].members is members else members[:1]:
                if can_combine(pair := (one, other._replace(job=job))):
                    yield Variation(pair)

    def at_random(
        self, harmless: Sequence[Fault], most_faults: int, seed: int
    ) -> Iterator[Variation]:
        chance = random.Random(seed)
        while harmless or "order" in self._vary:
            faults: list[Fault] = []
            for _ in range(chance.randint(0, most_faults) if harmless else 0):
                fault = chance.choice(harmless)
                fault = fault._replace(job=chance.choice(self.singles[fault].members))
                if fault.kind == "duration":
                    fault = fault._replace(amount=chance.randint(0, self._longest))
                elif fault.kind == "crash":
                    fault = fault._replace(amount=chance.choice([1, 1, 2]))
                if can_combine([*faults, fault]):
                    faults.append(fault)
            shuffle = chance.randrange(10**6) if "order" in self._vary else None
            reseeds = "durations" in self._vary and not (faults and self._keeps_seed)
            yield Variation(tuple(faults), shuffle, chance.randrange(10**6) if reseeds else None)
