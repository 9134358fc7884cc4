"""Puts a validated scenario's flows, workers and actions on a world's clock."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from flowsim.client.adding import add_flows
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import well_formed
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.errors import BullMQError, InputError
from flowsim.hosts.model.attempt import Processor
from flowsim.hosts.world import World
from flowsim.scenario.arrivals import timed_flows
from flowsim.scenario.autoscaling import Autoscaler
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.calls import record_call, target_kind
from flowsim.scenario.pools import Pool, pool_name
from flowsim.simulation.handles import Worker
from flowsim.simulation.simulation import Simulation


def stage(simulation: Simulation, scenario: Json, processors: Mapping[str, Processor]) -> None:
    """Timers for one instant fire in order: flows, workers, actions, then workers' own."""
    world = simulation.world
    world.has_user_code |= bool(processors)
    for time, flow in timed_flows(scenario, world.seed):
        world.clock.at(time, partial(_add_flow, world, flow))
    pools = _stage_workers(world, scenario, processors)
    for action in scenario["actions"]:
        act = partial(_act, simulation, pools, action)
        if "when" in action:
            world.triggers.add(lambda _job, act=act: act(), **action["when"])  # type: ignore[misc]
        else:
            world.clock.at(action.get("at", 0), act)
    if "shuffle" in scenario:
        world.clock.shuffle(scenario["shuffle"])


def _add_flow(world: World, flow: Json) -> None:
    connection = world.connection

    def add() -> None:
        (root,) = add_flows(connection, DEFAULT_PREFIX, [flow], flow.get("queuesOptions", {}))
        try:
            root.raise_if_refused()
        except BullMQError as error:
            _note_error(world, root.id, "add", str(error))

    target = flow.get("opts", {}).get("jobId") or flow["name"]
    world.when_reachable(
        lambda sent_at: connection.as_sent_at(sent_at, add),
        partial(_note_error, world, target, "add"),
    )


def _note_error(world: World, target: str, call: str, message: str) -> None:
    world.notes.call(well_formed(target), call, error=message)


def _stage_workers(
    world: World, scenario: Json, processors: Mapping[str, Processor]
) -> dict[str, Pool]:
    behaviors = Behaviors(scenario["behaviors"])
    if scenario["behaviors"]:
        world.inject = partial(behaviors.injection, world)
    pools: dict[int, Pool] = {}
    # Named workers are made first, so that no default name takes theirs.
    for index, workers in sorted(enumerate(scenario["workers"]), key=lambda w: not pool_name(w[1])):
        pools[index] = Pool(
            world, workers, behaviors.work(world, processors.get(workers["queueName"]))
        )
    for index, workers in enumerate(scenario["workers"]):
        if workers.get("opts", {}).get("autorun", True):
            world.clock.at(workers.get("at", 0), pools[index].start)
        if "autoscale" in workers:
            world.clock.at(workers.get("at", 0), Autoscaler(world, pools[index], workers).start)
    return {pool.name: pool for pool in pools.values() if pool.name}


def _act(simulation: Simulation, pools: Mapping[str, Pool], action: Json) -> None:
    world, name, args = simulation.world, action["call"], action.get("args", ())
    kind = target_kind(action)
    if kind is Simulation:
        getattr(simulation, name)(*args)
    elif kind is Pool:
        getattr(pools[action["worker"]], name)(*args)
    elif kind is Worker:
        for worker in _workers(simulation, pools, action):
            getattr(worker, name)(*args)
    else:

        def call() -> Any:
            return getattr(_target(world, action), name)(*args)

        def send(sent_at: int) -> None:
            # A job is read first, so the call on it is made only once Redis has answered.
            made_at = world.clock.now if kind is Job else sent_at
            world.connection.as_sent_at(made_at, partial(record_call, world, target, name, call))

        target = action.get("job") or action["queue"]
        world.when_reachable(send, partial(_note_error, world, target, name))


def _workers(simulation: Simulation, pools: Mapping[str, Pool], action: Json) -> list[Worker]:
    try:
        if "workerOf" in action:
            return [simulation.worker_of(action["workerOf"], action.get("queue"))]
        if action["worker"] in pools:
            return pools[action["worker"]].workers
        return [simulation.worker(action["worker"])]
    except InputError as error:  # there is none yet, which is a result and not a bad scenario
        if "worker" in action and simulation.world.has_application:  # it was not checked before
            raise InputError(f"at {simulation.now} ms, {error}") from None
        target = action.get("workerOf") or action["worker"]
        simulation.world.notes.call(target, action["call"], error=str(error))
        return []


def _target(world: World, action: Json) -> object:
    if "job" not in action:
        link = world.connection.link(action["queue"], action.get("prefix", DEFAULT_PREFIX))
        return Queue(link, Job)
    try:
        job = world.read_job(world.find_job(action["job"], action.get("queue")))
    except InputError as error:  # not added yet, which is a result and not a bad scenario
        raise BullMQError(str(error)) from None
    if job is None:
        raise BullMQError(f"Job {action['job']} has been removed")
    return job
