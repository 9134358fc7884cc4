"""The simulated worker and handles against Node's, case by case and at the edges."""

import asyncio
import json
import os
import random
import struct
import subprocess

import pytest
from helpers import ROOT, history, job

import flowsim
from flowsim.client.javascript import stringify
from flowsim.store.private_server import private_server

# Node BullMQ 6.9 with its default connection rejected calls 238.3 s into an outage. By its
# retryStrategy that is six gaps of 1 s, then e**7, e**8 and e**9 ms, then eleven of 20 s.
GIVES_UP_AT = 6000 + 1096 + 2980 + 8103 + 11 * 20_000
GAVE_UP = "Reached the max retries per request limit (which is 20)."
MOST = 2**53 - 1

CASES = {}


def case(function):
    """Each has a twin of the same name in conformance/handles.cjs."""
    CASES[function.__name__] = function
    return function


def fail(message):
    raise RuntimeError(message)


def refusal(call, *args):
    try:
        call(*args)
    except flowsim.BullMQError as error:
        return str(error)
    return None


def outcome(sim, opts, processor, worker=None):
    queue = sim.queue("q")
    queue.add("j", {}, opts)
    sim.add_worker("q", processor, worker)
    sim.run()
    done = queue.getJob("1")
    return done and [done.getState(), done.attemptsMade, done.failedReason, done.returnvalue]


@case
def rate_limit_error_with_a_message(sim):
    def process(job):
        raise flowsim.RateLimitError("429")

    return outcome(sim, {"attempts": 2}, process)


@case
def async_strategy(sim):
    async def strategy(made, kind, error, job):
        return -1 if job.failedReason == "try 2" else 0.5

    opts = {"attempts": 5, "backoff": {"type": "own"}}
    worker = {"settings": {"backoffStrategy": strategy}}
    return outcome(sim, opts, lambda job: fail(f"try {job.attemptsMade}"), worker)


@case
def changed_attempts(sim):
    async def process(job):
        job.attemptsMade = 4
        fail("once")

    return outcome(sim, {"attempts": 5}, process)


@case
def changed_retention(sim):
    return outcome(sim, {}, lambda job: job.opts.update(removeOnComplete=True))


@case
def move_to_failed(sim):
    async def process(job, token):
        await job.moveToFailed(ValueError("by hand"), token)
        return "too late"

    return outcome(sim, {"attempts": 2, "backoff": 20}, process)


@case
def move_to_completed(sim):
    seen = []

    def process(job, token):
        seen.append([job.id, job.stalledCounter])
        if job.id == "1":
            seen.append(job.moveToCompleted("by hand", token)[1])
        return "returned"

    sim.queue("q").addBulk([{"name": "a"}, {"name": "b"}])
    sim.add_worker("q", process, {"lockDuration": 300, "stalledInterval": 100})
    sim.run()
    return [seen, [job.returnvalue for job in sim.queue("q").getCompleted()]]


@case
def half_an_emoji(sim):
    return outcome(
        sim, {"attempts": 2}, lambda job: fail("\ud83d!" if job.attemptsMade else "first")
    )


@case
def largest_options(sim):
    opts = dict.fromkeys(["attempts", "keepLogs", "stackTraceLimit", "removeOnComplete"], MOST)
    return outcome(sim, opts, lambda job: job.log("row") if job.attemptsMade else fail("first"))


@case
def refused_ids(sim):
    ids = ["NaN", "12345678901234567000", "12345678901234567168", "-0", "1e3"]
    return [refusal(sim.queue("q").add, "j", {}, {"jobId": each}) for each in ids]


@case
def getters(sim):
    queue = sim.queue("q")
    kinds = [{}, {}, {}, {"priority": 2}, {"priority": 1}, {"delay": 9e6}, {"delay": 6e6}]
    first, *_ = queue.addBulk([{"name": "j", "opts": opts} for opts in kinds])
    for row in "abc":
        queue.addJobLog("1", row)
    first.clearLogs(2)
    queue.updateJobProgress("1", {"done": 1})
    queue.setGlobalConcurrency(3)
    lists = queue.getWaiting(), queue.getWaiting(1, 5), queue.getPrioritized(), queue.getDelayed()
    return [
        *([job.id for job in jobs] for jobs in (*lists, queue.getJobs())),
        queue.getRanges(["waiting", "delayed"], 0, 1, True),
        queue.getDelayedCount(first.timestamp + 7_000_000),
        queue.getJobLogs("1"),
        queue.getJob("1").progress,
        refusal(queue.addJobLog, "99", "row"),
        queue.getMeta(),
    ]


@case
def reschedule(sim):
    for delay in 1_000_000, 5_000_000:
        opts = {"delay": delay, "deduplication": {"id": "d", "reschedule": True}}
        sim.queue("q").add("j", {"delay": delay}, opts)
    return [[job.id, job.data, job.delay] for job in sim.queue("q").getDelayed()]


@case
def drained_parent(sim):
    defaults = {"defaultJobOptions": {"deduplication": {"id": "d", "ttl": 1_000_000}}}
    sim.add_flow(job("p", job("c", deduplication=None)), {"queuesOptions": {"q": defaults}})
    queue = sim.queue("q")
    before = queue.getDeduplicationJobId("d")
    queue.drain()
    return [before, queue.getDeduplicationJobId("d")]


def edge_values():
    chance = random.Random(1)
    doubles = [struct.unpack("d", chance.randbytes(8))[0] for _ in range(300)]
    return [
        *(value for value in doubles if value == value),
        *(sign * chance.random() * 10**power for power in range(-9, 24) for sign in (1, -1)),
        *(2**power + 1 for power in range(50, 75)),
        *(1.0, -0.0, 1e-6, 1e-7, 1e21, 10**20, 10**400, [100.0, {"a": 2.50}], "1.0"),
        *("\ud83d", "a\ude00\ud83db", "\ud83d\ude00", '\x00\x1f\x7f"\\\n\u2028é'),
        *({"b": 1, "10": 2, "9": 3, "01": 4, "4294967295": 5}, {"\udce9": [None, True]}),
    ]


@pytest.fixture(scope="module")
def on_node(node_and_redis):
    with private_server() as url:
        output = subprocess.run(
            ["node", ROOT / "conformance" / "handles.cjs", url],
            input=json.dumps(edge_values()).encode(),
            stdout=subprocess.PIPE,
            check=True,
            timeout=120,
        )
    return json.loads(output.stdout)


@pytest.mark.parametrize("scripts", ["default", "npm"])
@pytest.mark.parametrize("name", CASES)
def test_node_does_the_same(name, scripts, on_node, npm_bullmq):
    with flowsim.Simulation(bullmq=npm_bullmq if scripts == "npm" else None) as sim:
        assert CASES[name](sim) == on_node[name]


def test_values_are_stored_as_node_writes_them(on_node):
    assert [stringify(value) for value in edge_values()] == on_node["texts"]


def test_a_size_limit_counts_nodes_text(sim):
    sim.queue("q").add("j", [1.0], {"sizeLimit": len("[1]")})
    assert "exceeds" in refusal(sim.queue("q").add, "j", [1.5], {"sizeLimit": len("[1]")})


def test_text_that_is_not_valid_unicode_goes_everywhere(engine, tmp_path):
    odd, stored = os.fsdecode(b"caf\xe9"), "caf\ufffd"

    def process(job):
        job.log(odd)
        job.updateProgress(odd)
        return job.data if job.attemptsMade else fail(odd)

    with flowsim.Simulation(engine=engine) as sim:
        sim.add_flow(
            {"name": odd, "queueName": "q", "data": {odd: 10**20}, "opts": {"attempts": 2}}
        )
        sim.add_worker("q", process)
        result = sim.run()
        done = sim.job(stored)
        assert (done.failedReason, done.progress, done.returnvalue) == (stored, odd, {odd: 1e20})
        assert done.queue.getJobLogs(done.id)["logs"] == [stored] * 2
    result.save(tmp_path / "run.result.json")
    assert flowsim.load_result(tmp_path / "run.result.json").jobs.return_value[0] == {stored: 1e20}


def test_an_option_that_bullmq_only_stores_may_be_a_huge_integer(sim):
    assert outcome(sim, {"timeout": 10**30}, lambda job: job.opts["timeout"])[3] == 1e30


def test_a_circular_value_fails_the_job_as_in_node(sim):
    def process(job):
        job.data["self"] = job.data
        return job.data

    assert outcome(sim, {}, process)[:3] == ["failed", 1, "Converting circular structure to JSON"]


def test_an_async_strategy_takes_its_time_and_holds_the_slot(sim):
    async def strategy(made, kind, error, job):
        await asyncio.sleep(2)
        return 1000 * await job.log("asked")

    sim.add_flow(job("x", attempts=2, backoff={"type": "own"}))
    sim.add_flow(job("y"))
    settings = {"backoffStrategy": strategy}
    sim.add_worker("q", lambda job: job.id == "y" or 1 / job.attemptsMade, {"settings": settings})
    result = sim.run()
    assert history(result, "y")[1] == (2000, "active")
    assert history(result, "x")[-1] == (3000, "completed")


def test_a_strategy_that_raises_leaves_the_job_to_stall(sim):
    async def strategy(*_):
        fail("broken strategy")

    opts, worker = {"attempts": 2, "backoff": {"type": "own"}}, {"backoffStrategy": strategy}
    done = outcome(sim, opts, lambda job: fail("x"), {"settings": worker})
    assert done[2] == "job stalled more than allowable limit"


def swallows(job):
    try:
        return job.waitUntilFinished(None)
    except Exception:
        return "gave up"


async def wraps(job):
    try:
        await job.queue.add("j", {}, {"atempts": 2})
    except Exception as error:
        raise RuntimeError("could not add") from error


async def calls_a_pro_method(job):
    await job.queue.getGroups()


def nests_deeply(job):
    return json.loads("[" * 300 + "]" * 300)


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (swallows, "Job.waitUntilFinished"),
        (wraps, "atempts"),
        (calls_a_pro_method, "Queue has no 'getGroups'"),
        (nests_deeply, "nested over 250"),
        (lambda job: job.queue.getMetrics("completed"), "Queue.getMetrics"),
        (lambda job: job.getChildValues(), "Did you mean 'getChildrenValues'"),
        (lambda job: job.moveToFailed("text", job.token), "pass an exception"),
        (lambda job: job.moveToDelayed(float("inf")), "finite"),
    ],
)
def test_flowsims_own_errors_stop_the_run(sim, process, message):
    with pytest.raises(flowsim.InputError, match=message):
        outcome(sim, {"attempts": 3}, process)


def test_an_attribute_error_of_the_processors_own_fails_the_job(sim):
    assert outcome(sim, {}, lambda job: job.data.missing)[0] == "failed"


def outage(duration, **scenario):
    actions = [{"call": "outage", "args": [duration], "at": 100}, *scenario.pop("actions", ())]
    return flowsim.run({"workers": [{"queueName": "q"}], "actions": actions, **scenario})


def test_a_long_outage_rejects_what_was_sent_before_the_client_gave_up():
    flows = [{**job("early"), "at": "1s"}, {**job("late"), "at": "5m"}]
    result = outage("10m", flows=flows, actions=[{"queue": "q", "call": "pause", "at": "3m"}])
    assert list(result.calls.target) == ["early", "q"]
    assert set(result.calls.time) == {100 + GIVES_UP_AT}
    assert all(error.startswith(GAVE_UP) for error in result.calls.error)
    assert list(zip(result.jobs.name, result.jobs.state, strict=True)) == [("late", "completed")]


@pytest.mark.parametrize(("duration", "state"), [("3m", "completed"), ("5m", "failed")])
def test_a_rejected_completion_fails_the_job(duration, state):
    workers = [{"queueName": "q", "opts": {"lockDuration": "1h"}}]
    result = outage(duration, flows=[job("x")], workers=workers, behaviors=[{"duration": "1s"}])
    assert result.jobs.state[0] == state


def test_a_job_whose_failure_is_rejected_too_stalls_and_runs_again():
    workers = [{"queueName": "q", "opts": {"lockDuration": "1h"}}]
    result = outage("20m", flows=[job("x")], workers=workers, behaviors=[{"duration": "1s"}])
    assert list(result.timeline.reason.dropna()) == ["stalled"]
    assert result.outcome == "completed"


def test_awaited_calls_are_rejected_each_time_that_the_retries_run_out(sim):
    rejected = []

    async def process(job):
        await asyncio.sleep(1)
        while len(rejected) < 2:
            with pytest.raises(flowsim.BullMQError, match="max retries"):
                await job.log("row")
            rejected.append(sim.now)

    sim.at(100, lambda: sim.outage("12m"))
    outcome(sim, {}, process)
    assert rejected == [100 + GIVES_UP_AT, 100 + GIVES_UP_AT + 21 * 20_000]


def test_a_worker_without_a_retry_limit_waits_out_any_outage(sim):
    async def process(job):
        await asyncio.sleep(1)
        rows = await job.log("row")
        sim.outage("20m")  # the completion has to wait too
        return rows

    sim.at(100, lambda: sim.outage("20m"))
    worker = {"connection": {"maxRetriesPerRequest": None}, "lockDuration": "1h"}
    assert outcome(sim, {}, process, worker) == ["completed", 1, None, 1]


def childrens_order(seed, count=8, size=1, queue="q"):
    sim = flowsim.Simulation(seed=seed)
    children = [{"name": "c", "queueName": queue, "data": n} for n in range(count)]
    sim.add_flow(job("p", *children, queue="top"))
    sim.add_worker(queue, lambda job: [job.data, "x" * size])
    sim.run()
    return [n for n, _ in sim.job("p").getChildrenValues().values()]


@pytest.mark.parametrize("large", [{"size": 59}, {"count": 513}, {"queue": "q" * 23}], ids=str)
def test_only_a_small_hash_keeps_its_order(large):
    assert childrens_order(1, size=58, queue="q" * 22) == list(range(8))
    shuffled = childrens_order(1, **large)
    assert sorted(shuffled) == list(range(len(shuffled))) != shuffled


def test_the_seed_decides_the_order_of_a_large_hash():
    assert childrens_order(1, size=99) == childrens_order(1, size=99) != childrens_order(2, size=99)


def test_a_queue_pages_through_a_parents_children(sim):
    sim.add_flow(job("p", job("a"), job("b"), job("c", queue="idle"), queue="top"))
    sim.add_worker("q", lambda job: job.name * 2)
    sim.run()
    done = sim.queue("top").getDependencies("p", "processed", 1, -1)
    assert (done["items"], done["total"]) == ([{"id": "bull:q:b", "v": "bb"}], 2)
    assert sim.queue("top").getDependencies("p", "pending", 0, 0)["jobs"][0]["name"] == "c"
