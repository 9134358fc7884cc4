"""Each feature at two sizes. A case prepares, and returns the step to time."""

import asyncio
import io
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import yaml
from matplotlib.figure import Figure

import flowsim

SIZES = (2000, 20_000)
EXPONENTIAL = {"distribution": "exponential", "mean": "1s"}


def flow(jobs, opts=lambda number: {}, behaviors=({"duration": EXPONENTIAL},), **workers):
    children = [{"name": f"c{n}", "queueName": "q", "opts": opts(n)} for n in range(jobs)]
    return {
        "flows": [{"name": "root", "queueName": "q", "children": children}],
        "workers": [{"queueName": "q", "opts": {"concurrency": 50}, **workers}],
        "behaviors": list(behaviors),
    }


def running(scenario, **options):
    return partial(flowsim.run, scenario, progress=False, **options)


async def sleeps_and_reports(job):
    await asyncio.sleep(1)
    await job.updateProgress(50)


def retries(jobs, folder):
    opts = {"attempts": 3, "backoff": {"type": "exponential", "delay": 100, "jitter": 0.5}}
    return running(flow(jobs, lambda n: opts, [{"match": {"name": "c*"}, "failAttempts": 2}]))


def behavior_each(jobs, folder):
    behaviors = [{"match": {"name": f"c{n}"}, "duration": n % 900} for n in range(jobs)]
    return running(flow(jobs, behaviors=behaviors))


def concurrent(jobs, folder):
    scenario = flow(jobs)
    scenario["workers"][0]["opts"]["concurrency"] = 10_000
    return running(scenario)


def limited(jobs, folder):
    scenario = flow(jobs, count=1000)
    scenario["workers"][0]["opts"]["limiter"] = {"max": 100, "duration": "1s"}
    return running(scenario)


def paging(jobs, folder):
    simulation = flowsim.load(flow(jobs), progress=False)
    simulation.run_until(0)

    def read_all():
        root, cursor = simulation.job("root"), 0
        while cursor := root.getDependencies({"unprocessed": {"cursor": cursor, "count": 20}})[
            "nextUnprocessedCursor"
        ]:
            pass

    return read_all


def removal(jobs, folder):
    simulation = flowsim.load({**flow(jobs), "workers": []}, progress=False)
    simulation.run_until(0)
    return simulation.job("root").remove


def on_a_result(step):
    return lambda jobs, folder: partial(step, running(flow(jobs))(), folder)


def draw(result, folder):
    for plot in (result.plot_gantt, result.plot_tree, result.plot_states, result.plot_utilisation):
        plot(ax=Figure().add_subplot()).figure.savefig(io.BytesIO())


def save_and_load(result, folder):
    result.save(folder / "result", overwrite=True)
    flowsim.load_result(folder / "result")


def command(name, suffix, dump):
    def case(jobs, folder):
        path = folder / f"scenario.{suffix}"
        path.write_text(dump(flow(jobs)))
        words = [sys.executable, "-m", "flowsim", name, path, "--no-progress"]
        return partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)

    return case


CASES = {
    "jobs with random durations": lambda jobs, _: running(flow(jobs)),
    "async processors": lambda jobs, _: running(
        flow(jobs, behaviors=()), processors={"q": sleeps_and_reports}
    ),
    "two retries each, with backoff": retries,
    "priorities": lambda jobs, _: running(flow(jobs, lambda n: {"priority": n % 100 + 1})),
    "delayed jobs": lambda jobs, _: running(flow(jobs, lambda n: {"delay": n * 7919 % 10**6 + 1})),
    "1,000 workers": lambda jobs, _: running(flow(jobs, count=1000)),
    "1,000 workers under a rate limit": limited,
    "concurrency 10,000": concurrent,
    "a behavior for each job": behavior_each,
    "reading all children, 20 to a page": paging,
    "removing the root": removal,
    "`explain()`": on_a_result(lambda result, _: repr(result.explain())),
    "four plots": on_a_result(draw),
    "saving and loading": on_a_result(save_and_load),
    "`flowsim run`, JSON written out": command("run", "json", json.dumps),
    "`flowsim run`, YAML written out": command("run", "yaml", yaml.safe_dump),
    "`flowsim explain`, JSON": command("explain", "json", json.dumps),
}


def seconds(step):
    start = perf_counter()
    step()
    return perf_counter() - start


def features(repeats):
    yield "seconds for", *(f"{jobs:,} jobs" for jobs in SIZES)
    with TemporaryDirectory() as name:
        for label, case in CASES.items():
            case(10, Path(name))()  # imports
            yield label, *(f"{seconds(case(jobs, Path(name))):.2f}" for jobs in SIZES)


def start_up(repeats):
    yield "command", "seconds"
    for words in ("--help", "run scenarios/report.flow.yaml"):
        line = [sys.executable, "-m", "flowsim", *words.split()]
        step = partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL)
        yield f"`flowsim {words}`", f"{min(seconds(step) for _ in range(repeats)):.2f}"
