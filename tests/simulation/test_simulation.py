from importlib.util import find_spec

import pytest
from helpers import history, job, times
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsim

WEEK = 7 * 86_400_000


def scripts_run(sim):
    return sim.world.connection.scripts_run


def test_stepping_looking_and_acting(sim):
    sim.add_flow(job("parent", job("slow", delay="1h"), job("quick")))
    sim.add_worker("q", duration=100)
    sim.run_until(100)
    assert (sim.now, sim.job("quick").getState()) == (100, "completed")
    assert sim.result().outcome == "unfinished"
    sim.run_for("1s")
    sim.job("slow").promote()
    sim.run_until_state("parent", "active")
    assert (sim.now, sim.job("parent").isActive()) == (1200, True)
    assert sim.run().outcome == "completed"


def test_waiting_for_a_state_that_never_comes(sim):
    sim.add_flow(job("parent", job("child")))
    with pytest.raises(AssertionError, match="never became active: it is waiting-children"):
        sim.run_until_state("parent", "active")
    with pytest.raises(flowsim.InputError, match="Did you mean 'parent'"):
        sim.run_until_state("praent", "active")


def test_a_removed_root_that_failed_still_fails_the_run(sim):
    sim.add_flow(job("x", removeOnFail=True))
    sim.add_worker("q", lambda job: 1 / 0)
    result = sim.run()
    assert result.outcome == "failed"
    assert [state for _, state in history(result, "x")][-3:] == ["active", "failed", "removed"]
    assert result.jobs.failed_reason[0] == "division by zero"


@pytest.mark.parametrize(
    ("opts", "worker_opts", "duration"),
    [
        ({"delay": WEEK}, {}, 0),
        ({}, {}, WEEK // 2),
        ({}, {"limiter": {"max": 1, "duration": WEEK}}, 0),
    ],
    ids=["delayed", "running", "rate limited"],
)
def test_a_quiet_week_costs_a_few_calls(sim, opts, worker_opts, duration):
    sim.add_flow(job("parent", job("child", **opts)))
    for _ in range(3):
        sim.add_worker("q", opts=worker_opts, duration=duration)
    result = sim.run()
    assert (result.outcome, result.end_time, sim.now) == ("completed", WEEK, WEEK)
    assert scripts_run(sim) < 50


@pytest.mark.parametrize(
    ("behavior", "opts", "reason"),
    [
        ({"fail": "again"}, {"attempts": 10**12}, "no job finished; the latest was 'x'"),
        ({"fail": "again"}, {"attempts": 10**12, "backoff": 1000}, "no job finished"),
        ({"addChildren": [{"name": "more", "queueName": "q"}]}, {}, "jobs keep adding jobs"),
        ({"fail": "x"}, {"attempts": 99, "backoff": {"type": "exponential", "delay": 9}}, "years"),
    ],
)
def test_an_endless_run_is_stopped_and_keeps_its_timeline(behavior, opts, reason):
    scenario = {"flows": [job("x", **opts)], "workers": [{"queueName": "q"}]}
    result = flowsim.run({**scenario, "behaviors": [behavior], "patience": 0.01})
    assert result.outcome == "unfinished"
    assert reason in result.stop_reason
    assert len(result.timeline) > 50


def test_a_polling_processor_is_endless_unless_the_run_has_an_end():
    import asyncio

    async def poll(job):
        while True:
            await asyncio.sleep(1)

    sim = flowsim.Simulation(patience=0.01)
    sim.add_flow(job("x"))
    sim.add_worker("q", poll)
    sim.run_until("1h")
    assert sim.now == 3_600_000
    assert "seemed endless" in sim.run().stop_reason
    sim.close()


@pytest.mark.slow
def test_a_chain_of_100_000_runs_from_leaf_to_root():
    flow = {"name": "link", "queueName": "q", "chain": 100_000}
    result = flowsim.run({"flows": [flow], "workers": [{"queueName": "q"}]})
    assert result.outcome == "completed"
    assert list(result.completion_order.job_id) == list(result.jobs.job_id)[::-1]
    assert result.jobs.depth.max() == 99_999
    assert len(result.events) == 5 * 100_000 - 1  # far more than BullMQ's stream keeps
    assert len(str(result)) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["memory", "server"], indirect=True)
def test_a_chain_that_redis_can_remove_is_removed(engine):
    top = job("n0")
    for number in range(1, 5000):
        top = job(f"n{number}", top)
    with flowsim.Simulation(engine=engine) as sim:
        sim.add_flow(top).job.remove()
        assert set(sim.result().jobs.state) == {"removed"}


def test_get_flow_and_add_bulk(sim):
    roots = sim.flow_producer.addBulk([job("a", job("a1", job("a2"))), job("b", job("b1"))])
    assert [child.job.id for root in roots for child in root.children] == ["a1", "b1"]
    assert list(sim.result().jobs.job_id) == ["a", "b", "a1", "b1", "a2"]  # level by level
    tree = sim.flow_producer.getFlow({"id": "a", "queueName": "q", "depth": 2})
    assert (tree.children[0].job.parentKey, tree.children[0].children) == ("bull:q:a", [])
    assert sim.flow_producer.getFlow({"id": "none", "queueName": "q"}) is None


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        ({"jobId": "a:b"}, "Custom Id cannot contain :"),
        ({"jobId": "12"}, "Custom Id cannot be integers"),
        ({"priority": 2**21}, "Priority should be between 0 and 2097151"),
        ({"sizeLimit": 1}, "The size of job bad exceeds the limit 1 bytes"),
        ({"deduplication": {"id": "x"}}, "Deduplication and parent options cannot be used"),
        ({"backoff": {"type": "fixed", "jitter": 2}}, "Jitter should be between 0 and 1"),
        (
            {"ignoreDependencyOnFailure": True, "failParentOnFailure": True},
            "cannot be used together: failParentOnFailure, ignoreDependencyOnFailure",
        ),
    ],
)
def test_bullmq_refuses_a_flow_before_adding_any_of_it(sim, opts, message):
    with pytest.raises(flowsim.BullMQError, match=message):
        sim.add_flow(job("parent", job("good"), job("bad", **opts)))
    assert sim.result().jobs.empty


def test_ids_that_bullmq_lets_through(sim):
    sim.add_flow(job("parent", job("a:b:c"), job("012"), job('销售 "]]--')))
    sim.add_worker("q")
    assert sim.run().outcome == "completed"


def test_only_a_refused_root_raises(sim):
    orphan = job("x", parent={"id": "none", "queue": "bull:q"})
    with pytest.raises(
        flowsim.BullMQError, match=r"Missing key for parent job bull:q:none\. addJob"
    ):
        sim.add_flow(orphan)
    sim.flow_producer.addBulk([orphan])
    assert sim.result().jobs.empty


def test_a_queues_defaults_do_not_reach_a_flow(sim):
    queue = sim.queue("q", {"defaultJobOptions": {"attempts": 3}})
    assert queue.add("alone").id == "1"
    sim.add_flow(job("in-flow"))
    assert [found.opts["attempts"] for found in queue.getJobs("waiting", asc=True)] == [3, 0]


@pytest.mark.skipif(bool(find_spec("flowsim.compiled__mypyc")), reason="it patches compiled code")
def test_a_page_of_a_large_parent_costs_a_page(sim, monkeypatch):
    sim.add_flow(job("parent", *[{"name": "c", "queueName": "q"}] * 10_000))
    sim.add_worker("q", duration=1)
    sim.run_until(5000)
    store, sizes = sim.world.connection.engine, []
    send = store.command

    def counting(*command):
        reply = send(*command)
        sizes.append(len(reply) if isinstance(reply, list) else 1)
        return reply

    monkeypatch.setattr(store, "command", counting)
    for kind in ("processed", "unprocessed"):
        sizes.clear()
        assert len(sim.job("parent").getDependencies({kind: {"count": 50}})[kind]) == 50
        assert sum(sizes) < 250


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(1, 200), st.lists(st.integers(0, 60), min_size=1), st.booleans())
def test_a_scan_under_change_keeps_its_promise(count, pauses, processed):
    """As with SCAN: what is there from start to end is returned, and nothing that never was."""
    kind = "processed" if processed else "unprocessed"
    sim = flowsim.Simulation()
    sim.add_flow(job("parent", *(job(f"c{n}", lifo=n % 3 == 0) for n in range(900)), queue="top"))
    sim.add_worker("q", duration=1)
    sim.run_until(600)
    parent, seen, cursor = sim.job("parent"), set(), 0
    at_start = set(parent.getDependencies()[kind])
    while True:
        page = parent.getDependencies({kind: {"cursor": cursor, "count": count}})
        seen.update(page[kind])
        if not (cursor := page[f"next{kind.title()}Cursor"]):
            break
        sim.run_for(pauses.pop() if pauses else 0)
    at_end = set(parent.getDependencies()[kind])
    assert at_start & at_end <= seen <= at_start | at_end


def test_a_crashed_workers_job_comes_back_at_the_second_check(sim):
    """Checks come each 30 s: the first marks the job, and the second finds its lock gone."""
    sim.add_flow(job("x"))
    worker = sim.add_worker("q", duration="5s")
    sim.add_worker("q", duration="5s")
    sim.at("1s", worker.crash)
    result = sim.run()
    assert times(result, "active") == [0, 60_000]
    assert result.faults.values.tolist()[0][:3] == [1000, "q-worker", "crash"]


def test_a_crash_stops_async_code_and_its_tasks(sim):
    import asyncio

    steps = []

    async def step():
        await asyncio.sleep(2)
        steps.append(sim.now)

    async def process(job):
        await asyncio.gather(step(), step())

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    sim.when("x", "active", lambda: sim.worker_of("x").crash(), after="1s")
    assert (sim.run().outcome, steps, sim.now) == ("stuck", [], 1000)


def test_a_frozen_worker_finishes_too_late(sim):
    import asyncio

    charges = []

    async def charge(job):
        await asyncio.sleep(2)
        charges.append(sim.now)

    sim.add_flow(job("x"))
    frozen = sim.add_worker("q", charge)
    sim.add_worker("q", charge)
    sim.at("1s", lambda: frozen.freeze("99s"))
    result = sim.run()
    assert charges == [62_000, 100_000]
    assert result.errors.error[0] == "Missing lock for job x. moveToFinished"
    assert sim.job("x").attemptsMade == 1


def test_each_awaited_call_takes_a_round_trip_and_waits_out_an_outage():
    answered = []

    async def process(job):
        for _ in range(3):
            await job.getState()
            answered.append(sim.now)

    sim = flowsim.Simulation(latency=10)
    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    sim.at(35, lambda: sim.outage(2500))
    sim.run()
    assert answered == [20, 30, 3035]  # clients retry each second at first


def test_a_trigger_acts_before_the_job_can_finish(sim):
    sim.add_flow(job("parent", job("a"), job("b"), job("c")))
    worker = sim.add_worker("q")
    sim.when("*", "active", worker.crash, parent="parent", nth=2)
    assert list(sim.run().jobs.state) == ["waiting-children", "completed", "active", "waiting"]


def test_endless_retries_are_stopped():
    flow = job("x", attempts=10**9, backoff=1000)
    scenario = {"flows": [flow], "workers": [{"queueName": "q"}], "behaviors": [{"fail": "no"}]}
    result = flowsim.run({**scenario, "patience": 0.1})
    assert (result.outcome, len(result.errors) < 4000) == ("unfinished", True)
