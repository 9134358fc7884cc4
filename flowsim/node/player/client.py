"""Adds a scenario's flows, makes its calls and starts its workers, on a real BullMQ client."""

from functools import partial
from pathlib import Path
from typing import Any, cast

from flowsim.client.codec import Json, with_valid_text
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import stringify, well_formed
from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.world import World
from flowsim.node.messages.player import Begin
from flowsim.node.player.actor import Actor, Stage
from flowsim.node.player.flows import flow_rows
from flowsim.node.player.worker import PlayedWorker
from flowsim.node.process import NodeProcess
from flowsim.support.errors import InputError


class PlayedClient:
    """The scenario's own client. Its calls share one connection, which is opened first of all."""

    name = "scenario"
    frozen = False

    def __init__(self, world: World, package: Path, adds_children: bool) -> None:
        self.world = world
        self._stage = Stage(world, package, adds_children)
        self._actor = Actor(self._stage, self)
        self._queues: dict[tuple[str, str], int] = {}
        self._producer = next(self._stage.numbers)
        self._actor.post(Begin(world.clock.epoch))
        self._actor.request("openProducer", self._producer)

    def took_turn(self, process: NodeProcess) -> None:
        """Count nothing: its turns follow from the scenario, so they cannot be endless."""

    def new_worker(self, name: str | None, queue: str, opts: Json, work: Work) -> Host:
        world = self.world
        name = world.check_host_name(name or world.free_worker_name(queue, opts))
        worker = PlayedWorker(self._stage, name, queue, opts, work)
        world.add_host(worker)
        self._queue(opts.get("prefix", DEFAULT_PREFIX), queue)
        return worker

    def add_flow(self, flow: Json) -> None:
        world, connection = self.world, self.world.connection
        rows, before = flow_rows(connection, [flow]), (world.clock.now, connection.scripts_run)

        def note_error(_value: None, error: str | None) -> None:
            if error is None:
                return
            if error.startswith(("EXECABORT", "READONLY")):  # Redis's own error codes
                world.notes.call(
                    flow.get("opts", {}).get("jobId") or flow["name"], "add", error=error
                )
                return
            if before == (world.clock.now, connection.scripts_run):  # it never went to Redis
                problem = (
                    f"{world.connection.scripts.origin} refuses the flow {flow['name']!r}: {error}."
                )
                world.clock.fail(InputError(f"{problem} Change its options."))
            world.notes.call(str(rows[0][1]), "add", error=error)

        options = stringify(flow.get("queuesOptions", {}))
        self._actor.request("addFlow", self._producer, rows, options, then=note_error)

    def call_queue(self, prefix: str, queue: str, name: str, args: list[Any]) -> None:
        request = self._queue(prefix, queue), name, stringify(args)
        note = partial(self._note, self.world.notes.position, queue, name)
        self._actor.request("callQueue", *request, then=note)

    def call_job(self, reference: str, queue: str | None, name: str, args: list[Any]) -> None:
        world = self.world
        position = world.notes.position

        def note(found: list[Any] | None, error: str | None) -> None:
            if error is None and not found:
                error = f"Job {reference} has been removed"
            self._note(position, reference, name, found[0] if found else None, error)

        try:
            job = world.find_job(reference, queue)
        except InputError as error:  # not added yet, which is a result and not a bad scenario
            if world.network.is_down:  # its flow may be waiting to be sent
                again = partial(self.call_job, reference, queue, name, args)
                world.clock.at(world.network.reconnects_at, again)
            else:
                note(None, str(error))
            return
        request = self._queue(job.queue.prefix, job.queue.name), job.id, name, stringify(args)
        self._actor.request("callJob", *request, then=note)

    def call_own_job(self, name: str, attempt: Attempt, then: Work) -> None:
        cast(PlayedWorker, attempt.worker).call_own_job(name, attempt, then)

    def add_children(self, children: list[Json], attempt: Attempt, then: Work) -> None:
        cast(PlayedWorker, attempt.worker).add_children(children, attempt, then)

    def wait_for_children(self, attempt: Attempt, then: Work) -> None:
        cast(PlayedWorker, attempt.worker).wait_for_children(attempt, then)

    def _queue(self, prefix: str, name: str) -> int:
        queue = self.world.connection.link(name, prefix)
        key = queue.prefix, queue.name
        if key not in self._queues:
            self._queues[key] = next(self._stage.numbers)
            self._actor.request("openQueue", self._queues[key], self._producer, *key)
        return self._queues[key]

    def _note(self, position: int, target: str, name: str, value: Any, error: str | None) -> None:
        self.world.notes.call(well_formed(target), name, with_valid_text(value), error, position)
