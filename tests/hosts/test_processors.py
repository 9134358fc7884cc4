import asyncio
import inspect

import bullmq
import pytest
from helpers import history, job, times

import flowsim


def test_a_plain_parent_sums_its_children(sim):
    sim.add_flow(job("sum", *({**job(f"n{n}"), "data": {"n": n}} for n in (1, 2, 3)), queue="top"))
    sim.add_worker("q", lambda job: job.data["n"], duration="1s")
    sim.add_worker("top", lambda job, token: sum(job.getChildrenValues().values()))
    assert sim.run().end_time == 3000
    assert sim.job("sum").returnvalue == 6
    assert sim.job("sum").getChildrenValues() == {"bull:q:n1": 1, "bull:q:n2": 2, "bull:q:n3": 3}


async def timed_steps(job, token):
    await asyncio.sleep(1)
    await asyncio.gather(asyncio.sleep(2), asyncio.sleep(3))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.sleep(86_400), 4)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(5):
            await asyncio.Event().wait()
    async with asyncio.timeout(3600), asyncio.TaskGroup() as group:
        group.create_task(asyncio.sleep(0.25))
    return await asyncio.to_thread(lambda: job.name)


def run_timed_steps(sim):
    sim.add_flow(job("x"))
    sim.add_worker("q", timed_steps)
    assert history(sim.run(), "x")[-1] == (13_250, "completed")
    assert sim.now == 13_250
    assert sim.job("x").returnvalue == "x"


def test_asyncio_runs_in_virtual_time(sim):
    run_timed_steps(sim)


def test_asyncio_runs_inside_another_event_loop(sim):
    async def notebook_cell():
        task = asyncio.current_task()
        run_timed_steps(sim)
        await asyncio.sleep(0)
        assert asyncio.current_task() is task

    asyncio.run(notebook_cell())


def plain(process):
    return process


def awaited(process):
    async def wrapper(job):
        await asyncio.sleep(0)
        return process(job)

    return wrapper


both_kinds = pytest.mark.parametrize("kind", [plain, awaited])


@both_kinds
def test_an_exception_fails_the_job_and_keeps_its_traceback(sim, kind):
    def divide(job):
        return 1 / 0

    sim.add_flow(job("x", attempts=3, stackTraceLimit=2))
    sim.add_worker("q", kind(divide))
    result = sim.run()
    assert result.outcome == "failed"
    assert sim.job("x").failedReason == "division by zero"
    assert len(sim.job("x").stacktrace) == 2
    assert list(result.errors.attempt) == [1, 2, 3]
    assert "return 1 / 0" in result.errors.traceback[0]
    assert "attempt.py" not in result.errors.traceback[0]


@both_kinds
def test_an_assertion_stops_the_run(sim, kind):
    def check(job):
        assert job.name == "other"

    sim.add_flow(job("x", attempts=5))
    sim.add_worker("q", kind(check))
    with pytest.raises(AssertionError) as caught:
        sim.run()
    assert "job 'x'" in caught.value.__notes__[0]
    assert sim.job("x").attemptsStarted == 1


def test_an_assertion_in_a_side_task_stops_the_run(sim):
    async def check():
        raise AssertionError("from a task")

    async def process(job):
        await asyncio.gather(check(), return_exceptions=True)

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    with pytest.raises(AssertionError, match="from a task"):
        sim.run()


@pytest.mark.parametrize("error", [flowsim.UnrecoverableError, bullmq.UnrecoverableError])
def test_an_unrecoverable_error_skips_the_attempts_left(sim, error):
    def process(job):
        raise error("no use")

    sim.add_flow(job("x", attempts=5))
    sim.add_worker("q", process)
    sim.run()
    assert (sim.job("x").attemptsMade, sim.job("x").failedReason) == (1, "no use")


def test_a_value_that_is_not_json_fails_the_job(sim):
    sim.add_flow(job("x"))
    sim.add_worker("q", lambda job: object())
    assert "not JSON serializable" in sim.run().jobs.failed_reason[0]


def test_a_job_works_in_steps(sim):
    async def process(job, token):
        step = job.data.get("step", 0)
        await job.updateData({"step": step + 1})
        await job.updateProgress(step)
        await job.log(f"step {step}")
        if step == 0:
            await job.moveToDelayed(job.epoch_ms + 5000, token)
            raise flowsim.DelayedError
        if step == 1:
            parent = {"id": job.id, "queue": job.queueQualifiedName}
            await job.flow_producer.add({"name": "c", "queueName": "c", "opts": {"parent": parent}})
        if await job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError
        return list((await job.getChildrenValues()).values())

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    sim.add_worker("c", lambda job: "made", duration=100)
    assert history(sim.run(), "x") == [
        *[(0, "waiting"), (0, "active"), (0, "delayed")],
        *[(5000, "waiting"), (5000, "active"), (5000, "waiting-children")],
        *[(5100, "waiting"), (5100, "active"), (5100, "completed")],
    ]
    done = sim.job("x")
    assert (done.returnvalue, done.attemptsMade, done.progress) == (["made"], 1, 2)
    assert sim.queue("q").getJobLogs("x") == {"logs": ["step 0", "step 1", "step 2"], "count": 3}


def test_a_processor_can_rate_limit_its_queue(sim):
    def process(job):
        if job.attemptsStarted == 1:
            job.queue.rateLimit("90s")
            raise flowsim.RateLimitError

    sim.add_flow(job("x"))
    sim.add_worker("q", process, {"limiter": {"max": 10, "duration": 1000}})
    assert times(sim.run(), "active") == [0, 90_000]
    assert sim.job("x").attemptsMade == 1


def test_a_custom_backoff_can_give_up(sim):
    def strategy(attempts_made, kind, error, job):
        assert (kind, str(error), job.id) == ("mine", "division by zero", "x")
        return -1 if attempts_made == 3 else attempts_made * 1000

    sim.add_flow(job("x", attempts=9, backoff={"type": "mine"}))
    sim.add_worker("q", lambda job: 1 / 0, {"settings": {"backoffStrategy": strategy}})
    assert times(sim.run(), "active") == [0, 1000, 3000]


def test_jitter_spreads_retries_over_its_range(sim):
    backoff = {"type": "fixed", "delay": 1000, "jitter": 0.25}
    sim.queue("q").addBulk([{"name": "x", "opts": {"attempts": 2, "backoff": backoff}}] * 300)
    sim.add_worker("q", lambda job: 1 / 0)
    retries = times(sim.run(), "failed")
    assert 750 <= min(retries) < 770
    assert 980 < max(retries) < 1000


def test_a_signal_without_its_move_leaves_the_job_to_stall(sim):
    def process(job):
        raise flowsim.DelayedError

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    result = sim.run()
    assert result.jobs.failed_reason[0] == "job stalled more than allowable limit"
    assert list(result.timeline.reason.dropna())[:2] == ["stalled", "stalled"]


def test_a_processor_can_renew_its_own_lock(sim):
    async def process(job, token):
        for _ in range(10):
            await asyncio.sleep(20)
            assert await job.extendLock(token, "30s") == 1

    sim.add_flow(job("x"))
    sim.add_worker("q", process, {"skipLockRenewal": True})
    assert history(sim.run(), "x") == [(0, "waiting"), (0, "active"), (200_000, "completed")]


def test_a_processor_that_never_returns_is_stuck_until_closed():
    cleaned = []

    async def process(job):
        try:
            await asyncio.Event().wait()
        finally:
            cleaned.append(job.id)

    with flowsim.Simulation() as sim:
        sim.add_flow(job("x"))
        sim.add_worker("q", process)
        assert (sim.run().outcome, cleaned) == ("stuck", [])
    assert cleaned == ["x"]


async def uses_a_subprocess(job):
    await asyncio.create_subprocess_exec("true")


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (lambda job: job.moveToDelayed(1_800_000_000_000), "epoch_ms"),
        (lambda job: job.queue.add("x", {}, {"dealy": 1}), "Did you mean 'delay'"),
        (lambda job: asyncio.sleep(1), "async def"),
        (uses_a_subprocess, "subprocess"),
    ],
)
def test_misuse_stops_the_run_and_does_not_pass_for_a_failed_job(sim, process, message):
    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    with pytest.raises(flowsim.InputError, match=message):
        sim.run()


def test_every_method_has_an_awaited_twin():
    from flowsim.client import awaitable

    twins = {
        flowsim.Job: awaitable.AsyncJob,
        flowsim.Queue: awaitable.AsyncQueue,
        flowsim.FlowProducer: awaitable.AsyncFlowProducer,
    }
    not_awaited = {"toJSON", "asJSON", "toKey"}
    for handle, twin in twins.items():
        names = dict(inspect.getmembers_static(handle, inspect.isfunction)).keys()
        assert {name for name in names - set(vars(twin)) if name[0] != "_"} <= not_awaited
