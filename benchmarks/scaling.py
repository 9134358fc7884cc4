"""flowsim against itself: at other sizes, on fakeredis, and in many small runs."""

from statistics import median
from time import perf_counter

import flowsim
from benchmarks.shapes import balanced, scenario
from flowsim.studies.cost.bench import own_cost


def wide(children, repeats, **options):
    costs = [own_cost(lambda: scenario([balanced(children, 1)]), **options) for _ in range(repeats)]
    return median(cost.wall_seconds for cost in costs), median(cost.memory for cost in costs)


def sizes(repeats):
    yield "children", "seconds", "against a tenth the size", "peak KiB a job"
    before = None
    for children, times in ((10_000, repeats), (100_000, 1), (1_000_000, 1)):
        seconds, memory = wide(children, times)
        growth = f"{seconds / before:.1f}x" if before else ""
        yield f"{children:,}", f"{seconds:.1f}", growth, f"{memory / children / 1024:.1f}"
        before = seconds


def engines(repeats):
    yield "2,000 children on", "seconds", "against memory"
    memory, fake = wide(2000, repeats)[0], wide(2000, 1, engine="fakeredis")[0]
    yield "memory", f"{memory:.2f}", ""
    yield "fakeredis", f"{fake:.1f}", f"{fake / memory:.0f}x"


def small_runs(repeats):
    def microseconds_per_job(jobs, runs):
        each = scenario([balanced(jobs - 1, 1)], concurrency=min(jobs // 10, 100))
        start = perf_counter()
        for _ in range(runs):
            assert flowsim.run(each, progress=False).outcome == "completed"
        return (perf_counter() - start) / (jobs * runs) * 1e6

    microseconds_per_job(10, 1)
    rounds = [
        (microseconds_per_job(10, 1000), microseconds_per_job(10_000, 1)) for _ in range(repeats)
    ]
    small, large = map(median, zip(*rounds, strict=True))
    yield "without a DataFrame", "µs a job", "against one run"
    yield "one run of 10,000 jobs", f"{large:.0f}", ""
    yield "1,000 runs of 10 jobs", f"{small:.0f}", f"{small / large:.1f}x"
