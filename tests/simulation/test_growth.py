"""Ten times the size costs about ten times as much, counted in function calls."""

import asyncio
import cProfile

import bullmq
import pytest
from helpers import job

import flowsim

WORKERS = [{"queueName": "q"}]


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
    assert f"{size - 3} more were pending" in str(sim.run())


@pytest.mark.parametrize(
    "case",
    [
        idle_application_workers,
        a_when_for_each_job,
        an_expect_for_each_job,
        looking_up_each_job_by_name,
        retrying_a_parent_for_each_failed_child,
    ],
)
def test_nothing_is_quadratic(case):
    def calls(size):
        with cProfile.Profile() as profile:
            case(size)
        return sum(entry.callcount for entry in profile.getstats())

    case(30)  # fills caches, and imports what it needs
    assert calls(300) < 13 * calls(30)
