"""Puts a validated scenario's flows, workers and actions on a world's clock."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from flowsim.client.adding import add_flows
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.queue import Queue
from flowsim.errors import BullMQError, InputError
from flowsim.record import CallRow
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.calls import record_call
from flowsim.scenario.checks import group_name, worker_names
from flowsim.scenario.copies import expand
from flowsim.simulation.attempt import Work
from flowsim.simulation.chance import draw, quantile
from flowsim.simulation.handles import Worker
from flowsim.simulation.worker import WorkerProcess
from flowsim.simulation.world import World


def stage(world: World, scenario: Json, processors: Mapping[str, Work]) -> None:
    """Timers for one instant fire in order: flows, workers, actions, then workers' own."""
    _stage_flows(world, scenario["flows"])
    groups = _stage_workers(world, scenario, processors)
    for action in scenario["actions"]:
        if "worker" in action:
            name = action["worker"]
            act = partial(
                _act_on_workers, groups[name] if name in groups else [world.workers[name]], action
            )
        else:
            act = partial(_act, world, action)
        world.clock.at(action.get("at", 0), act)


def _stage_flows(world: World, flows: list[Json]) -> None:
    seen: Counter[str] = Counter()
    for flow in flows:
        label = f"{flow['queueName']}\n{flow.get('opts', {}).get('jobId') or flow['name']}"
        seen[label] += 1
        time, every = flow.get("at", 0), flow.get("every", 0)
        for number, copy in enumerate(expand([flow])):
            world.clock.at(time, partial(_add_flow, world, copy))
            if isinstance(every, int):
                time += every
            else:
                time += quantile(
                    every, draw(world.seed, f"every\n{number}\n{seen[label]}\n{label}")
                )


def _add_flow(world: World, flow: Json) -> None:
    (root,) = add_flows(world.connection, DEFAULT_PREFIX, [flow], flow.get("queuesOptions", {}))
    try:
        root.raise_if_refused()
    except BullMQError as error:
        world.calls.append(CallRow(world.clock.now, root.id, "add", None, str(error)))


def _stage_workers(
    world: World, scenario: Json, processors: Mapping[str, Work]
) -> dict[str, list[WorkerProcess]]:
    behaviors = Behaviors(world, scenario["behaviors"])
    groups: dict[str, list[WorkerProcess]] = {}
    made: dict[int, list[WorkerProcess]] = {}
    # Named workers are made first, so that no default name takes theirs.
    for index, workers in sorted(enumerate(scenario["workers"]), key=lambda w: "name" not in w[1]):
        queue, opts = workers["queueName"], workers.get("opts", {})
        work = behaviors.work(processors.get(queue))
        made[index] = [world.add_worker(name, queue, opts, work) for name in worker_names(workers)]
    for index, workers in enumerate(scenario["workers"]):
        if name := group_name(workers):
            groups.setdefault(name, []).extend(made[index])
        if workers.get("opts", {}).get("autorun", True):
            world.clock.at(workers.get("at", 0), partial(_start_workers, made[index]))
    return groups


def _start_workers(group: list[WorkerProcess]) -> None:
    for worker in group:
        if not worker.paused:
            worker.run()


def _act_on_workers(group: list[WorkerProcess], action: Json) -> None:
    for worker in group:
        getattr(Worker(worker), action["call"])(*action.get("args", ()))


def _act(world: World, action: Json) -> None:
    def call() -> Any:
        return getattr(_target(world, action), action["call"])(*action.get("args", ()))

    record_call(world, action.get("job") or action["queue"], action["call"], call)


def _target(world: World, action: Json) -> object:
    if "job" not in action:
        return Queue(
            world.connection.backend(action["queue"], action.get("prefix", DEFAULT_PREFIX))
        )
    try:
        job = world.read_job(world.find_job(action["job"], action.get("queue")))
    except InputError as error:  # not added yet, which is a result and not a bad scenario
        raise BullMQError(str(error)) from None
    if job is None:
        raise BullMQError(f"Job {action['job']} has been removed")
    return job
