"""Random scenarios in which simulated workers share queues with an application, under faults."""

import asyncio
from importlib.util import find_spec
from itertools import islice, zip_longest
from math import inf
from random import Random

import bullmq
import pytest
from helpers import assert_timeline_is_whole, run_json

from conformance.generate import random_scenario
from flowsim.hosts import idling

# What a scenario may do to an application's own processors.
BEHAVIOR_KEYS = ("match", "duration", "failRate", "unrecoverable")
# In the last two, a crashed worker's stalled check goes on silencing the application's.
SEEDS = [*range(40), 158, 297]
POLL = 5000  # BullMQ's drainDelay


def beside_an_application(seed):
    chance, scenario = Random(seed), random_scenario(seed)
    queues = chance.choice(["", "a", "b", "ab"])
    opts = {
        "connection": {"host": "redis.invalid", "socket_timeout": None},
        "lockDuration": chance.choice([2000, 30_000]),
        "stalledInterval": chance.choice([1100, 30_000]),
    }

    async def process(job, token):
        return job.name

    async def main():
        for queue in queues:
            bullmq.Worker(queue, process, {**opts, "name": f"app-{queue}"})
        await asyncio.Event().wait()

    behaviors = [{k: v for k, v in b.items() if k in BEHAVIOR_KEYS} for b in scenario["behaviors"]]
    chance.choice(behaviors)["duration"] = 40_000  # long enough for renewals to be skipped
    actions = scenario["actions"]
    for queue in queues:
        call, *args = chance.choice([["crash"], ["restart"], ["freeze", 5000], ["isPaused"]])
        if call != "isPaused":
            at = chance.randint(100, 20_000)
            actions.append({"at": at, "worker": f"app-{queue}", "call": call, "args": args})
    late_fault = chance.choice([["restart"], ["freeze", 3001], ["crash"]])
    actions.append(
        {"at": chance.randint(10_000, 40_000), "worker": chance.choice(["wa", "wb"])}
        | {"call": late_fault[0], "args": late_fault[1:]}
    )
    return scenario | {"behaviors": behaviors}, {"app": main}


def changes(result):
    return [(row["time"], row["jobId"], row["to"]) for row in result["timeline"]]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_run_ends_with_a_whole_timeline(seed):
    scenario, options = beside_an_application(seed)
    result = run_json(scenario, **options)
    assert result["outcome"] in ("completed", "failed", "stuck")
    assert_timeline_is_whole(result)


@pytest.mark.skipif(bool(find_spec("flowsim.compiled__mypyc")), reason="it patches compiled code")
@pytest.mark.parametrize("seed", SEEDS)
def test_skipping_idle_housekeeping_neither_loses_nor_adds_a_change(seed, monkeypatch):
    """The runs are equal, or part where a real worker's timer has come at another phase."""
    scenario, options = beside_an_application(seed)
    skipping = changes(run_json(scenario, **options))
    monkeypatch.setattr(idling._QueueIdling, "_park_if_idle", lambda self, chore: None)
    plain = changes(run_json(scenario, until=skipping[-1][0] + 100_000, **options))
    pairs = zip_longest(skipping, plain, fillvalue=(inf, "no more changes"))
    for ours, theirs in islice((pair for pair in pairs if pair[0] != pair[1]), 1):
        assert abs(ours[0] - theirs[0]) < POLL, (ours, theirs)
