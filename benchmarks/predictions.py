"""Fits a model to real Node BullMQ at one load, and predicts runs at other loads and worker counts.

Every case runs at once, on one private Redis, under its own prefix. A model sees only the keys of
the case that it is fitted to. Usage: python -m benchmarks.predictions [--minutes N] [--keep FOLDER]
"""

import argparse
import json
import subprocess
from pathlib import Path

import flowsim
from flowsim.results.percentiles import percentile
from flowsim.store.private_server import private_server

SEEDS = 10
# The queue whose workers vary, and each case's load and workers. The first case is the fitted one.
CASES = {
    "images": ("resize", [(1, 2), (1, 1), (2, 3), (2, 2)]),
    "orders": ("steps", [(1, 2), (2, 3), (2, 2), (3, 3)]),
    "crawl": ("parse", [(1, 2), (1.25, 1), (1.5, 3), (2, 2)]),
}
WATCHED = "orders"  # it keeps no job, and its stream holds only a few minutes


def prefix(workload, load, workers):
    return f"{workload}-{load}-{workers}"


def drive(seconds):
    """The model of each workload, and what really happened in each case."""
    cases = [
        {"prefix": prefix(name, *case), "workload": name, "load": case[0], "workers": case[1]}
        for name, (_, its_cases) in CASES.items()
        for case in its_cases
    ]
    fitted = {name: prefix(name, *its_cases[0]) for name, (_, its_cases) in CASES.items()}
    with private_server() as url:
        line = [
            "node",
            Path(__file__).with_name("traffic.cjs"),
            url,
            str(seconds),
            json.dumps(cases),
        ]
        with subprocess.Popen(line, stdout=subprocess.PIPE) as node:
            try:
                node.stdout.readline()
                models = {
                    WATCHED: flowsim.capture(url, prefix=fitted[WATCHED], watch=f"{seconds}s")
                }
                real = json.loads(node.stdout.readline())
                for name in CASES.keys() - {WATCHED}:
                    models[name] = flowsim.capture(url, prefix=fitted[name], since="1d")
            finally:
                node.kill()
    return models, real


def predict(model, queue, load, workers):
    """The p95 of all seeds' flows together, and the least and greatest of single seeds."""
    entries = [w | {"count": workers} if w["queueName"] == queue else w for w in model["workers"]]
    scenario = {**model, "load": load, "workers": entries}
    runs = [
        sorted(flow.latency for flow in result.history.flows if flow.latency is not None)
        for result in (flowsim.run(scenario, seed=seed, progress=False) for seed in range(SEEDS))
    ]
    each = [percentile(run, 0.95) for run in runs]
    return percentile(sorted(time for run in runs for time in run), 0.95), min(each), max(each)


def table(models, real):
    yield (
        "workload",
        "load",
        "workers",
        "utilisation",
        "flows",
        "real p95",
        "predicted",
        "error",
        "single seeds",
    )
    yield ("---",) * 9
    for name, (queue, cases) in CASES.items():
        for case in cases:
            seen = real[prefix(name, *case)]
            observed = percentile(sorted(seen["latencies"]), 0.95)
            predicted, low, high = predict(models[name], queue, *case)
            yield (
                name + " (fitted)" * (case == cases[0]),
                *map(str, case),
                f"{seen['utilisation']:.0%}",
                f"{len(seen['latencies']):,}",
                *(f"{time / 1000:.2f} s" for time in (observed, predicted)),
                f"{predicted / observed - 1:+.0%}",
                f"{low / 1000:.2f} to {high / 1000:.2f} s",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("--minutes", type=float, default=25, help="how long the real runs last")
    parser.add_argument("--keep", type=Path, help="write the models and the real latencies there")
    arguments = parser.parse_args()
    models, real = drive(round(arguments.minutes * 60))
    if arguments.keep:
        for name, model in models.items():
            model.save(arguments.keep / f"{name}.flow.yaml")
        (arguments.keep / "real.json").write_text(json.dumps(real))
    for row in table(models, real):
        print("|", " | ".join(row), "|", flush=True)
