"""Who makes a scenario's calls to BullMQ: flowsim's own client, or a real one in Node."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from flowsim.client.adding import add_flows
from flowsim.client.codec import Json, with_valid_text
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import well_formed
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import Attempt, Work
from flowsim.hosts.model.worker import new_worker
from flowsim.hosts.world import World
from flowsim.support.errors import BullMQError, DeniedError, InputError, WaitingChildrenError


class Client(Protocol):
    """Makes a scenario's calls to BullMQ, and records the result or error of each."""

    def new_worker(self, name: str | None, queue: str, opts: Json, work: Work) -> Host: ...
    def add_flow(self, flow: Json) -> None: ...
    def call_queue(self, prefix: str, queue: str, name: str, args: list[Any]) -> None: ...
    def call_job(self, reference: str, queue: str | None, name: str, args: list[Any]) -> None: ...

    # The calls that a behavior makes for a running job. Each then calls `then`, unless it has
    # ended the attempt.

    def call_own_job(self, name: str, attempt: Attempt, then: Work) -> None: ...
    def add_children(self, children: list[Json], attempt: Attempt, then: Work) -> None: ...
    def wait_for_children(self, attempt: Attempt, then: Work) -> None: ...


class SimulatedClient:
    """The Client that uses flowsim's own implementation of BullMQ's API."""

    def __init__(self, world: World) -> None:
        self._world = world

    def new_worker(self, name: str | None, queue: str, opts: Json, work: Work) -> Host:
        return new_worker(self._world, name, queue, opts, work)

    def add_flow(self, flow: Json) -> None:
        connection = self._world.connection

        def add() -> None:
            options = flow.get("queuesOptions", {})
            try:
                (root,) = add_flows(connection, DEFAULT_PREFIX, [flow], options)
                if isinstance(root.reply, DeniedError):
                    raise root.reply
            except DeniedError as error:
                self._note_error(target, "add", str(error))
                return
            try:
                root.raise_if_refused()
            except BullMQError as error:
                self._note_error(root.id, "add", str(error))

        target = flow.get("opts", {}).get("jobId") or flow["name"]
        self._world.when_reachable(
            lambda sent_at: connection.as_sent_at(sent_at, add),
            partial(self._note_error, target, "add"),
        )

    def call_queue(self, prefix: str, queue: str, name: str, args: list[Any]) -> None:
        connection = self._world.connection

        def call() -> Any:
            return getattr(Queue(connection.link(queue, prefix), Job), name)(*args)

        record = partial(self._record, queue, name, call)
        self._world.when_reachable(
            lambda sent_at: connection.as_sent_at(sent_at, record),
            partial(self._note_error, queue, name),
        )

    def call_job(self, reference: str, queue: str | None, name: str, args: list[Any]) -> None:
        def call() -> Any:
            return getattr(self._read_job(reference, queue), name)(*args)

        # The job is read first, so the call on it is made only once Redis has answered.
        self._world.when_reachable(
            lambda _sent_at: self._record(reference, name, call),
            partial(self._note_error, reference, name),
        )

    def call_own_job(self, name: str, attempt: Attempt, then: Work) -> None:
        def call(attempt: Attempt) -> None:
            self._record(attempt.job.id, name, getattr(attempt.job, name))
            self._go_on(attempt, then)

        attempt.after_round_trip(call)

    def add_children(self, children: list[Json], attempt: Attempt, then: Work) -> None:
        def add(attempt: Attempt) -> None:
            try:
                add_flows(self._world.connection, DEFAULT_PREFIX, children, {})
            except DeniedError as error:
                attempt.fail(error)
            else:
                self._go_on(attempt, then)

        attempt.after_round_trip(add)

    def wait_for_children(self, attempt: Attempt, then: Work) -> None:
        def move(attempt: Attempt) -> None:
            try:
                if attempt.job.moveToWaitingChildren(attempt.lease.token):
                    raise WaitingChildrenError
            except (BullMQError, WaitingChildrenError) as error:
                attempt.fail(error)
            else:
                self._go_on(attempt, then)

        attempt.after_round_trip(move)

    def _go_on(self, attempt: Attempt, then: Work) -> None:
        """Continues the attempt after a call.

        A call that an outage held up runs with the timestamp at which it was sent. The next step
        then goes through the clock, so that it gets the present time.
        """
        connection = self._world.connection
        if connection.epoch_ms == connection.epoch + connection.time:
            then(attempt)
        else:
            attempt.after(0, then)

    def _read_job(self, reference: str, queue: str | None) -> Job:
        try:
            job = self._world.read_job(self._world.find_job(reference, queue))
        except InputError as error:  # the job is not added yet; that goes in the record
            raise BullMQError(str(error)) from None
        if job is None:
            raise BullMQError(f"Job {reference} has been removed")
        return job

    def _record(self, target: str, name: str, call: Callable[[], Any]) -> None:
        notes = self._world.notes
        position = notes.position  # read first, so that the call is listed before its effects
        try:
            result, error = with_valid_text(_as_json(call())), None
        except BullMQError as refusal:
            result, error = None, str(refusal)
        notes.call(target, name, result, error, position=position)

    def _note_error(self, target: str, name: str, message: str) -> None:
        self._world.notes.call(well_formed(target), name, error=message)


def _as_json(result: Any) -> Any:
    if isinstance(result, list):
        return [_as_json(item) for item in result]
    return result.toJSON() if isinstance(result, Job) else result
