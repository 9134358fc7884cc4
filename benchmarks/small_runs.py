"""Compares the cost of a job in many small runs, as a search makes, with that in one large run.

Jobs take no time, and no DataFrame is built. Each figure is the median of five.
"""

from statistics import median
from time import perf_counter

from against_node import balanced

import flowsim


def microseconds_per_job(jobs, runs):
    workers = [{"queueName": "work", "opts": {"concurrency": min(jobs // 10, 100)}}]
    scenario = {"flows": [balanced(jobs - 1, 1)], "workers": workers}
    start = perf_counter()
    for _ in range(runs):
        assert flowsim.run(scenario, progress=False).outcome == "completed"
    return (perf_counter() - start) / (jobs * runs) * 1e6


if __name__ == "__main__":
    microseconds_per_job(10, 1)
    rounds = [(microseconds_per_job(10, 1000), microseconds_per_job(10_000, 1)) for _ in range(5)]
    small, large = map(median, zip(*rounds, strict=True))
    print(f"1,000 runs of 10 jobs: {small:.0f} µs a job")
    print(f"one run of 10,000 jobs: {large:.0f} µs a job")
    print(f"ratio: {small / large:.2f}")
