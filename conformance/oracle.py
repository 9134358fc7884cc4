"""Runs a scenario on flowsim's own client and on the real one, both in virtual time."""

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import flowsim
from flowsim.scenario.running import finished, read_scenario
from flowsim.scenario.staging import stage

PACKAGE = (Path(__file__).parent.parent / "node_modules" / "bullmq").resolve()
ORDERS = 20


def run_real(source, package=PACKAGE):
    scenario = read_scenario(source)
    names = "seed", "start", "latency", "patience"
    settings = {key: scenario[key] for key in names if key in scenario}
    simulation = flowsim.Simulation(bullmq=package, progress=False, **settings)
    stage(simulation, scenario, {}, played_by=package)
    return finished(simulation, scenario)


def observations(result):
    """What two runs must agree on: all but the order of different jobs' changes in an instant."""
    record, seen = result.record, defaultdict(list)
    names = [f"{job.queue}/{job.id}" for job in record.jobs]
    for time, job, _, state, _, _, reason, _ in record.transitions:
        seen[f"changes of {names[job]}"].append((time, state, reason))
    for time, job, event in record.events:
        seen[f"events of {names[job]}"].append((time, event))
    for name, job in zip(names, record.jobs, strict=True):
        seen[f"end of {name}"] = [job.state, job.attempts_made, job.failed_reason, job.return_json]
    for row in record.calls:
        if row.call == "upsertJobScheduler" and row.result is None and row.error is None:
            continue  # it had no job to add and sent nothing, so in Node no outage holds it up
        value = json.dumps(_comparable(row), sort_keys=True)
        seen[f"{row.target}.{row.call}()"].append((row.time, value, row.error))
    # A worker that crashes may do so just before or just after its processor throws.
    crashed = {fault.target for fault in record.faults if fault.fault == "crash"}
    for error in (error for error in record.errors if error.worker not in crashed):
        seen[f"errors of {names[error.job]}"].append((error.attempt, error.error))
    seen["findings"] = sorted(finding.kind for finding in result.explain().found)
    seen["outcome"] = [record.outcome]
    return seen


def _comparable(call):
    """A call's result. Node's Job, as it is added, holds more than Redis does."""
    if call.call == "upsertJobScheduler" and call.result:
        names = "id", "name", "data", "delay", "timestamp", "priority", "repeatJobKey"
        return {name: call.result[name] for name in names}
    return call.result


def differences(source, bullmq=None, orders=0):
    """What the two runs disagree on.

    Events of one instant race in real life. With `orders`, so many other orders of them are
    simulated too, and there is no difference if one of those gives exactly the real run.
    """
    real = observations(run_real(source))

    def simulate(scenario):
        return observations(flowsim.run(scenario, bullmq=bullmq, progress=False))

    simulated = simulate(source)
    if real != simulated and any(real == simulate(source | {"shuffle": n}) for n in range(orders)):
        return []
    return [
        f"{what}:\n    real      {real.get(what)}\n    simulated {simulated.get(what)}"
        for what in {**real, **simulated}
        if real.get(what) != simulated.get(what)
    ]


def smallest(scenario, differs):
    """Leave out one part after another, for as long as the runs still differ."""
    position = 0
    while position < len(parts := _parts(scenario)):
        owner = smaller = json.loads(json.dumps(scenario))
        *path, last = parts[position]
        for step in path:
            owner = owner[step]
        del owner[last]
        with suppress(flowsim.InputError):
            if differs(smaller):
                scenario = smaller
                continue
        position += 1
    return scenario


def _parts(scenario):
    """The paths of the parts that may be left out, largest first. Times stay, to avoid races."""
    parts, pending = [], [((), scenario)]
    for path, value in pending:  # the loop appends each value's own parts
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in ("start", "at", "after", "args", "duration", "match"):
                gives_durations = key == "behaviors" or (
                    path == ("behaviors",) and "match" not in inner
                )
                if not gives_durations:
                    parts.append((*path, key))
                if isinstance(inner, dict | list):
                    pending.append(((*path, key), inner))
    return parts
