"""Follows a Redis that turns writes down: one whose memory is full, or a former primary."""

from collections.abc import Callable
from functools import partial

from flowsim.client.connection import Connection, QueueLink
from flowsim.hosts.idling import Idling
from flowsim.patching.owners import current_owner
from flowsim.record.format import FULL_MEMORY, MEMORY_LIMIT, REDIS, EvictionRow, MemoryLimitRow
from flowsim.record.traces import JobTrace, QueueTrace
from flowsim.store.base import RedisError, Reply
from flowsim.store.catalog import ABORTED, CATALOG, OOM, READONLY, is_denied
from flowsim.store.maxmemory import Policy
from flowsim.store.raw import to_text
from flowsim.store.server import Server
from flowsim.support.errors import DeniedError
from flowsim.timing.clock import Clock

_CHECKS_META = {"opts.maxLenEvents"}  # the one field of a queue's meta hash that a check sets
# When memory is right at the limit, the key that each stalled check sets can take it over, and that
# key's expiry takes it back under, for ever. After this many such small crossings with no job
# moving, they stop waking the parked housekeeping.
_MOST_IDLE_CROSSINGS, _SMALL_KEYS = 20, 1000


class Denials:
    """Keeps memory within its limit, and gives the simulated client the errors that real ones get.

    Real clients get theirs from the server's sessions.
    """

    def __init__(
        self, server: Server, clock: Clock, connection: Connection, idling: Idling
    ) -> None:
        self.is_full = False
        # Each is called once, when writes may next be taken again.
        self.on_relief: dict[Callable[[], None], None] = {}
        self.replica_until = 0  # when a failover will drop the simulated client's connections
        self.on_new_primary: set[str] = set()  # the simulated workers that have started since
        self._sender: str | None = None
        self._server = server
        self._engine = server.engine
        self._clock = clock
        self._connection = connection
        self._recorder = connection.recorder
        self._notes = connection.notes
        self._idling = idling
        # The timeline's position at the last such crossing, and how many there have been in a row.
        self._idle_crossings = 0, 0
        self._evicted_before: set[tuple[str, str]] = set()  # the names of queues' own keys
        # When each job had last moved, as of the moment at which the limit was set.
        self._last_moves: dict[int, int] = {}
        server.make_room = self._make_room
        server.settings.limit_memory = self.limit_memory
        self._engine.memory.on_change = partial(clock.next, self._make_room)
        self._engine.memory.earlier_use = self._earlier_use

    def limit_memory(self, limit: int, policy: Policy) -> None:
        self._idling.resume_all()
        self._notes.fault(REDIS, MEMORY_LIMIT)
        self._notes.memory_limits.append(MemoryLimitRow(self._clock.now, limit, policy))
        rows = self._recorder.transitions
        if limit and policy.endswith(("lru", "lfu")):
            self._last_moves = dict(zip(rows.column(1), rows.column(0), strict=True))
        self._engine.limit_memory(limit, policy)
        self._gate_if_needed()
        self.review_soon()

    def review_soon(self) -> None:
        self._clock.next(self._make_room)

    def begin_failover(self, end: int) -> None:
        self.replica_until = min(self.replica_until or end, end)
        self.on_new_primary.clear()
        self._gate_if_needed()

    def end_failover(self) -> None:
        """Note that all connections to an old primary have been dropped."""
        self.replica_until = 0
        self._gate_if_needed()
        self._idling.resume_all()
        self._relieve()

    def as_sender(self, worker: str, calls: Callable[[], object]) -> None:
        """Make calls over the connection of a simulated worker."""
        outer, self._sender = self._sender, worker
        try:
            calls()
        finally:
            self._sender = outer

    def _gate_if_needed(self) -> None:
        is_needed = self.replica_until or self._engine.memory.limit
        self._connection.gate = self._send if is_needed else None

    def _send(self, link: QueueLink, name: str, job_id: str, call: Callable[[], Reply]) -> Reply:
        """Runs one of the simulated client's scripts or commands, unless Redis turns it down."""
        connection, raw, spec = self._connection, self._engine.raw, CATALOG.get(name)
        in_transaction = connection.transaction_after is not None
        # Redis judges a transaction as a whole, before any of it runs.
        is_admitted = in_transaction and (spec is not None or not connection.began_a_call)
        if is_admitted or (spec is not None and not spec.event_class):
            return call()
        owner = current_owner()
        sender = self._sender or (None if owner is None else owner.name)
        is_on_replica = self.replica_until and sender not in self.on_new_primary
        is_full = self._make_room()
        denial = READONLY if is_on_replica else OOM if is_full else ""
        try:
            if denial and (in_transaction if spec is None else is_denied(spec, denial)):
                raise RedisError(denial)
            raw.denial = "" if spec else denial
            return call()
        except RedisError as error:
            if str(error) != denial:
                raise
            self._notes.denial(denial, sender, name, link.trace, link.trace.jobs.get(job_id))
            raise DeniedError(ABORTED if in_transaction and denial == OOM else denial) from None
        finally:
            raw.denial = ""

    def _make_room(self) -> bool:
        """Evicts keys until memory is within its limit. Returns whether it is still over."""
        memory = self._engine.memory
        is_full = memory.limit > 0 and memory.used() > memory.limit
        if is_full and memory.policy != "noeviction":
            self._idling.resume_locks()  # they have no deadline while their renewals are skipped
            while is_full and (place := memory.next_to_evict()) is not None:
                self._evict(*place)
                is_full = memory.used() > memory.limit
        if is_full != self.is_full:
            self._cross_limit()
        return is_full

    def _cross_limit(self) -> None:
        self.is_full, memory, notes = not self.is_full, self._engine.memory, self._notes
        position, count = self._idle_crossings
        is_idle = position == notes.position and abs(memory.used() - memory.limit) < _SMALL_KEYS
        self._idle_crossings = notes.position, count + 1 if is_idle else 0
        if self._idle_crossings[1] < _MOST_IDLE_CROSSINGS:
            self._idling.resume_all()
        if self.is_full:
            notes.fault(REDIS, FULL_MEMORY)
        else:
            notes.end_fault(FULL_MEMORY)
            self._relieve()

    def _relieve(self) -> None:
        listeners, self.on_relief = self.on_relief, {}
        for listener in listeners:
            self._clock.after(0, listener)

    def _evict(self, database: int, raw_key: str) -> None:
        engine, recorder, now = self._engine, self._recorder, self._clock.now
        key, value = to_text(raw_key), engine.keyspace.databases[database][0][raw_key]
        engine.evict(database, raw_key)
        if database != self._server.home_database or (queue := recorder.queue_of(key)) is None:
            engine.log.clear()
            return
        part = key.removeprefix(queue.base)
        if recorder.job_at(key) is None:
            self._note_eviction(queue, self._owner_of(key), part)
        # Each stalled check writes these again, so waking the checks for them would never end.
        if part in ("stalled-check", "stalled") or (part == "meta" and set(value) <= _CHECKS_META):
            engine.log.clear()
            return
        queue.has_lost_keys = True
        recorder.absorb_foreign(now, "eviction", [raw_key])
        queue.changed(now)

    def _note_eviction(self, queue: QueueTrace, job: JobTrace | None, part: str) -> None:
        now, name = self._clock.now, queue.qualified_name
        if job is not None:
            self._notes.evictions.append(EvictionRow(now, name, job.index, part.rpartition(":")[2]))
        elif (name, part) not in self._evicted_before:
            self._evicted_before.add((name, part))
            self._notes.evictions.append(EvictionRow(now, name, None, part))

    def _owner_of(self, key: str) -> JobTrace | None:
        """The job whose lock, logs or set of children this is."""
        return self._recorder.job_at(key.rpartition(":")[0])

    def _earlier_use(self, raw_key: str) -> int:
        """When a key was last used before the limit was set, as far as the record shows."""
        key, clock = to_text(raw_key), self._clock
        job = self._recorder.job_at(key) or self._owner_of(key)
        if job is not None and job.state != "active" and job.index in self._last_moves:
            return clock.epoch + self._last_moves[job.index]
        return clock.epoch + self._notes.memory_limits[-1].time
