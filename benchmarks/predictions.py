"""Fits a model to real Node BullMQ at one load, and predicts runs at other loads and worker counts.

Every case runs at once, on one private Redis, under its own prefix. A model sees only the keys of
the case that it is fitted to. Usage: python -m benchmarks.predictions [--minutes N] [--keep FOLDER]
"""

import argparse
import json
import subprocess
from itertools import chain
from pathlib import Path

import flowsim
from flowsim.results.percentiles import percentile
from flowsim.store.private_server import private_server

# The queue whose workers vary, and each case's load and workers. The first case is the fitted one,
# and the last two are near 80% utilisation.
CASES = {
    "images": ("resize", [(1, 2), (2, 3), (1, 1), (2, 2)]),
    "orders": ("steps", [(1, 2), (2, 3), (2, 2), (3, 3)]),
    "crawl": ("parse", [(1, 2), (1.5, 3), (1.25, 1), (2, 2)]),
}
SEEDS = (1, 1, 3, 3)  # for each of those four, since single runs vary most near saturation
WATCHED = "orders"  # it keeps no job, and its stream holds only a few minutes
# Behind a limiter, BullMQ 4's workers are slower than flowsim's own, so that version is played.
PLAYED = {"crawl": Path(__file__).parent.parent / "node_modules" / "bullmq4"}


def prefix(workload, load, workers):
    return f"{workload}-{load}-{workers}"


def drive(seconds):
    """The model of each workload, and what really happened in each case."""
    cases = [
        {
            "prefix": prefix(name, load, workers),
            "workload": name,
            "load": load,
            "workers": workers,
        }
        for name, (_, its_cases) in CASES.items()
        for load, workers in its_cases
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


def predict(model, queue, load, workers, seeds, bullmq=None):
    """The latencies of each seed's flows."""
    entries = [w | {"count": workers} if w["queueName"] == queue else w for w in model["workers"]]
    scenario = {**model, "load": load, "workers": entries}
    results = (
        flowsim.run(scenario, seed=seed, bullmq=bullmq, progress=False) for seed in range(seeds)
    )
    return [[f.latency for f in each.history.flows if f.latency is not None] for each in results]


def p95(*runs):
    return percentile(sorted(chain(*runs)), 0.95) / 1000


def cell(runs):
    """The p95 of all the runs' flows together, and the least and the greatest of single runs."""
    each = [p95(run) for run in runs]
    return f"{p95(*runs):.2f}" + f" ({min(each):.1f} to {max(each):.1f})" * (len(runs) > 1)


def table(models, real):
    yield "workload", "load", "workers", "utilisation", "real p95, s", "predicted, s", "error"
    yield ("---",) * 7
    for name, (queue, cases) in CASES.items():
        for case, seeds in zip(cases, SEEDS, strict=True):
            seen = real[prefix(name, *case)]
            observed = [seen["latencies"]]
            predicted = predict(models[name], queue, *case, seeds, PLAYED.get(name))
            yield (
                name + " (fitted)" * (case == cases[0]),
                *map(str, case),
                f"{seen['utilisation']:.0%}",
                cell(observed),
                cell(predicted),
                f"{p95(*predicted) / p95(*observed) - 1:+.0%}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.predictions", description=__doc__)
    parser.add_argument("--minutes", type=float, default=25, help="how long the real runs last")
    parser.add_argument("--keep", type=Path, help="write the models and the real latencies there")
    arguments = parser.parse_args()
    if arguments.keep:
        arguments.keep.mkdir(parents=True, exist_ok=True)
    models, real = drive(round(arguments.minutes * 60))
    if arguments.keep:
        for name, model in models.items():
            model.save(arguments.keep / f"{name}.flow.yaml", overwrite=True)
        (arguments.keep / "real.json").write_text(json.dumps(real))
    for row in table(models, real):
        print("|", " | ".join(row), "|", flush=True)
