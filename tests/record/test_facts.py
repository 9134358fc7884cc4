"""The typed facts in the record, from which findings are drawn."""

import asyncio

import bullmq
import pytest
import redis.asyncio
from helpers import job

import flowsim
from flowsim.record.format import is_stall

CONNECTION = {"connection": {"host": "redis.invalid", "socket_timeout": None}}
STALLED_TOO_OFTEN = "job stalled more than allowable limit"


def raising(message):
    def process(job):
        raise ValueError(message)

    return process


def imposed(record):
    """Each imposed failure as (job, cause, child), having checked that it points at a failure."""
    rows = record.imposed_failures
    for row in rows:
        assert record.transitions[row.position][1:4:2] == (row.job, "failed")
    ids = dict(enumerate(each.id for each in record.jobs))
    return [(ids[row.job], row.cause, ids.get(row.child)) for row in rows]


@pytest.mark.parametrize(
    "message",
    [
        "stalled",
        STALLED_TOO_OFTEN,
        "child bull:q:c failed",
        "job started more than allowable limit",
    ],
)
def test_a_processors_error_never_passes_for_bullmqs_own(message):
    sim = flowsim.Simulation()
    sim.add_flow(job("a", attempts=2))
    sim.add_worker("q", raising(message))
    record = sim.run().record
    assert not any(map(is_stall, record.transitions))
    assert record.imposed_failures == record.uncalled == []
    assert [row.by_processor for row in record.errors] == [True, True]


def test_a_job_that_stalls_too_often_is_failed_without_its_processor():
    sim = flowsim.Simulation()
    sim.add_flow(job("a"))
    worker = sim.add_worker("q", None, {"maxStalledCount": 0}, duration=1000)
    sim.at(500, worker.restart)
    record = sim.run().record
    assert sum(map(is_stall, record.transitions)) == 1
    assert imposed(record) == [("a", "stalled", None)]
    assert record.uncalled == [(0, 2)]
    assert [(row.error, row.by_processor) for row in record.errors] == [(STALLED_TOO_OFTEN, False)]


def test_each_parent_names_the_child_that_failed_it():
    leaves = job("bad", queue="bad", failParentOnFailure=True), job("good")
    sim = flowsim.Simulation()
    sim.add_flow(job("root", job("middle", *leaves, failParentOnFailure=True)))
    sim.add_worker("q")
    sim.add_worker("bad", raising("no"))
    assert imposed(sim.run().record) == [("middle", "child", "bad"), ("root", "child", "middle")]


def test_a_job_that_is_started_too_often():
    sim = flowsim.Simulation()
    sim.add_flow(job("a", attempts=5))
    worker = sim.add_worker("q", None, {"maxStartedAttempts": 1}, duration=1000)
    sim.at(500, worker.restart)
    assert imposed(sim.run().record) == [("a", "started too often", None)]


def test_an_evicted_job_is_lost_and_a_removed_or_finished_one_is_not():
    sim = flowsim.Simulation()
    sim.add_worker("q")
    for name, delay in [("done", 0), ("evicted", 500), ("removed", 500)]:
        sim.add_flow(job(name, delay=delay))
    sim.run_until(100)
    sim.evict("done")
    sim.job("removed").remove()
    assert sim.result().record.losses == []
    sim.evict("evicted")
    result = sim.run()
    assert (result.outcome, result.record.losses) == ("lost", [(100, 1, "delayed", "eviction")])


@pytest.mark.parametrize(
    ("database", "commands", "cause", "outcome"),
    [
        (0, [["FLUSHDB"]], "FLUSHDB", "lost"),
        (3, [["FLUSHALL"]], "FLUSHALL", "lost"),
        (3, [["FLUSHDB"]], None, "stuck"),
        (0, [["UNLINK", "bull:q:a"]], "UNLINK", "lost"),
        (0, [["PEXPIRE", "bull:q:a", 50]], "expiry", "lost"),
        (0, [["EVAL", "return redis.call('DEL', 'bull:q:a')", 0]], "user_script", "lost"),
        (0, [["DEL", "bull:q:wait"]], "DEL", "stuck"),
        (0, [["RPOP", "bull:q:wait"], ["LPUSH", "bull:q:wait", "a"]], None, "stuck"),
    ],
)
def test_a_job_that_vanishes_behind_bullmqs_back(database, commands, cause, outcome):
    async def main():
        queue = bullmq.Queue("q", CONNECTION)
        await queue.add("a", {}, {"jobId": "a"})
        client = redis.asyncio.Redis(host="redis.invalid", db=database)
        for command in commands:
            await client.execute_command(*command)
        await asyncio.sleep(1)
        await queue.getJobCounts("waiting")

    record = flowsim.run_app(main).record
    assert [row[1:] for row in record.losses] == ([(0, "waiting", cause)] if cause else [])
    assert record.outcome == outcome


def test_settings_are_followed():
    sim = flowsim.Simulation()
    sim.queue("q").setGlobalConcurrency(3)
    sim.at(40, sim.queue("q").removeGlobalConcurrency)
    rows = sim.run().record.settings
    assert rows == [(0, "bull:q", "concurrency", 3), (40, "bull:q", "concurrency", None)]


def test_a_real_workers_connections_and_last_fetch():
    async def process(job, token):
        return 1

    async def main():
        bullmq.Worker("q", process, {**CONNECTION, "name": "w"})
        await asyncio.sleep(2)
        await bullmq.Queue("q", CONNECTION).add("a", {})
        await asyncio.Event().wait()

    outage = {"at": 3000, "call": "outage", "args": ["1h"]}
    before = flowsim.run_app(main, {"until": 2900}).record
    (fetch,) = before.fetches
    assert (fetch.worker, fetch.queue_key) == ("w", "bull:q")
    assert 2000 < fetch.last_fetch <= fetch.blocked_since < 2100
    assert [(row.host, row.closed_at) for row in before.connections if row.blocks_on] == [
        ("w", None)
    ]
    after = flowsim.run_app(main, {"until": 3500, "actions": [outage]}).record
    assert after.fetches == [fetch._replace(blocked_since=None)]
    assert {(row.closed_at, row.was_cut) for row in after.connections} == {(3000, True)}


def test_a_simulated_workers_pause_and_close_wait_for_its_job():
    sim = flowsim.Simulation()
    sim.add_flow(job("a"))
    sim.add_flow(job("b"))
    worker = sim.add_worker("q", duration=100)
    for time, call in [(50, worker.pause), (200, worker.resume), (250, worker.close)]:
        sim.at(time, call)
    assert [(row.time, row.event) for row in sim.run().record.worker_events] == [
        *[(50, "pause"), (100, "paused"), (200, "resume"), (200, "resumed")],
        *[(250, "close"), (300, "closed")],
    ]


def test_a_worker_that_is_paused_before_run_waits_for_resume():
    """Node's `run` returns at once if the worker is paused, and `resume` then calls it."""
    sim = flowsim.Simulation()
    sim.add_flow(job("a"))
    worker = sim.add_worker("q", None, {"autorun": False})
    worker.pause()
    worker.run()
    assert sim.run().record.jobs[0].state == "waiting"
    worker.resume()
    assert sim.run().outcome == "completed"
