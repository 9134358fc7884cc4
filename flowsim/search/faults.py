"""The faults that a search injects: how each is described, and how it is written in a scenario."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from flowsim.client.codec import Json
from flowsim.hosts.waits import Wait
from flowsim.record.format import APP
from flowsim.scenario.behaviors import Behaviors
from flowsim.support.globs import literally
from flowsim.support.markup import clipped
from flowsim.support.times import readable
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT, FINISHING, RETURNING

INJECTED = "injected failure"
GRACE_PERIOD = 30_000  # between SIGTERM and SIGKILL, as in Kubernetes
LOST_WRITES = 1000  # the milliseconds that Redis's `appendfsync everysec` can lose

_DEADLINES = ("within", "latency")

Vary = Literal[
    "failures",
    "durations",
    "order",
    "crashes",
    "freezes",
    "outages",
    "shutdowns",
    "hangs",
    "data-loss",
]
# A failure takes the place of the processor, and a late failure comes after it has done some work.
FaultKind = Literal[
    "crash",
    "producer crash",
    "shutdown",
    "failure",
    "late failure",
    "refusal",
    "hang",
    "duration",
    "freeze",
    "outage",
    "restart",
    "failover",
    "full memory",
    "lossy failover",
    "wipe",
]


class KindOfFault(NamedTuple):
    varied_by: Vary
    plural: str
    words: str = ""  # what happens, where `{who}` is a process and `{time}` the fault's amount


KINDS: dict[FaultKind, KindOfFault] = {
    "crash": KindOfFault("crashes", "crashes", "{who} crashes and restarts"),
    "producer crash": KindOfFault("crashes", "crashes"),
    "shutdown": KindOfFault("shutdowns", "shutdowns", "{who} gets SIGTERM"),
    "failure": KindOfFault("failures", "failed jobs"),
    "late failure": KindOfFault("failures", "errors", "{who} gets an error"),
    "refusal": KindOfFault("failures", "errors", "{who} gets an error"),
    "hang": KindOfFault("hangs", "hangs", "{who} never gets an answer"),
    "duration": KindOfFault("durations", "durations"),
    "freeze": KindOfFault("freezes", "freezes", "{who} freezes for {time}"),
    "outage": KindOfFault("outages", "outages", "Redis is down for {time}"),
    "restart": KindOfFault("outages", "outages", "Redis takes {time} to restart"),
    "failover": KindOfFault("outages", "outages", "Redis takes {time} to fail over"),
    "full memory": KindOfFault("outages", "outages", "Redis's memory is full for {time}"),
    "lossy failover": KindOfFault(
        "data-loss", "losses of data", "Redis fails over and loses its last second"
    ),
    "wipe": KindOfFault("data-loss", "losses of data", "Redis restarts with no data"),
}
_OF_A_CALL = ("late failure", "refusal", "hang")


class Target(NamedTuple):
    """A job, named so that it can be found again in another run."""

    id: str  # empty if ids may differ between runs. It then stands for every job with its name
    name: str
    queue: str

    @property
    def reference(self) -> str:
        return self.id or self.name


NO_JOB = Target("", "", "")


class InjectedFault(NamedTuple):
    """One fault. As a string, it is the words that a find uses for it."""

    kind: FaultKind
    job: Target
    # Milliseconds or, for a failure, the number of attempts that fail, where 0 stands for all.
    amount: int = 0
    # The fault hits the `nth` time that the job, or else the process, reaches this moment at the
    # code of `wait`. One with no moment and no `time` is a behavior, which holds for the whole run.
    moment: str = ""
    nth: int = 1
    wait: Wait | None = None  # where the code is waiting then, or where it last waited
    process: str = ""  # the application that it hits, where the job alone does not say
    spares_process: bool = False  # a crash or freeze that hits only this attempt
    time: int | None = None

    def __str__(self) -> str:
        job = f"'{clipped(self.job.reference, 60)}'"
        match self.kind:
            case "duration":
                return f"{job} takes {readable(self.amount)}"
            case "failure":
                first = "attempt" if self.amount == 1 else f"{self.amount} attempts"
                return f"{job} fails its first {first}" if self.amount else f"{job} fails"
            case "late failure" if self.moment == RETURNING:
                always = " on every attempt" if self.amount > 1 else ""
                return f"{job} does its work and then fails{always}{self._last_wait()}"
            case "producer crash":
                who = "the application" if self.process == APP else self.process
                return f"{who} crashes and restarts between adding {job} and its next add"
        is_of_job = self.job != NO_JOB
        who = job if is_of_job and self.kind in _OF_A_CALL else self.process or "the worker"
        what = KINDS[self.kind].words.format(who=who, time=readable(self.amount))
        if self.time is not None:
            return f"{what} at {readable(self.time)}, while no job runs"
        if not self.is_at_wait:
            return f"{what} when {job} is {self.moment}{self._last_wait()}"
        if self.kind in _OF_A_CALL:
            return f"{what} from {self._call() or 'its wait'}{self._place()}{self._effect()}"
        waiter = job if is_of_job else "it" if what.startswith(who) else who
        call = f" for {self._call()}" if self._call() else ""
        return f"{what} while {waiter} waits{call}{self._place()}{self._effect()}"

    def _call(self) -> str:
        return f"`{self.wait.call}`" if self.wait and self.wait.call else ""

    def _place(self) -> str:
        lines = self.wait.lines if self.wait else ()
        place = f" at {lines[0]}" if lines else ""
        return f"{place}, called from {lines[-1]}" if len(set(lines)) > 1 else place

    def _last_wait(self) -> str:
        notes = [f"time {self.nth}"] if self.nth > 1 else []
        if place := self._place():
            notes.append(f"it last waited{place}")
        return f" ({'; '.join(notes)})" if notes else ""

    def _effect(self) -> str:
        notes = [f"time {self.nth}"] if self.nth > 1 and self.code else []
        if self.wait and self.wait.kind == "write" and self.kind not in ("hang", "shutdown"):
            is_before = self.moment == BEFORE_WAIT
            notes.append(
                f"{'before the call takes' if is_before else 'after the call took'} effect"
            )
        return f" ({'; '.join(notes)})" if notes else ""

    def actions(self) -> Iterator[Json]:
        """The scenario's actions for a fault that is not a behavior."""
        times = self.amount if self.kind == "late failure" else 1
        for nth in range(self.nth, self.nth + times):
            for delay, call in self._calls():
                yield {**self._timing(nth, delay), **call}

    def _timing(self, nth: int, delay: int) -> Json:
        if self.time is not None:
            return {"at": self.time + delay}
        when: Json = {"job": literally(self.job.reference), "queue": self.job.queue}
        if self.job == NO_JOB:
            when = {"worker": self.process}
        details = {
            "becomes": self.moment,
            "code": self.code,
            "nth": nth > 1 and nth,
            "after": delay,
        }
        return {"when": when | {key: value for key, value in details.items() if value}}

    def _calls(self) -> list[tuple[int, Json]]:
        """Each call that makes up the fault, with how long after its point it comes."""
        job = {"job": self.job.reference, "queue": self.job.queue}
        worker = {"workerOf": self.job.reference, "queue": self.job.queue}
        if self.process:
            worker = {"worker": self.process}
        amount = [self.amount]
        call: Json
        match self.kind:
            case "crash" | "freeze" if self.spares_process:
                call = {**job, "call": f"{self.kind}Attempt", "args": amount if self.amount else []}
            case "crash" | "producer crash":
                call = {**worker, "call": "restart"}
            case "shutdown":
                stop = {**worker, "call": "close"}
                return [(0, stop), (GRACE_PERIOD, {**worker, "call": "restart"})]
            case "freeze":
                call = {**worker, "call": "freeze", "args": amount}
            case "late failure" if self.job != NO_JOB:
                call = {**job, "call": "failAttempt", "args": [INJECTED]}
            case "late failure" | "refusal":
                call = {"call": "failCall", "args": [INJECTED]}
            case "hang":
                call = {"call": "hangCall"}
            case "full memory":
                limit = {"call": "limitMemory"}
                return [(0, {**limit, "args": [1]}), (self.amount, {**limit, "args": [0]})]
            case "lossy failover":
                call = {"call": "failover", "args": [self.amount, LOST_WRITES]}
            case "wipe":
                call = {"call": "restartRedis", "args": [self.amount, "all"]}
            case _:
                call = {"call": "restartRedis" if self.kind == "restart" else self.kind}
                call["args"] = amount
        return [(0, call)]

    @property
    def is_behavior(self) -> bool:
        return not self.moment and self.time is None

    @property
    def is_at_wait(self) -> bool:
        return self.moment in (BEFORE_WAIT, AFTER_WAIT)

    @property
    def code(self) -> str:
        return self.wait.code if self.wait and self.is_at_wait else ""

    @property
    def varied_by(self) -> Vary:
        return KINDS[self.kind].varied_by

    @property
    def is_slow(self) -> bool:
        """Whether this fault delays jobs on purpose, so that a missed deadline is no bug."""
        return self.varied_by not in ("crashes", "failures")

    @property
    def may_end_its_process(self) -> bool:
        """Whether even a correct Node process may exit because of this fault.

        Such a process relies on its supervisor to start it again, so the exit is not a bug.
        """
        is_at_socket = self.is_at_wait and self.wait and self.wait.medium in ("socket", "sql")
        is_error = self.kind in _OF_A_CALL and (self.job == NO_JOB or bool(is_at_socket))
        return is_error or self.varied_by in ("shutdowns", "outages", "data-loss")

    @property
    def is_after_the_work(self) -> bool:
        return self.moment in (RETURNING, FINISHING)


class Variation(NamedTuple):
    """What makes one run of a search differ from the scenario as it is."""

    faults: tuple[InjectedFault, ...] = ()
    shuffle: int | None = None
    seed: int | None = None

    @property
    def hits_redis(self) -> bool:
        return any(fault.varied_by in ("outages", "data-loss") for fault in self.faults)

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
        if not fault.is_behavior:
            actions += fault.actions()
            continue
        job = fault.job
        if job not in behaviors:
            usual = Behaviors(scenario["behaviors"]).match(job.name, job.queue, job.id) or {}
            behaviors[job] = {"match": None, **usual}  # so that `match` is first in a saved file
            match = {"jobId" if job.id else "name": job.reference, "queueName": job.queue}
            behaviors[job]["match"] = {key: literally(text) for key, text in match.items()}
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
