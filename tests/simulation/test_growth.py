"""Ten times the size costs about ten times as much."""

import asyncio
import gc
import re
import sys
import time

import bullmq
import pytest
from helpers import job

import flowsim

WORKERS = [{"queueName": "q"}]
MOST_GROWTH = 1.05


def wide(size, **opts):
    children = [{**job(f"c{n}", **opts), "name": f"child {n}"} for n in range(size)]
    return job("root", *children, queue="parents")


def idle_application_workers(size):
    opts, queues = {"connection": {"host": "redis.invalid", "socket_timeout": None}}, size // 30

    async def process(job, token):
        return 1

    async def main():
        for number in range(queues):
            bullmq.Worker(f"q{number}", process, opts)
            await bullmq.Queue(f"q{number}", opts).add("x", {}, {"delay": (number + 1) * 3_600_000})
        await asyncio.sleep((queues + 1) * 3600)

    assert flowsim.run_app(main).outcome == "completed"


def a_when_for_each_job(size):
    sim, seen = flowsim.Simulation(), []
    sim.add_worker("q")
    for n in range(size // 2):
        sim.add_flow(job(f"parent {n}", {"name": "child", "queueName": "q"}))
        sim.when(f"parent {n}", "active", lambda: seen.append("by id"))
        sim.when(f"* {n}", "active", lambda: seen.append("by glob"))
        sim.when("child", "active", lambda: seen.append("by parent"), parent=f"parent {n}")
        sim.when("child", "active", lambda: seen.append("by count"), nth=n + 1)
    sim.run()
    assert len(seen) == 4 * (size // 2)


def an_expect_for_each_job(size):
    expected = {f"child {n}": "completed" for n in range(size)}
    result = flowsim.run({"flows": [wide(size)], "workers": WORKERS, "expect": {"jobs": expected}})
    assert not result.unmet_expectations
    for name in expected:
        result.expect(jobs={name: "completed"})


def looking_up_each_job_by_name(size):
    sim = flowsim.load({"flows": [wide(size)], "workers": WORKERS})
    for n in range(size):
        sim.run_until_state(f"child {n}", "completed")
        assert sim.job(f"child {n}").id == f"c{n}"


def retrying_a_parent_for_each_failed_child(size):
    def fails_once(job):
        if job.attemptsStarted == 1:
            raise ValueError("down")

    sim = flowsim.Simulation()
    sim.add_flow(wide(size, failParentOnFailure=True))
    sim.add_worker("q", fails_once, duration=10)
    sim.add_worker("parents")
    for n in range(size - 1):
        sim.at(10 * n + 15, lambda n=n: (sim.job(f"c{n}").retry(), sim.job("root").retry()))
    assert f"{size - 3:,} more were pending" in str(sim.run())


CASES = [
    idle_application_workers,
    a_when_for_each_job,
    an_expect_for_each_job,
    looking_up_each_job_by_name,
    retrying_a_parent_for_each_failed_child,
]


def lines_run(case, size):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        case(size)
    finally:
        sys.settrace(outer)
    return count


def growth_in_lines(case):
    """How many more lines the second doubling of the size costs than twice the first.

    Fixed costs cancel out, so this is near 1 for linear work and near 2 for quadratic work. The
    count is exact, and it sees a loop that calls nothing.
    """
    case(60)  # fills caches, and imports what it needs
    small, medium, large = (lines_run(case, size) for size in (60, 120, 240))
    return (large - medium) / (2 * (medium - small))


def cpu_seconds(case, size, runs):
    """The CPU time of some runs, without the savings that only a small run gets.

    A small run would find its globs in `re`'s cache, and end before a full garbage collection,
    whose cost depends on what earlier tests left in memory.
    """
    gc.collect()
    gc.disable()
    try:
        began = time.process_time()
        for _ in range(runs):
            re.purge()
            case(size)
        return time.process_time() - began
    finally:
        gc.enable()


def growth_in_cpu_time(case, size):
    """The cost of one run over that of twenty runs of a twentieth of the size.

    This is near 1 for linear work, and it sees work in C, in Lua and in compiled modules. The two
    sides take about as long, so a busy machine slows them alike.
    """
    return cpu_seconds(case, size, runs=1) / cpu_seconds(case, size // 20, runs=20)


def is_linear_in_cpu_time(case, size):
    case(size // 20)  # imports what it needs
    return any(growth_in_cpu_time(case, size) < 2 for _ in range(3))


@pytest.mark.parametrize("case", CASES)
def test_lines_grow_with_the_size(case):
    assert growth_in_lines(case) < MOST_GROWTH


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_cpu_time_grows_with_the_size(case):
    assert is_linear_in_cpu_time(case, 5000)


def test_counting_lines_sees_a_loop_over_all_jobs_for_each_job():
    def case(size):
        looking_up_each_job_by_name(size)
        for _ in range(size):
            for _ in range(size):
                pass

    assert growth_in_lines(case) > MOST_GROWTH


@pytest.mark.slow
def test_cpu_time_sees_a_search_in_c_for_each_job():
    def case(size):
        names = [f"child {n}" for n in range(size)]
        for name in names:
            names.index(name)

    assert not is_linear_in_cpu_time(case, 5000)
