"""A scenario written out job by job, and the faults that can be put into it."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.ids import IdSource
from flowsim.markup import clipped
from flowsim.scenario.arrivals import TIMING_KEYS, timed_flows
from flowsim.scenario.behaviors import Behaviors
from flowsim.times import readable

INJECTED = "injected failure"


class Target(NamedTuple):
    id: str
    name: str
    queue: str


class Fault(NamedTuple):
    kind: Literal["failure", "duration", "crash"]
    job: Target
    # Attempts that fail, or 0 for all; milliseconds; or which time the moment comes.
    amount: int = 0
    moment: str = ""

    def __str__(self) -> str:
        job = f"'{clipped(self.job.id, 60)}'"
        if self.kind == "duration":
            return f"{job} takes {readable(self.amount)}"
        if self.kind == "crash":
            again = f" (time {self.amount})" * (self.amount > 1)
            return f"the worker crashes and restarts when {job} is {self.moment}{again}"
        first = "attempt" if self.amount == 1 else f"{self.amount} attempts"
        return f"{job} fails its first {first}" if self.amount else f"{job} fails"


class Variation(NamedTuple):
    faults: tuple[Fault, ...] = ()
    shuffle: int | None = None
    seed: int | None = None

    def describe(self) -> list[str]:
        words = [str(fault) for fault in self.faults]
        words += ["simultaneous events come in another order"] * (self.shuffle is not None)
        return words + [f"the seed is {self.seed}"] * (self.seed is not None)


def can_combine(faults: Iterable[Fault]) -> bool:
    """One fault of a kind for each job, and one crash: BullMQ fails a job that stalls twice."""
    keys = [(fault.kind, None if fault.kind == "crash" else fault.job) for fault in faults]
    return len(set(keys)) == len(keys)


def written_out(scenario: Json) -> Json:
    """The same run, with no copies and an id on each job, so that pruning changes no other job."""
    ids, flows = IdSource(), []
    timed = sorted(timed_flows(scenario, scenario.get("seed", 0)), key=lambda pair: pair[0])
    for time, flow in timed:
        parent = flow.get("opts", {}).get("parent")
        top: list[Json] = []
        pending = [(flow, top, parent and f"{parent['queue']}:{parent['id']}")]
        for node, siblings, parent_key in pending:  # grows as it goes
            base = f"{node.get('prefix', DEFAULT_PREFIX)}:{node['queueName']}:"
            opts = node.get("opts", {})
            job_id = opts.get("jobId") or ids.next(ids.base_id(parent_key, base, node["name"]))
            copy = {key: node[key] for key in node if key not in ("count", "chain", *TIMING_KEYS)}
            copy |= {"opts": {**opts, "jobId": job_id}, "children": []}
            siblings.append(copy)
            pending += [(child, copy["children"], base + job_id) for child in node["children"]]
        flows.append({**top[0], "at": time} if time else top[0])
    settings = {key: scenario[key] for key in scenario if key not in ("load", "arrivals")}
    return {**settings, "flows": flows}


def varied(scenario: Json, variation: Variation) -> Json:
    """A plain scenario with the faults in it."""
    usual = Behaviors(scenario["behaviors"])
    behaviors: dict[Target, Json] = {}
    actions = []
    for kind, job, amount, moment in variation.faults:
        if kind == "crash":
            when = {"job": job.id, "queue": job.queue, "becomes": moment}
            when |= {"nth": amount} if amount > 1 else {}  # type: ignore[dict-item]
            actions.append(
                {"when": when, "workerOf": job.id, "queue": job.queue, "call": "restart"}
            )
            continue
        if job not in behaviors:
            match = {"jobId": job.id, "queueName": job.queue}
            behaviors[job] = {"match": match, **(usual.match(job.name, job.queue, job.id) or {})}
            behaviors[job]["match"] = match
        behavior = behaviors[job]
        if kind == "duration":
            behavior["duration"] = amount
        else:
            for key in ("failRate", "failAttempts", "unrecoverable"):
                behavior.pop(key, None)
            behavior |= {"fail": INJECTED, **({"failAttempts": amount} if amount else {})}
    chance = {"shuffle": variation.shuffle, "seed": variation.seed}
    return {
        **scenario,
        **{key: value for key, value in chance.items() if value is not None},
        "behaviors": [*behaviors.values(), *scenario["behaviors"]],
        "actions": [*scenario["actions"], *actions],
    }
