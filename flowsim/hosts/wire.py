"""The connections of real clients to the simulated Redis, in Python or in Node."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from flowsim.client.connection import Connection
from flowsim.client.scripts import RECURSIVE
from flowsim.hosts.command_notes import CommandNotes
from flowsim.hosts.denials import Denials
from flowsim.hosts.idling import Chore, Idling, Kind, next_delayed
from flowsim.hosts.watchdog import Watchdog
from flowsim.record.format import ConnectionRow, FetchRow
from flowsim.record.traces import QueueTrace
from flowsim.store.base import USER_SCRIPT, RedisError, Reply, Script
from flowsim.store.blocking_reads import BlockingRead
from flowsim.store.catalog import refusal
from flowsim.store.memory import MemoryEngine
from flowsim.store.raw import to_text
from flowsim.store.server import Server
from flowsim.store.session import Session
from flowsim.support.errors import InputError
from flowsim.timing.clock import Clock, Timer
from flowsim.timing.outages import Network

# A worker whose fetch is denied sends the next at once. After so many, each reply takes this
# long, unless something happens that could change the next one.
_QUICK_DENIALS, _SLOW_REPLY = 10, 1000


class Wires:
    """The server, and what its connections share."""

    def __init__(
        self,
        engine: MemoryEngine,
        clock: Clock,
        connection: Connection,
        network: Network,
        latency: int,
        has_simulated_workers: Callable[[], bool],
    ) -> None:
        self.server = Server(engine)
        self.clock = clock
        self.recorder = connection.recorder
        self.notes = connection.notes
        self.latency = latency
        self.idling = Idling(clock, engine)
        self.denials = Denials(self.server, clock, connection, self.idling)
        self.command_notes = CommandNotes(self.server, clock, connection, self.idling)
        self.script_names: dict[str, str] = {}  # by SHA-1
        self.scripts_origin: str | None = None  # the BullMQ that an application brings
        self.connections: list[ConnectionRow] = []
        self.open: dict[Wire, None] = {}
        self._network = network
        self._address: str | None = None
        self._has_simulated_workers = has_simulated_workers
        self._alarm: Timer | None = None
        self.server.describe_script = self._describe
        self.server.set_alarm = self._set_alarm
        self.server.on_pause = self._pause
        self.server.on_ready = lambda: clock.next(self.server.serve_blocked)

    @property
    def is_down(self) -> bool:
        return self.clock.now < self._network.down_until

    def learn_scripts(self, names: Mapping[str, str], origin: str | None = None) -> None:
        """Take the names of a client's scripts, by SHA-1, before it sends them.

        `origin` names that BullMQ for the record.
        """
        self.script_names.update(names)
        self.scripts_origin = origin or self.scripts_origin

    def connect(
        self,
        address: str,
        host: str,
        on_reply: Callable[[Reply], None],
        on_cut: Callable[[], None],
        latency: int | None = None,
    ) -> "Wire | None":
        """Open a connection, or return None in an outage. `address` is from `same_address`."""
        if (self._address or address) != address:
            raise InputError(
                f"the application uses two Redis servers, {self._address} and {address}, and"
                " flowsim simulates one. If they may be the same, give both clients one address."
            )
        self._address = address
        if self.is_down:
            return None
        return Wire(self, host, on_reply, on_cut, self.latency if latency is None else latency)

    def cut(self) -> None:
        """Cut every connection, as an outage begins."""
        self.clock.at(self._network.down_until, self.idling.resume_all)
        for wire in list(self.open):
            wire.cut()
        if self.denials.replica_until:
            self.denials.end_failover()

    def demote(self) -> list["Wire"]:
        """Begin a failover, and return the connections that stay on the old primary."""
        self.server.demote()
        return list(self.open)

    def fetches(self) -> list[FetchRow]:
        """What each host has last asked of each queue whose jobs it fetches."""
        rows: dict[tuple[str, str], FetchRow] = {}
        for (host, key), time in self.command_notes.last_fetches.items():
            if (queue := self.recorder.queue_of(to_text(key))) is not None:
                place = host, queue.qualified_name
                if place not in rows or (rows[place].last_fetch or 0) < time:
                    rows[place] = FetchRow(host, queue.qualified_name, time, None)
        for wire in self.open:
            if (wait := wire.wait_for_jobs) is not None:
                known = rows.get((wait.worker, wait.queue_key), wait)
                rows[wait.worker, wait.queue_key] = wait._replace(last_fetch=known.last_fetch)
        return list(rows.values())

    def close(self) -> None:
        for wire in list(self.open):
            wire.drop()
        self.server.close()

    def _set_alarm(self, epoch_ms: int | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        if epoch_ms is not None:
            self._alarm = self.clock.at(epoch_ms - self.clock.epoch, self._wake_server)
            # BullMQ always has some key that will expire, so that must not keep the run alive.
            if not self.server.paused_until and not self._will_expire_for_a_user():
                self._alarm.unref()

    def _will_expire_for_a_user(self) -> bool:
        keys = (
            key for _, deadlines in self.server.keyspace.databases.values() for key in deadlines
        )
        return any(self.recorder.queue_of(to_text(key)) is None for key in keys)

    def _wake_server(self) -> None:
        if self.server.paused_until:
            self.idling.resume_all()
        self.server.wake()

    def _pause(self, _end: int) -> None:
        if self._has_simulated_workers():
            raise refusal("CLIENT PAUSE beside simulated workers")
        self.idling.resume_all()

    def _describe(self, digest: str, source: str) -> Script:
        if (name := self.script_names.get(digest)) is None:
            return Script(USER_SCRIPT, source, recursive=True)
        return Script(name, source, name in RECURSIVE)


class Wire:
    """One connection. A command takes effect when its round trip ends."""

    def __init__(
        self,
        wires: Wires,
        host: str,
        on_reply: Callable[[Reply], None],
        on_cut: Callable[[], None],
        latency: int,
    ) -> None:
        # A host whose workers share a connection sets these two before each `send`.
        self.host = host  # the worker that gets the jobs that are fetched
        self.generation = 0  # of the jobs that are added; see timing/guard.py
        self.wait_for_jobs: FetchRow | None = None  # while it is blocked on a queue's jobs
        # After so many milliseconds a client gives up on a blocking read, and `on_cut` is called.
        self.read_timeout: int | None = None
        self.has_timed_out = False
        self.session = Session(wires.server, on_reply)
        self.session.on_block = self._blocked
        self.session.on_unblock = self._unblocked
        self.session.on_command = self._ran
        self.session.on_denial = self._denied
        self.session.on_kill = self._killed
        self._wires = wires
        self._on_cut = on_cut
        self._latency = latency
        self._row = len(wires.connections)
        wires.connections.append(ConnectionRow(host, wires.clock.now, None, False, None))
        self._in_flight: deque[tuple[Timer, tuple[list[str], ...], str, int]] = deque()
        self._sender = host, 0
        self._timeout: Timer | Chore | None = None
        self._watchdog: Watchdog | None = None
        self._patience: Timer | None = None  # the read timeout of a command that a pause holds
        self._denied_fetches = 0, 0  # how many in a row, and when the last was answered
        self._slow_reply: tuple[Chore, Callable[[Reply], None], list[Reply]] | None = None
        wires.open[self] = None

    def send(self, *commands: list[str]) -> None:
        timer = self._wires.clock.after(self._latency, self._arrive)
        self._in_flight.append((timer, commands, self.host, self.generation))

    def send_now(self, *commands: list[str]) -> None:
        """Send with no latency, for a synchronous client, which cannot let time pass."""
        self._sender = self.host, self.generation
        self.session.send(*commands)

    def watchdog(self, delay: int, action: Callable[[], object]) -> Watchdog:
        """Set the client's watchdog for the blocking read that it is about to send."""
        self._watchdog = Watchdog(self._wires.clock, delay, action)
        return self._watchdog

    def close(self) -> None:
        """Close the connection in good order, so that commands on their way still arrive."""
        self._release_reply(is_wanted=False)
        if self._in_flight:
            self.session.on_reply = lambda reply: None
            self._wires.clock.at(self._in_flight[-1][0].time + 1, self.drop)
        else:
            self.drop()

    def drop(self) -> None:
        """Close the connection at once. Commands on their way are lost."""
        while self._in_flight:
            self._in_flight.pop()[0].cancel()
        self._release_reply(is_wanted=False)
        self.session.close()
        if self._patience is not None:
            self._patience.cancel()
        if self in self._wires.open:
            del self._wires.open[self]
            self._update_row(closed_at=self._wires.clock.now)

    def cut(self) -> None:
        """Drop the connection from the server's side, and tell the client."""
        self.drop()
        self._update_row(was_cut=True)
        self._on_cut()

    def _killed(self) -> None:
        self._wires.idling.resume_all()
        self.cut()

    def _denied(self, error: str, script: Script | None, words: list[str]) -> None:
        wires, name = self._wires, words[0] if script is None else script.name
        queue = wires.command_notes.denied(self._sender[0], error, script, words)
        if name == "moveToActive" and queue is not None:
            count, last = self._denied_fetches
            is_next = wires.clock.now - last <= 2 * self._latency + 1
            self._denied_fetches = count + 1 if is_next else 1, wires.clock.now
            if is_next and count >= _QUICK_DENIALS and self._slow_reply is None:
                self._hold_reply(queue)

    def _hold_reply(self, queue: QueueTrace) -> None:
        """Delay the reply that is about to be sent, until the next fetch could get another."""
        wires, deliver = self._wires, self.session.on_reply
        due = next_delayed(wires.server.engine, queue, wires.clock.epoch) or 0
        delay = min(due - wires.clock.now, _SLOW_REPLY) if due > wires.clock.now else _SLOW_REPLY
        held: list[Reply] = []

        def hold(reply: Reply) -> None:
            held.append(reply)
            if len(held) > 1:  # replies keep their order
                self._release_reply()

        timer = wires.idling.timer(queue, self._sender[0], "retry", delay, self._release_reply)
        self.session.on_reply, self._slow_reply = hold, (timer, deliver, held)
        wires.denials.on_relief[self._release_reply] = None

    def _release_reply(self, is_wanted: bool = True) -> None:
        if self._slow_reply is not None:
            (timer, self.session.on_reply, held), self._slow_reply = self._slow_reply, None
            timer.cancel()
            self._denied_fetches = self._denied_fetches[0], self._wires.clock.now
            for reply in held if is_wanted else ():
                self.session.on_reply(reply)

    def _update_row(self, **fields: Any) -> None:
        rows = self._wires.connections
        rows[self._row] = rows[self._row]._replace(**fields)

    def _arrive(self) -> None:
        """Deliver the oldest commands, so that they keep their order if timers are shuffled."""
        if self._in_flight:
            _, commands, host, generation = self._in_flight.popleft()
            self._sender = host, generation
            if self._patience is not None:
                self._patience.cancel()
            self.session.send(*commands)
            if self.read_timeout is not None and self.session in self._wires.server.held:
                self._patience = self._wires.clock.after(self.read_timeout, self._give_up_if_held)

    def _give_up_if_held(self) -> None:
        if self.session in self._wires.server.held:
            self.has_timed_out = True
            self.cut()

    def _blocked(self, read: BlockingRead) -> None:
        wires, limit = self._wires, self.read_timeout
        delay, action = read.timeout, self.session.time_out
        kind: Kind = "listen" if read.attempt[0] == "XREAD" else "poll"
        queue = self._queue_awaited(read)
        if queue is not None and kind == "poll":
            host, queue_key = self._sender[0], queue.qualified_name
            self.wait_for_jobs = FetchRow(host, queue_key, None, wires.clock.now)
            if wires.connections[self._row].blocks_on is None:
                self._update_row(host=host, blocks_on=queue_key)
        if limit is not None and (not delay or limit <= delay + self._latency):
            delay, action = max(limit - self._latency, 0), partial(self._give_up, read, limit)
            kind = "retry"
        elif not delay:
            return
        if queue is None:
            self._timeout = wires.clock.after(delay, action)
        else:
            self._timeout = wires.idling.timer(queue, self._sender[0], kind, delay, action)
            if self._watchdog is not None:
                self._watchdog.follow(self._timeout)

    def _unblocked(self) -> None:
        self.wait_for_jobs = None
        if self._watchdog is not None:
            self._watchdog.stop_following()
        if self._timeout is not None:
            self._timeout.cancel()
            self._timeout = None

    def _give_up(self, read: BlockingRead, limit: int) -> None:
        if self._queue_awaited(read) is not None:
            self._wires.notes.socket_timeouts[read.attempt[0]] = limit / 1000
        self.has_timed_out = True
        self.cut()

    def _queue_awaited(self, read: BlockingRead) -> QueueTrace | None:
        base, _, name = to_text(read.keys[0]).rpartition(":")
        is_bullmqs = name in ("marker", "wait", "events")
        return self._wires.recorder.queues.get(f"{base}:") if is_bullmqs else None

    def _ran(self, script: Script | None, words: list[str], reply: Reply) -> None:
        if self._denied_fetches[0] and not isinstance(reply, RedisError):
            self._denied_fetches = 0, 0
        self._wires.command_notes.ran(self.session, self._sender, script, words, reply)
