"""Redis's own faults: a restart, a failover and a limit on its memory."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from flowsim.hosts.model.catching_up import HousekeepingSwitch
from flowsim.hosts.wire import Wire, Wires
from flowsim.hosts.world import Service, World
from flowsim.record import rollback
from flowsim.record.format import FAILOVER, LOSING_WRITES, REDIS, SERVER_RESTART, LostWritesRow
from flowsim.store.journal import MOST_UNASKED_BYTES
from flowsim.store.maxmemory import Policy
from flowsim.store.memory import MemoryEngine
from flowsim.support.errors import InputError
from flowsim.support.times import milliseconds

_LOSSY_RESTART = "a restartRedis that loses writes"

Span = int | Literal["all"]  # of the latest writes, in milliseconds


def lost_span(value: object) -> Span:
    try:
        return "all" if isinstance(value, str) and value == "all" else milliseconds(value)
    except ValueError as problem:
        raise ValueError(f"{problem}, or `all`") from None


# What a restart loses, as users give it.
Loss = Annotated[int | float | str | timedelta, PlainValidator(lost_span)]


class RedisFaults(Service):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        # The time and the position in the timeline up to which no write can be lost any more.
        self._safe = -1, 0

    def _check_engine(self, what: str) -> MemoryEngine:
        if not isinstance(engine := self.world.connection.engine, MemoryEngine):
            raise InputError(f"{what} needs the memory engine. Leave out `engine`.")
        return engine

    def keep_writes(self) -> None:
        journal = self._check_engine("losing writes").journal
        if not journal.is_kept:
            raise _too_late()
        journal.is_wanted = True

    def prepare_for(self, call: str, args: Sequence[Any]) -> None:
        """Gets ready for a scenario's action, or refuses it before the run."""
        lose = args[1] if call in LOSING_WRITES and len(args) > 1 else 0
        if lose or call in ("failover", "limitMemory"):
            self._check_engine(_LOSSY_RESTART if call == "restartRedis" else call)
        if lose not in (0, "all"):
            self.keep_writes()

    def keep_no_needless_writes(self) -> None:
        """Drops the journal of writes, unless a scenario's action or an application may need it.

        Call this once the user's own code can no longer cause a fault.
        """
        engine = self.world.connection.engine
        has_application = any(host.is_application for host in self.world.hosts.values())
        if isinstance(engine, MemoryEngine) and not (engine.journal.is_wanted or has_application):
            engine.journal.drop()

    def restart(self, duration: int, lose: Span) -> None:
        world = self.world
        if lose:
            self._prepare_loss(_LOSSY_RESTART, lose)
        world.cut_network(duration, SERVER_RESTART)
        if (wires := world.wires_in_use) is not None:
            wires.server.restart()
        if lose:
            self._lose_writes("restartRedis", lose)
        if isinstance(engine := world.connection.engine, MemoryEngine):
            engine.journal.make_safe()
        self._safe = world.clock.now, world.notes.position

    def fail_over(self, duration: int, lose: int) -> None:
        world = self.world
        self._prepare_loss("failover", lose)
        wires, end = world.wires, world.clock.now + duration
        world.note_fault(REDIS, FAILOVER, end)
        # In an outage the simulated client has no connection to leave on the replica.
        if not world.network.is_down:
            wires.denials.begin_failover(end)
            for host in world.hosts.values():
                if host.alive:
                    host.lose_primary(end)
        left = wires.demote()
        if lose:
            self._lose_writes("failover", lose)
        world.clock.at(end, partial(self._drop_connections, wires, left))

    def limit_memory(self, limit: int, policy: Policy) -> None:
        self._check_engine("limitMemory")
        wires = self.world.wires
        self.world.service(HousekeepingSwitch).make_real()
        wires.server.settings.in_file = limit, policy
        wires.denials.limit_memory(limit, policy)

    def _drop_connections(self, wires: Wires, left: list[Wire]) -> None:
        """Ends a failover, for the connections that it has left on the old primary."""
        for wire in left:
            if wire in wires.open:
                wire.cut()
        wires.idling.resume_all()
        # Otherwise a later fault has dropped these connections already.
        if wires.denials.replica_until == self.world.clock.now:
            self.world.network.cut(0)
            for host in self.world.hosts.values():
                if host.alive and host.name not in wires.denials.on_new_primary:
                    host.leave_replica()
            wires.denials.end_failover()

    def _prepare_loss(self, what: str, lose: Span) -> None:
        if not self._check_engine(what).journal.is_kept and lose not in (0, "all"):
            raise _too_late()
        self.world.resume_housekeeping()
        self.world.service(HousekeepingSwitch).make_real()

    def _lose_writes(self, cause: Literal["restartRedis", "failover"], lose: Span) -> None:
        world, engine = self.world, self._check_engine(cause)
        recorder, now = world.recorder, world.clock.now
        since, position, cut = None, 0, None
        if lose != "all":
            since, cut = max(now - lose, self._safe[0]), world.clock.epoch + now - lose
            position = max(rollback.position_after(recorder, now - lose), self._safe[1])
        settings = rollback.queue_settings(recorder)
        engine.lose_writes_after(cut)
        world.notes.lost_writes.append(LostWritesRow(now, cause, since and max(since, 0)))
        recorder.losses.forget_after(now if since is None else since)
        world.notes.rollbacks += rollback.roll_back(recorder, now, cause, position, settings)
        if since is not None:
            world.service(HousekeepingSwitch).write_out(since, position)
            world.wires.idling.write_out(since)
        engine.journal.start_afresh()
        world.wires.denials.review_soon()
        self._safe = now, world.notes.position


def _too_late() -> InputError:
    return InputError(
        f"writes cannot be lost now, since a run keeps only its first {MOST_UNASKED_BYTES // 10**6}"
        " MB of commands unless it is asked to. Call keep_writes() on the Simulation at the start."
    )
