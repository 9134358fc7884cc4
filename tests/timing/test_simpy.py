"""SimPy is the clock: users' processes, events and resources."""

import asyncio
import random
import time

import pytest
import simpy
from helpers import history, job, times

import flowsim


def add_jobs(sim, queue, count):
    sim.queue(queue).addBulk([{"name": queue}] * count)


def test_a_users_process_shares_the_runs_time(sim):
    def produce():
        for _ in range(3):
            yield sim.env.timeout(1000)
            sim.queue("q").add("x")

    sim.env.process(produce())
    sim.add_worker("q", duration=250)
    assert times(sim.run(), "completed") == [1250, 2250, 3250]
    assert isinstance(sim.env, simpy.Environment)
    assert sim.env.now == sim.now == 3250


def pool_user(kind, env, pool, duration):
    async def awaits(job):
        with pool.request() as turn:
            await turn
            await env.timeout(duration)

    def yields(job):
        with pool.request() as turn:
            yield turn
            yield env.timeout(duration)

    def delegates(job):
        yield env.process(yields(job))

    async def races(job):
        with pool.request() as turn:
            await (turn | env.timeout(10**7))
            await asyncio.sleep(duration / 1000)

    return locals()[kind]


KINDS = ["awaits", "yields", "delegates", "races"]


@pytest.mark.parametrize("kind", KINDS)
def test_three_queues_share_five_connections(sim, kind):
    query = pool_user(kind, sim.env, simpy.Resource(sim.env, 5), 100)
    for queue in "abc":
        add_jobs(sim, queue, 10)
        sim.add_worker(queue, query, {"concurrency": 10})
    assert times(sim.run(), "completed") == [100 * (1 + number // 5) for number in range(30)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_crash_gives_up_what_the_worker_held_or_waited_for(sim, kind):
    pool = simpy.Resource(sim.env, 1)
    add_jobs(sim, "doomed", 2)
    doomed = sim.add_worker("doomed", pool_user(kind, sim.env, pool, 1000), {"concurrency": 2})
    sim.run_until(10)
    add_jobs(sim, "other", 1)
    sim.add_worker("other", pool_user(kind, sim.env, pool, 1000))
    sim.at(300, doomed.crash)
    assert times(sim.run(), "completed") == [1300]
    assert (pool.count, pool.queue) == (0, [])


def test_a_crash_ends_the_processes_that_a_processor_started(sim):
    steps = []

    def helper():
        try:
            yield sim.env.timeout(1000)
            steps.append("went on")
        finally:
            steps.append("finally")

    def outer():
        yield sim.env.process(helper())

    async def process(job):
        await sim.env.process(outer())

    add_jobs(sim, "q", 1)
    sim.at(300, sim.add_worker("q", process).crash)
    sim.run()
    assert steps == []


def test_values_and_failures_of_events_reach_a_processor(sim):
    store, broken = simpy.Store(sim.env), sim.env.event()

    def process(job):
        if job.name == "bad":
            yield broken
        return (yield store.get())

    sim.add_flow(job("good"))
    sim.add_flow(job("bad"))
    sim.add_worker("q", process, {"concurrency": 2})
    sim.at(40, lambda: store.put("parcel"))
    sim.at(70, lambda: broken.fail(ValueError("no route")))
    result = sim.run()
    assert (sim.job("good").returnvalue, sim.job("bad").failedReason) == ("parcel", "no route")
    assert (times(result, "completed"), times(result, "failed")) == ([40], [70])


def test_an_error_in_a_users_process_reaches_the_caller(sim):
    def breaks():
        yield sim.env.timeout(5)
        raise KeyError("broken")

    sim.env.process(breaks())
    with pytest.raises(KeyError, match="broken"):
        sim.run()


def test_fractions_of_a_millisecond_round_up(sim):
    seen = []

    def wait():
        for delay in (0.2, 1.5, 0.1 * 3 * 10, 0):
            yield sim.env.timeout(delay)
            seen.append(sim.env.now)

    sim.env.process(wait())
    sim.run()
    assert seen == [1, 3, 6, 6]


def test_env_run_advances_workers_too(sim):
    add_jobs(sim, "q", 3)
    sim.add_worker("q", duration=100)
    sim.env.run(until=200)  # which, as in SimPy, leaves out that instant
    assert (sim.now, times(sim.result(), "completed")) == (200, [100])
    assert sim.env.run(sim.env.timeout(50, "value")) == "value"
    sim.env.run()
    assert times(sim.result(), "completed") == [100, 200, 300]
    with pytest.raises(RuntimeError, match="nothing more can happen"):
        sim.env.run(sim.env.event())
    with pytest.raises(flowsim.InputError, match=r"env\.run"):
        sim.env.step()


def test_the_run_cannot_be_advanced_from_inside(sim):
    sim.at(5, sim.env.run)
    with pytest.raises(flowsim.InputError, match="already running"):
        sim.run()


def test_a_tick_does_not_keep_the_run_alive(sim):
    backlog = []
    add_jobs(sim, "q", 3)
    sim.add_worker("q", duration=1000)
    sim.every(700, lambda: backlog.append((sim.now, sim.queue("q").getWaitingCount())))
    result = sim.run()
    assert (result.outcome, result.end_time) == ("completed", 3000)
    assert backlog == [(700, 2), (1400, 1), (2100, 0), (2800, 0)]
    sim.run_until(4200)
    assert [time for time, _ in backlog[4:]] == [3500, 4200]


def test_a_tick_can_start_workers_for_jobs_that_wait(sim):
    """An autoscaler that starts from no workers."""
    sim.add_flow(job("x"))
    sim.every("10s", lambda: sim.queue("q").count() and sim.add_worker("q", duration=5))
    sim.run_for("1m")
    assert history(sim.result(), "x")[-1] == (10_005, "completed")


@pytest.mark.parametrize("period", [0, 1000])
@pytest.mark.parametrize("kind", ["process", "callback"])
def test_patience_ends_what_only_repeats_itself(kind, period):
    sim = flowsim.Simulation(patience=0.01)

    def process():
        while True:
            yield sim.env.timeout(period)

    def callback():
        sim.at(sim.now + period, callback)

    sim.env.process(process()) if kind == "process" else callback()
    result = sim.run()
    assert result.outcome == "unfinished"
    assert "a callback or a SimPy process keeps" in result.stop_reason
    assert "`patience`" in result.stop_reason


def test_patience_ends_a_process_that_adds_jobs_for_ever():
    sim = flowsim.Simulation(patience=0.0002)

    def produce():
        while True:
            yield sim.env.timeout(1000)
            sim.queue("q").add("x")

    sim.env.process(produce())
    sim.add_worker("q")
    assert "`patience`" in sim.run().stop_reason


def test_a_sampler_goes_on_while_the_run_has_an_end_or_a_job_is_due():
    sim, samples = flowsim.Simulation(patience=0.01), []

    def sample():
        while True:
            yield sim.env.timeout(1000)
            samples.append(sim.now)

    sim.env.process(sample())
    sim.run_until(3_000_000)
    assert len(samples) == 3000
    sim.add_flow(job("late", delay=4_000_000))
    sim.add_worker("q")
    assert times(sim.run(), "completed") == [7_000_000]


def test_env_run_says_when_it_was_stopped_short():
    sim = flowsim.Simulation(patience=0.01)

    def spin():
        while True:
            yield sim.env.timeout(0)

    sim.env.process(spin())
    with pytest.raises(RuntimeError, match="without letting time pass"):
        sim.env.run(until=100)
    assert sim.now == 0


def test_a_process_sees_the_runs_clock_and_chance():
    def draws(seed):
        sim, seen = flowsim.Simulation(seed=seed), []

        def process():
            yield sim.env.timeout(2000)
            seen.extend([time.monotonic(), random.random()])

        sim.env.process(process())
        sim.run()
        return seen

    assert draws(1) == draws(1) != draws(2)
    assert draws(1)[0] == 2


def test_an_application_can_wait_for_simpy():
    async def main(simulation):
        await simulation.env.timeout(1500)
        return time.monotonic()

    assert flowsim.run_app(main).returned == 1.5
