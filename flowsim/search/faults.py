"""The faults that a search injects: how each is described, and how it is written in a scenario."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from flowsim.client.codec import Json
from flowsim.hosts.waits import Wait
from flowsim.record.format import APP
from flowsim.scenario.behaviors import Behaviors
from flowsim.support.markup import clipped
from flowsim.support.times import readable
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT, FINISHING, RETURNING

INJECTED = "injected failure"

_DEADLINES = ("within", "latency")

# A failure takes the place of the processor, and a late failure comes after it has done some work.
FaultKind = Literal[
    "failure", "late failure", "duration", "crash", "producer crash", "freeze", "outage"
]


class Target(NamedTuple):
    """A job, named so that it can be found again in another run."""

    id: str
    name: str
    queue: str


class InjectedFault(NamedTuple):
    """One fault on one job. As a string, it is the words that a find uses for it."""

    kind: FaultKind
    job: Target
    # Milliseconds or, for a failure, the number of attempts that fail, where 0 stands for all.
    amount: int = 0
    # The fault hits the `nth` time that the job reaches this moment. One with no moment is a
    # behavior, which holds for the whole run.
    moment: str = ""
    nth: int = 1
    wait: Wait | None = None  # where the processor is waiting then, or where it last waited
    producer: str = ""  # for a producer crash, the application that crashes
    spares_process: bool = False  # a crash or freeze that hits only this attempt

    def __str__(self) -> str:
        job = f"'{clipped(self.job.id, 60)}'"
        match self.kind:
            case "duration":
                return f"{job} takes {readable(self.amount)}"
            case "failure":
                first = "attempt" if self.amount == 1 else f"{self.amount} attempts"
                return f"{job} fails its first {first}" if self.amount else f"{job} fails"
            case "late failure" if self.moment == RETURNING:
                always = " on every attempt" if self.amount > 1 else ""
                return f"{job} does its work and then fails{always}{self._details()}"
            case "late failure":
                return f"{job} gets an error from its wait{self._details()}"
            case "producer crash":
                who = "the application" if self.producer == APP else self.producer
                return f"{who} crashes and restarts between adding {job} and its next add"
            case "crash":
                what = "the worker crashes and restarts"
            case "freeze":
                what = f"the worker freezes for {readable(self.amount)}"
            case "outage":
                what = f"Redis is down for {readable(self.amount)}"
        if self.moment in (BEFORE_WAIT, AFTER_WAIT):
            return f"{what} while {job} waits{self._details()}"
        return f"{what} when {job} is {self.moment}{self._details()}"

    def _details(self) -> str:
        """Where in the user's code the fault hits, to end its description with."""
        lines = self.wait.lines if self.wait else ()
        place = f" at {lines[0]}" if lines else ""
        if len(lines) > 1:
            place += f", called from {lines[-1]}"
        if self.moment not in (BEFORE_WAIT, AFTER_WAIT):
            notes = [f"time {self.nth}"] if self.nth > 1 else []
            if place:
                notes.append(f"it last waited{place}")
            return f" ({'; '.join(notes)})" if notes else ""
        if self.wait is None or self.wait.kind != "write":
            return place
        if self.moment == BEFORE_WAIT:
            return f"{place} (before the call takes effect)"
        return f"{place} (after the call took effect)"

    def actions(self) -> Iterator[Json]:
        """The scenario's actions for a fault that has a `moment`."""
        job = self.job
        when: Json = {"job": job.id, "queue": job.queue, "becomes": self.moment}
        call: Json = {"workerOf": job.id, "queue": job.queue, "call": "restart"}
        times = 1
        if self.kind == "late failure":
            call = {"job": job.id, "queue": job.queue, "call": "failAttempt", "args": [INJECTED]}
            times = self.amount
        elif self.kind == "producer crash":
            call = {"worker": self.producer, "call": "restart"}
        elif self.spares_process:
            call = {"job": job.id, "queue": job.queue, "call": f"{self.kind}Attempt"}
            call |= {"args": [self.amount]} if self.amount else {}
        elif self.kind == "freeze":
            call |= {"call": "freeze", "args": [self.amount]}
        elif self.kind == "outage":
            call = {"call": "outage", "args": [self.amount]}
        for nth in range(self.nth, self.nth + times):
            yield {"when": when | {"nth": nth} if nth > 1 else when, **call}

    @property
    def is_slow(self) -> bool:
        """Whether the search has chosen a long time for it, so that deadlines may be missed."""
        return self.kind in ("duration", "freeze", "outage")

    @property
    def resets_a_socket(self) -> bool:
        is_at_socket = self.moment == AFTER_WAIT and self.wait and self.wait.on_raw_socket
        return self.kind == "late failure" and bool(is_at_socket)

    @property
    def is_after_the_work(self) -> bool:
        return self.moment in (RETURNING, FINISHING)


class Variation(NamedTuple):
    """What makes one run of a search differ from the scenario as it is."""

    faults: tuple[InjectedFault, ...] = ()
    shuffle: int | None = None
    seed: int | None = None

    @property
    def has_outage(self) -> bool:
        return any(fault.kind == "outage" for fault in self.faults)

    def describe(self) -> list[str]:
        words = [str(fault) for fault in self.faults]
        if self.shuffle is not None:
            words.append("simultaneous events come in another order")
        if self.seed is not None:
            words.append(f"the seed is {self.seed}")
        return words


def with_faults(scenario: Json, variation: Variation) -> Json:
    """The scenario with these faults written into it, as behaviors and actions.

    Deadlines are dropped if a fault slows a job, since it would always miss them.
    """
    behaviors: dict[Target, Json] = {}
    actions: list[Json] = []
    for fault in variation.faults:
        if fault.moment:
            actions += fault.actions()
            continue
        job = fault.job
        if job not in behaviors:
            usual = Behaviors(scenario["behaviors"]).match(job.name, job.queue, job.id) or {}
            behaviors[job] = {"match": None, **usual}  # so that `match` is first in a saved file
            behaviors[job]["match"] = {"jobId": job.id, "queueName": job.queue}
        behavior = behaviors[job]
        if fault.kind == "duration":
            behavior["duration"] = fault.amount
        else:
            for key in ("failRate", "poisonRate", "failAttempts", "unrecoverable"):
                behavior.pop(key, None)
            behavior["fail"] = INJECTED
            if fault.amount:
                behavior["failAttempts"] = fault.amount
    chance = {"shuffle": variation.shuffle, "seed": variation.seed}
    if "expect" in scenario and any(fault.is_slow for fault in variation.faults):
        expect = {key: value for key, value in scenario["expect"].items() if key not in _DEADLINES}
        scenario = {**scenario, "expect": expect}
    return {
        **scenario,
        **{key: value for key, value in chance.items() if value is not None},
        "behaviors": [*behaviors.values(), *scenario["behaviors"]],
        "actions": [*scenario["actions"], *actions],
    }
