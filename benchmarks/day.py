"""What a job costs in a realistic day, beside what it costs when it takes no time."""

import asyncio
import random
from statistics import median

import flowsim
from benchmarks.features import seconds
from benchmarks.shapes import balanced, scenario

FLOWS = 2000
JOBS = 5 * FLOWS


async def step(job):
    await asyncio.sleep(random.expovariate(1 / 8))
    if random.random() < 0.1:
        raise ConnectionError("the upstream timed out")
    return {"rows": 10}


async def combine(job):
    return sum(value["rows"] for value in (await job.getChildrenValues()).values())


def a_day():
    """Flows arrive at random. A tenth of attempts fail and back off, and one child is delayed."""
    retried = {"attempts": 6, "backoff": {"type": "exponential", "delay": "5s"}}
    children = [
        {"name": "fetch", "queueName": "steps", "opts": retried, "count": 3},
        {"name": "follow-up", "queueName": "steps", "opts": {**retried, "delay": "10m"}},
    ]
    gaps = {"distribution": "exponential", "mean": 86_400_000 // FLOWS}
    flow = {"name": "report", "queueName": "reports", "children": children}
    limited = {"concurrency": 5, "limiter": {"max": 5, "duration": "10s"}}
    return {
        "flows": [{**flow, "count": FLOWS, "every": gaps}],
        "workers": [{"queueName": "reports"}, {"queueName": "steps", "count": 2, "opts": limited}],
    }


def run_a_day():
    result = flowsim.run(a_day(), processors={"steps": step, "reports": combine}, progress=False)
    assert result.outcome == "completed"
    return result.timeline


def day(repeats):
    plain = scenario([balanced(4, 1) for _ in range(FLOWS)])
    steps = lambda: flowsim.run(plain, progress=False).timeline, run_a_day
    rounds = [[seconds(each) / JOBS * 1e6 for each in steps] for _ in range(repeats)]
    instant, realistic = map(median, zip(*rounds, strict=True))
    yield "2,000 flows of 5 jobs", "µs a job", "against no time"
    yield "that take no time", f"{instant:.0f}", ""
    yield "over a realistic day", f"{realistic:.0f}", f"{realistic / instant:.1f}x"
