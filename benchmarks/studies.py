"""Runs a second in sweeps and searches. It uses only names that every release has."""

from pathlib import Path
from statistics import median
from time import perf_counter

import flowsim

IMPORT = Path(__file__).parent.parent / "scenarios" / "import.flow.yaml"
SMALL = {
    "flows": [flowsim.trees.wide(5, opts={"ignoreDependencyOnFailure": True})],
    "workers": [{"queueName": "work", "count": 2}],
    "behaviors": [{"duration": {"distribution": "exponential", "mean": "1s"}}],
}


def swept(scenario, seeds):
    flowsim.sweep(scenario, seeds=seeds, progress=False)
    return seeds


CASES = {
    "`sweep`, 6 jobs": lambda: swept(SMALL, 500),
    "`sweep`, `import.flow.yaml`": lambda: swept(IMPORT, 50),
    "`explore`, 6 jobs": lambda: flowsim.explore(SMALL, max_runs=500, progress=False).runs,
}


def runs_a_second(case):
    start = perf_counter()
    return case() / (perf_counter() - start)


def studies(repeats):
    yield "study", "runs a second"
    for name, case in CASES.items():
        yield name, f"{median(runs_a_second(case) for _ in range(repeats)):,.0f}"
