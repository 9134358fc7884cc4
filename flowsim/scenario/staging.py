"""Puts a validated scenario's flows, workers and actions on a world's clock."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.job import Job
from flowsim.hosts.model.processors import Processor
from flowsim.hosts.world import World
from flowsim.record.traces import JobTrace
from flowsim.scenario.arrivals import timed_flows
from flowsim.scenario.autoscaling import Autoscaler
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.calls import AttemptFaults, CallFaults, fault_of_redis, target_kind
from flowsim.scenario.clients import Client, SimulatedClient
from flowsim.scenario.pools import Pool, pool_name
from flowsim.simulation.handles import Worker
from flowsim.simulation.redis_faults import RedisFaults
from flowsim.simulation.simulation import Simulation
from flowsim.support.errors import BullMQError, InputError


def stage(
    simulation: Simulation,
    scenario: Json,
    processors: Mapping[str, Processor],
    played_by: Path | None = None,
) -> None:
    """Sets the timers that play a scenario.

    Within an instant they fire in the order in which they are set: flows, workers, then actions.
    `played_by` is a Node package of BullMQ whose client makes the calls, in place of flowsim's.
    """
    world = simulation.world
    if processors:
        world.expect_user_code()
    client = _client(world, scenario, processors, played_by or world.connection.scripts.played_by)
    for time, flow in timed_flows(scenario, world.seed, world.clock.epoch):
        world.clock.at(time, partial(client.add_flow, flow))
    pools = _stage_workers(world, client, scenario, processors)
    for action in scenario["actions"]:
        act = partial(_act, simulation, client, pools, action)
        if target_kind(action) is AttemptFaults:
            world.triggers.watch_waits()
        if target_kind(action) is Simulation:
            world.service(RedisFaults).prepare_for(action["call"], action.get("args", []))
        if "when" in action:
            world.triggers.add(act, **action["when"])
        else:
            world.clock.at(action.get("at", 0), act)
    if "shuffle" in scenario:
        world.clock.shuffle(scenario["shuffle"])


def _client(
    world: World, scenario: Json, processors: Mapping[str, Processor], package: Path | None
) -> Client:
    if package is None:
        return SimulatedClient(world)
    from flowsim.node.player.client import PlayedClient

    if processors:
        raise InputError(
            f"{world.connection.scripts.origin} runs in Node, and cannot call Python processors."
            " Describe them as `behaviors`, or run your Node application with `node`."
        )
    adds_children = any("addChildren" in behavior for behavior in scenario["behaviors"])
    return PlayedClient(world, package, adds_children)


def _stage_workers(
    world: World, client: Client, scenario: Json, processors: Mapping[str, Processor]
) -> dict[str, Pool]:
    behaviors = Behaviors(scenario["behaviors"])
    if scenario["behaviors"]:
        world.attempts.inject(partial(behaviors.injection, world))
    pools: dict[int, Pool] = {}
    # Named workers are made first, so that no default name takes theirs.
    for index, workers in sorted(enumerate(scenario["workers"]), key=lambda w: not pool_name(w[1])):
        work = behaviors.work(world, client, processors.get(workers["queueName"]))
        pools[index] = Pool(world, client, workers, work)
    for index, workers in enumerate(scenario["workers"]):
        if workers.get("opts", {}).get("autorun", True):
            world.clock.at(workers.get("at", 0), pools[index].start)
        if "autoscale" in workers:
            world.clock.at(workers.get("at", 0), Autoscaler(world, pools[index], workers).start)
    return {pool.name: pool for pool in pools.values() if pool.name}


def _act(
    simulation: Simulation,
    client: Client,
    pools: Mapping[str, Pool],
    action: Json,
    trigger: JobTrace | None = None,
) -> None:
    """`trigger` is the job that set off its `when`."""
    name, args = action["call"], action.get("args", [])
    kind = target_kind(action)
    key = "job" if "job" in action else "workerOf"
    # Of several jobs with one name, an action means the one that has set it off.
    if trigger and (action.get(key), action.get("queue")) == (trigger.name, trigger.queue.name):
        action = {**action, key: trigger.id}
    if kind is Simulation:
        fault_of_redis(name)(simulation, *args)
    elif kind is CallFaults:
        getattr(CallFaults(simulation), name)(*args)
    elif kind is Pool:
        getattr(pools[action["worker"]], name)(*args)
    elif kind is Worker:
        for worker in _workers(simulation, pools, action):
            getattr(worker, name)(*args)
    elif kind is AttemptFaults:
        try:
            getattr(AttemptFaults(simulation, action["job"], action.get("queue")), name)(*args)
        except (BullMQError, InputError) as error:  # the job is not running; record that
            simulation.world.notes.call(action["job"], name, error=str(error))
    elif kind is Job:
        client.call_job(action["job"], action.get("queue"), name, args)
    else:
        client.call_queue(action.get("prefix", DEFAULT_PREFIX), action["queue"], name, args)


def _workers(simulation: Simulation, pools: Mapping[str, Pool], action: Json) -> list[Worker]:
    try:
        if "workerOf" in action:
            return [simulation.worker_of(action["workerOf"], action.get("queue"))]
        if action["worker"] in pools:
            return pools[action["worker"]].workers
        return [simulation.worker(action["worker"])]
    except InputError as error:  # there is no such worker yet; that goes in the record
        # An application names its own workers, so the name could not be checked before the run.
        hosts = simulation.world.hosts.values()
        if "worker" in action and any(host.is_application for host in hosts):
            raise InputError(f"at {simulation.now} ms, {error}") from None
        target = action.get("workerOf") or action["worker"]
        simulation.world.notes.call(target, action["call"], error=str(error))
        return []
