"""Hands a scenario to play.cjs, which runs it on Node BullMQ and a Redis of its own.

Chance is an input, not the thing under test: Node gets flowsim's random draws and generated
ids. It gets nothing about states, order or time, except how long to keep watching.
"""

import json
import subprocess
from collections import defaultdict
from pathlib import Path

import flowsim
from conformance.compare import differences
from flowsim.globs import glob
from flowsim.scenario.arrivals import timed_flows
from flowsim.scenario.behaviors import DEFAULT_FAILURE, Behaviors, may_fail
from flowsim.scenario.copies import expand
from flowsim.scenario.pools import worker_names
from flowsim.scenario.running import read_scenario
from flowsim.store.private_server import private_server
from flowsim.timing.chance import draw_for_start, quantile

WATCH_AFTER_THE_END = 600
SPARE_STARTS = 5


def _job_table(world, scenario):
    behaviors = Behaviors(scenario["behaviors"])
    table = {}
    for job in world.connection.recorder.jobs:
        behavior = dict(behaviors.match(job.name, job.queue.name, job.id) or {})
        if may_fail(behavior):
            behavior.setdefault("fail", DEFAULT_FAILURE)
        if "addChildren" in behavior:
            behavior["addChildren"] = expand(behavior["addChildren"])
        duration, starts = behavior.get("duration", 0), []
        for start in range(1, job.starts + SPARE_STARTS):
            draws = {
                purpose: draw_for_start(world.seed, job.key, start, purpose)
                for purpose in ("duration", "failure", "backoff")
            }
            is_fixed = isinstance(duration, int)
            draws["duration"] = duration if is_fixed else quantile(duration, draws["duration"])
            starts.append(draws)
        table[job.key] = {"index": job.index, "behavior": behavior, "starts": starts}
    return table


def _generated_ids(world):
    ids = defaultdict(list)
    for job in world.connection.recorder.jobs:
        if world.connection.ids.has_generated(job.id):
            ids[f"{job.parent.key if job.parent else ''}\n{job.queue.name}\n{job.name}"].append(
                job.id
            )
    return ids


def _workers(scenario):
    """One entry for each process, in the order in which those of a name are used."""

    def process(name, entry, at=None):
        opts = dict(entry.get("opts", {}))
        if strategy := opts.pop("settings", {}).get("backoffStrategy"):
            opts["backoffDelays"] = strategy
        pool = entry.get("name")
        return {"name": name, "pool": pool, "queueName": entry["queueName"], "opts": opts, "at": at}

    workers, entries = [], {}
    for number, entry in enumerate(scenario["workers"]):
        at = entry.get("at", 0) if entry.get("opts", {}).get("autorun", True) else None
        for copy, name in enumerate(worker_names(entry)):
            workers.append(process(name or f"#{number}.{copy}", entry, at))
        entries[entry.get("name")] = entry
    for action in scenario["actions"]:
        if action["call"] == "scale":
            spare = process(None, entries[action["worker"]])
            workers += [{**spare, "spare": True}] * action["args"][0]
    restarts = sum(action["call"] == "restart" for action in scenario["actions"])
    return workers + [{**worker, "spare": True} for worker in workers] * restarts


def _action(world, action):
    def key(reference):
        try:
            job = world.find_job(reference, action.get("queue"))
        except flowsim.InputError:
            return None
        return {"prefix": job.queue.prefix, "queueName": job.queue.name, "id": job.id}

    def fits(pattern, job):
        return job is not None and (glob(pattern)(job.id) or glob(pattern)(job.name))

    action = dict(action)
    if reference := action.get("job") or action.get("workerOf"):
        action["found"] = key(reference)
    if when := action.get("when"):
        keys = [
            job.key
            for job in world.connection.recorder.jobs
            if fits(when.get("job", "*"), job)
            and ("parent" not in when or fits(when["parent"], job.parent))
            and when.get("queue") in (None, job.queue.name)
        ]
        action["when"] = {**when, "keys": keys}
    return action


def play(source, bullmq=None):
    """The real result and the simulated one."""
    scenario = read_scenario(source)
    with flowsim.load(source, bullmq=bullmq, progress=False) as simulation:
        if "until" in scenario:
            simulation.run_until(scenario["until"])
        result = simulation.result() if "until" in scenario else simulation.run()
    world = simulation.world
    script = {
        "flows": list(timed_flows(scenario, world.seed)),
        "workers": _workers(scenario),
        "actions": [_action(world, action) for action in scenario["actions"]],
        "jobs": _job_table(world, scenario),
        "ids": _generated_ids(world),
        "queues": list(world.connection.queues),
        "latency": scenario.get("latency", 0),
        "end": scenario.get("until", result.end_time * 1.05 + WATCH_AFTER_THE_END),
    }
    # At the default of 10, a blocking read may time out 100 ms late.
    with private_server("hz 500") as url:
        output = subprocess.run(
            ["node", Path(__file__).with_name("play.cjs")],
            input=json.dumps({**script, "url": url}),
            stdout=subprocess.PIPE,
            text=True,
            timeout=script["end"] / 1000 + 120,
            check=True,
        )
    return json.loads(output.stdout), json.loads(result.to_json())


def check(source, bullmq=None, tries=5):
    """The differences, if real BullMQ differs each time: a busy machine can upset one run."""
    for _ in range(tries):
        real, simulated = play(source, bullmq)
        base = 60 + 2 * len(real["jobs"])  # real jobs take time even when they do nothing
        found = differences(real, simulated, slack=lambda time, base=base: base + 0.03 * time)
        if not found:
            break
    return found
