"""Restarts, failovers and memory limits, for simulated workers and for Python applications."""

import asyncio
from random import Random

import bullmq
import pytest
from helpers import job

import flowsim
from conformance.generate import random_scenario
from conformance.oracle import ORDERS, differences
from flowsim.store.maxmemory import POLICIES

CONNECTION = {"host": "redis.invalid", "socket_timeout": None}


def fault(at, call, *args):
    return {"at": at, "call": call, "args": list(args)}


def with_faults(seed, kinds, policies=("noeviction",)):
    scenario, chance = random_scenario(seed), Random(seed)
    actions = [action for action in scenario["actions"] if action["call"] != "outage"]
    for kind in kinds:
        at, length = chance.randint(1, chance.choice([500, 5000])), chance.randint(1, 8000)
        if kind == "limitMemory":
            limit = chance.choice([1, 1_405_000]) if len(policies) > 1 else 1
            actions += [
                fault(at, kind, limit, chance.choice(policies)),
                fault(at + length, kind, 0),
            ]
        else:
            actions.append(fault(at, kind, length, chance.choice([0, 300, 3000])))
    return scenario | {"actions": actions}


def changes(result, name):
    rows = result.timeline[result.timeline["name"] == name]
    return list(zip(rows["time"], rows["to_state"], strict=True))


@pytest.mark.usefixtures("node_and_redis")
@pytest.mark.parametrize("kind", ["restartRedis", "failover", "limitMemory"])
def test_simulated_workers_do_what_node_does(kind):
    def without_findings(seed):
        """An idle simulated worker makes none of the polls for which Node's gets an error."""
        found = differences(with_faults(seed, [kind]), orders=ORDERS)
        return [each for each in found if not each.startswith("findings")]

    assert [without_findings(seed) for seed in range(4)] == [[]] * 4


@pytest.mark.usefixtures("node_and_redis")
@pytest.mark.parametrize("lose", ["7s", "20s", "45s"])
def test_a_lock_whose_renewals_were_skipped_goes_back_to_its_deadline_of_the_time(lose):
    scenario = {
        "flows": [job("long")],
        "workers": [{"queueName": "q", "name": "w", "opts": {"stalledInterval": 4100}}],
        "behaviors": [{"duration": "598s"}],
        "actions": [fault("600s", "restartRedis", 1, lose)],
    }
    assert differences(scenario) == []


def test_the_record_agrees_with_the_store_after_any_faults():
    for seed in range(25):
        kinds = Random(seed).choices(["restartRedis", "failover", "limitMemory"], k=3)
        with flowsim.load(with_faults(seed, kinds)) as sim:
            for row in sim.run().record.jobs:
                stored = sim.queue(row.queue).getJobState(row.id)
                assert stored == row.state.replace("removed", "unknown"), seed


def test_evictions_follow_the_seed_and_the_run_still_ends():
    evicted = 0
    for seed in range(25):
        scenario = with_faults(seed, ["limitMemory"], POLICIES)
        scenario["actions"].pop()  # so the limit stays
        result = flowsim.run(scenario)
        assert result.outcome != "unfinished"
        assert result.to_json() == flowsim.run(scenario).to_json()
        evicted += len(result.record.evictions)
    assert evicted


def test_a_job_whose_hash_is_evicted_still_runs_and_the_finding_says_so():
    flows = [{"name": "mail", "queueName": "q", "data": "x" * 100_000, "count": 20, "every": "1s"}]
    workers = [{"queueName": "q", "at": "1m"}]
    limit = fault(0, "limitMemory", "3mb", "allkeys-lru")
    result = flowsim.run({"flows": flows, "workers": workers, "actions": [limit]})
    assert result.outcome == "lost"
    assert "a worker took it with no name, data" in str(result.explain()).replace("\n", " ")


def test_a_restart_loses_nothing_by_default_on_any_engine(engine):
    scenario = {"flows": [job("a")], "workers": [{"queueName": "q", "at": 200}]}
    result = flowsim.run(scenario | {"actions": [fault(100, "restartRedis", 500)]}, engine=engine)
    assert result.outcome == "completed"


@pytest.mark.parametrize(
    "action",
    [fault(1, "restartRedis", 1, "all"), fault(1, "failover", 1), fault(1, "limitMemory", "4mb")],
)
def test_another_engine_refuses_the_fault_before_the_run(action):
    with pytest.raises(flowsim.InputError, match=f"{action['call']}.* needs the memory engine"):
        flowsim.load({"flows": [job("a")], "actions": [action]}, engine="fakeredis")


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (fault(0, "restartRedis", "1s", "everything"), r"args\[1\].*or `all`"),
        (fault(0, "restartRedis", 0), "at least 1ms"),
        (fault(0, "failover", "1s", "all"), r"args\[1\]"),
        (fault(0, "limitMemory", "4 megs"), "such as 512kb"),
        (fault(0, "limitMemory", True), "such as 512kb"),
        (fault(0, "limitMemory", "4mb", "lru"), "allkeys-lru"),
        (fault(0, "restart_redis", "1s"), "restartRedis"),
    ],
)
def test_bad_arguments_are_named(action, words):
    with pytest.raises(flowsim.InputError, match=words):
        flowsim.run({"flows": [job("a")], "actions": [action]})


def test_a_loss_reaches_back_no_further_than_the_last_restart(sim):
    for name in ("before", "after"):
        sim.add_flow(job(name))
        sim.run_for("5s")
        sim.restart_redis("1s", lose=0 if name == "before" else "1h")
    assert [row.state for row in sim.result().record.jobs] == ["waiting", "removed"]
    sim.restart_redis("1s", lose="all")
    assert sim.queue("q").getWaitingCount() == 0


@pytest.mark.parametrize("is_asked", [True, False])
def test_a_long_run_keeps_its_writes_only_if_it_is_asked_to(sim, is_asked):
    if is_asked:
        sim.keep_writes()
    for _ in range(21):
        sim.queue("q").add("big", "x" * 10**6)
        sim.run_for(10)
    if is_asked:
        sim.restart_redis(1, lose=35)
        assert sim.queue("q").getWaitingCount() == 18
    else:
        with pytest.raises(flowsim.InputError, match=r"keep_writes\(\)"):
            sim.restart_redis(1, lose=35)


def test_a_lost_pause_is_undone_and_a_job_that_is_added_again_is_not_lost(sim):
    sim.run_for("5s")
    sim.queue("q").pause()
    sim.add_flow(job("a"))
    sim.restart_redis(1, lose="1s")
    sim.add_flow(job("a"))
    sim.add_worker("q")
    result = sim.run()
    assert result.outcome == "completed"
    assert [hold.end for hold in result.record.holds] == [5000]


def test_a_worker_that_starts_after_a_failover_reaches_the_new_primary(sim):
    async def process(job):
        await job.updateProgress(50)

    sim.add_flow(job("a"))
    sim.failover("1h")
    with pytest.raises(flowsim.BullMQError, match="READONLY"):
        sim.add_flow(job("b"))
    sim.add_worker("q", process, duration=100)
    assert changes(sim.run(), "a")[-1] == (100, "completed")


def run_python_app(actions):
    starts = []

    async def main():
        async def process(job, token):
            starts.append(job.name)
            await asyncio.sleep(1)

        await bullmq.Queue("q", {"connection": CONNECTION}).add("a", {})
        await asyncio.sleep(0.1)
        done = asyncio.Event()
        worker = bullmq.Worker("q", process, {"connection": CONNECTION})
        worker.on("completed", lambda *_: done.set())
        await done.wait()
        await asyncio.sleep(300)

    result = flowsim.run_app(main, {"actions": actions})
    return result.outcome, len(starts), {finding.kind for finding in result.explain().found}


def test_a_python_application_runs_a_job_again_after_its_finish_is_lost_or_denied():
    restart, failover = fault("1500ms", "restartRedis", 10, "1s"), fault(500, "failover", "5s")
    assert run_python_app([restart]) == ("completed", 2, {"rolled-back"})
    assert run_python_app([failover]) == ("completed", 2, {"denied-write"})


@pytest.mark.slow
def test_a_python_worker_on_a_full_redis_is_stuck_until_the_limit_is_lifted():
    full = fault(50, "limitMemory", 1)
    assert run_python_app([full]) == ("stuck", 0, {"full-memory", "denied-write"})
    assert run_python_app([full, fault("1d", "limitMemory", 0)])[:2] == ("completed", 1)
