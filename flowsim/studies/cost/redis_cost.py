"""What a scenario costs Redis: counted in memory, and also measured if there is a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

from flowsim.client.connection import Connection
from flowsim.results.why.limits import blocking_time
from flowsim.scenario.running import Options, Source, finished
from flowsim.simulation.simulation import Simulation
from flowsim.store.memory import MemoryEngine
from flowsim.studies.answers import Answer, Table, caveats_of
from flowsim.studies.cost.on_server import ServerCost, measure_on_server
from flowsim.studies.setup import Setup, read_for_study
from flowsim.support.errors import InputError
from flowsim.support.times import readable

# Adding up sizes is slow, so it is done once in every `keys / 200` scripts. A peak is then missed
# by about 0.5% at most.
_KEYS_PER_SCRIPT_UNSIZED = 200


class Call(NamedTuple):
    """A script or a transaction. Redis serves nobody else while it runs."""

    name: str = ""
    time: int = 0
    commands: int = 0
    scanned: int = 0  # list entries

    @property
    def blocks_for(self) -> float:
        """An estimate, in real milliseconds."""
        return blocking_time(self.commands, self.scanned)


@dataclass(frozen=True, repr=False)
class RedisCost(Answer):
    """What a run costs Redis.

    `peak_stored_bytes` is the text of keys and values. `peak_memory` is an estimate of what Redis 7
    allocates for them.
    """

    jobs: int
    peak_jobs: int
    peak_keys: int
    peak_stored_bytes: int
    peak_memory: int
    commands_per_job: float
    heaviest: Call
    measured: ServerCost | None = None
    caveats: Sequence[str] = ()

    def _shown(self) -> tuple[Table, Sequence[str]]:
        first, *rest = self._rows()
        return (first, rest), self.caveats

    def _rows(self) -> list[tuple[str, str]]:
        call = self.heaviest
        rows = [
            ("jobs", f"{self.jobs:,}, with at most {self.peak_jobs:,} in Redis at once"),
            ("peak keys", f"{self.peak_keys:,}"),
            ("peak stored bytes", size(self.peak_stored_bytes)),
            ("peak memory", f"about {size(self.peak_memory)}"),
            ("commands a job", f"{self.commands_per_job:.1f}"),
            ("heaviest call", f"{call.name} at {readable(call.time)}"),
            ("  its work", f"{call.commands:,} commands, {call.scanned:,} list entries scanned"),
            ("  it blocks Redis", f"about {real_time(call.blocks_for)}"),
        ]
        if (real := self.measured) is None:
            return rows
        longest = f"{real_time(real.longest_block)} ({real.longest_call})"
        prelude = (
            f"{size(real.prelude_memory)} (left out above); {real.prelude_commands:,} commands and"
            f" {real.prelude_time:.2f}ms a script (included)"
        )
        return [
            *rows,
            ("measured memory", size(real.memory)),
            ("measured longest block", longest),
            ("flowsim's prelude adds", prelude),
        ]


def size(count: float) -> str:
    """A number of bytes, to three digits."""
    unit, scale = next(
        u for u in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3), ("B", 0)) if count >= u[1]
    )
    return f"{float(f'{count / max(scale, 1):.3g}'):g} {unit}"


def real_time(milliseconds: float) -> str:
    """A measured or estimated time, to two digits."""
    return (
        f"{milliseconds:.2g}ms"
        if milliseconds < 10
        else readable(int(float(f"{milliseconds:.2g}")))
    )


class _CostCounter:
    """Follows a run on the memory engine, script by script, and keeps the peaks."""

    def __init__(self, connection: Connection) -> None:
        assert isinstance(connection.engine, MemoryEngine)
        self._connection = connection
        self._meter = connection.engine.start_meter()
        self.heaviest = Call()
        # The totals of commands and scans when this call began, and before this script.
        self._start = self._before = 0, 0
        self.jobs = self.keys = self.stored_bytes = self.memory = self.fullest_at = 0
        self._next_sizing, self._longest = 0, 0.0
        connection.after_script = self._after_script

    def _after_script(self, script: str) -> None:
        connection, meter = self._connection, self._meter
        meter.end_script()
        self.jobs = max(self.jobs, connection.recorder.live_jobs)
        self.keys = max(self.keys, keys := meter.keys)
        if connection.scripts_run >= self._next_sizing:
            self._next_sizing = connection.scripts_run + keys // _KEYS_PER_SCRIPT_UNSIZED
            self._note_sizes()
        if connection.began_a_call:
            self._start = self._before
        self._before = meter.commands, meter.scanned
        work = meter.commands - self._start[0], meter.scanned - self._start[1]
        if (blocks_for := blocking_time(*work)) > self._longest:
            self._longest = blocks_for
            self.heaviest = Call(connection.call_name(script), connection.time, *work)

    def _note_sizes(self) -> None:
        meter = self._meter
        meter.settle()
        self.stored_bytes = max(self.stored_bytes, meter.stored_bytes)
        if meter.memory >= self.memory:
            self.memory, self.fullest_at = meter.memory, self._connection.scripts_run

    def cost(self) -> RedisCost:
        self._note_sizes()
        jobs = self._connection.recorder.added_jobs
        commands = self._meter.commands + self._connection.scripts_run
        peaks = self.jobs, self.keys, self.stored_bytes, self.memory
        return RedisCost(jobs, *peaks, commands / max(jobs, 1), self.heaviest)


def redis_cost(scenario: Source, **options: Unpack[Options]) -> RedisCost:
    """Count what a run costs Redis. With a server for `engine`, also measure it there."""
    setup, engine = Setup(options), options.get("engine", "memory")
    if engine == "fakeredis":
        raise InputError("fakeredis has no cost to measure. Choose memory, redis or a URL.")
    if setup.attached.has_app:
        raise InputError(
            "flowsim does not count an application's cost. Describe its flows instead."
        )
    if setup.attached.is_played:
        raise InputError(
            "flowsim counts the cost of BullMQ 6 only. Leave out `bullmq`, or give 6.x."
        )
    valid = read_for_study(scenario, options)
    valid.pop("expect", None)

    def staged_on(engine: str) -> tuple[Simulation, Connection]:
        simulation = setup.stage(valid, engine, options.get("progress", True))
        simulation.world.connection.ids.as_uuids = True  # their length affects memory
        return simulation, simulation.world.connection

    if engine != "memory":
        setup.check_can_stage(valid, engine)
    with setup.fresh():
        simulation, connection = staged_on("memory")
        count = _CostCounter(connection)
        finished(simulation, valid)
        cost = replace(count.cost(), caveats=caveats_of(valid))
    if engine == "memory":
        return cost
    with setup.fresh():
        simulation, connection = staged_on(engine)
        measured = measure_on_server(
            connection, count.fullest_at, lambda: finished(simulation, valid)
        )
    return replace(cost, measured=measured)
