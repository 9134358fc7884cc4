"""What the hosts of one simulation share, and the loop that moves it on."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from math import inf
from typing import Any, NamedTuple, NoReturn

from flowsim.client.codec import Json
from flowsim.client.connection import Connection
from flowsim.client.job import Job
from flowsim.client.job_fields import read_job
from flowsim.hosts.host import Host
from flowsim.hosts.progress import showing_progress
from flowsim.hosts.wire import Wires
from flowsim.patching.async_patches import async_patches
from flowsim.patching.event_loop import Owner, VirtualLoop
from flowsim.patching.outside import Outside
from flowsim.patching.surroundings import Surroundings
from flowsim.record.format import APP
from flowsim.record.traces import JobTrace
from flowsim.store.memory import MemoryEngine
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock
from flowsim.timing.guard import Guard
from flowsim.timing.interrupts import deferring_ctrl_c
from flowsim.timing.network import GAVE_UP, Network
from flowsim.timing.start import is_server, real_present
from flowsim.timing.triggers import Triggers

_END_OF_TIME = 10 * LONGEST
_REAL_CLIENTS_LATENCY = 1  # since real tests assert that more than a delay has passed
_EFFORT_OF_AN_ASYNC_STEP = 3


class Injection(NamedTuple):
    """What a scenario's behavior does before an application's own processor."""

    duration: int = 0
    error: str | None = None  # the processor is not called, and the attempt fails with this
    is_unrecoverable: bool = False


class World:
    def __init__(
        self,
        connection: Connection,
        latency: int | None,
        patience: float,
        progress: bool,
        allow: Sequence[str],
    ) -> None:
        self.seed = connection.seed
        self.connection = connection
        self.recorder = connection.recorder
        self.notes = connection.notes
        self.clock = Clock(self._time_passed, connection.epoch)
        self.network = Network(self.clock, latency or 0)
        self.triggers = Triggers(self.clock, self.recorder)
        self.guard = Guard(self.recorder, self.clock, patience)
        self.outside = Outside(allow, self.notes.outside, self.stop_run)
        self.hosts: dict[str, Host] = {}  # the latest life of each
        self.replaced_hosts: list[Host] = []
        # The BullMQ that an application brings, for the record.
        self.scripts_origin = connection.scripts.origin
        # Set before any simulated worker is made, since they may then share a queue with it.
        self.has_application = False
        self.has_user_code = False  # then clocks, chance and I/O are replaced while it advances
        self.is_closed = False
        # Given a job and its attempts made, if the scenario has behaviors.
        self.inject: Callable[[JobTrace, int], Injection] | None = None
        self.injects_into_all = False  # even into the workers that `add_worker` makes
        # Each is entered while users' code may run.
        self.while_running: list[Callable[[], AbstractContextManager[object]]] = []
        self.while_advancing = ExitStack()  # what is entered here is left when `advance` returns
        self.on_close: list[Callable[[], None]] = []
        self.shared: dict[object, Any] = {}  # for what the hosts of one kind have in common
        self._latency = latency
        self._patience = patience
        self._progress = progress
        self._unnamed_workers: Counter[str] = Counter()
        self._is_running = False
        connection.round_trip = self._round_trip
        self.clock.advance = self._advance_for_simpy
        self.clock.as_user_code = self.as_user_code

    # These three are made on first use, so that a plain scenario pays nothing for them.

    @cached_property
    def loop(self) -> VirtualLoop:
        hooks = self._async_code_woke, self._async_code_blocked
        return VirtualLoop(self.clock, self.outside, *hooks)  # type: ignore[abstract]

    @cached_property
    def wires(self) -> Wires:
        if not isinstance(engine := self.connection.engine, MemoryEngine):
            raise InputError("a real Redis client needs the memory engine. Leave out `engine`.")
        engine.keyspace.seed = self.seed
        latency = _REAL_CLIENTS_LATENCY if self._latency is None else self._latency
        wires = Wires(engine, self.clock, self.recorder, self.notes, latency)
        wires.down_until = self.network.down_until
        wires.on_script = self.connection.count_script
        return wires

    @cached_property
    def _surroundings(self) -> Surroundings:
        return Surroundings(self.clock, self.seed, self.outside, self._patience)

    @property
    def loop_in_use(self) -> VirtualLoop | None:
        loop: VirtualLoop | None = vars(self).get("loop")
        return loop

    @property
    def has_more_to_do(self) -> bool:
        idle = self.wires.idling.idle_timers() if "wires" in vars(self) else 0
        return self.clock.pending > idle

    def allow(self, entry: str, *, moves_start: bool) -> None:
        """Add an entry to `allow` during the run.

        With `moves_start`, the date steps forward to the real present, where a server's own clock
        is. That is only done before the first job, whose timestamps would be left behind.
        """
        had_server = any(map(is_server, self.outside.allowed.entries))
        self.outside.add(entry)
        if moves_start and is_server(entry) and not had_server and not self.recorder.jobs:
            epoch = max(self.clock.epoch, real_present() - self.clock.now)
            self.clock.epoch = self.recorder.epoch = epoch
            self.connection.set_time(self.clock.now)

    # Hosts and faults

    def check_host_name(self, name: str) -> str:
        if name in self.hosts:
            raise InputError(f"there is already a worker named {name!r}. Choose another name.")
        return name

    def free_worker_name(self, queue: str, opts: Json) -> str:
        wanted = opts.get("name") or f"{queue}-worker"
        while True:
            self._unnamed_workers[wanted] += 1
            number = self._unnamed_workers[wanted]
            if (name := wanted if number == 1 else f"{wanted}-{number}") not in self.hosts:
                return name

    def note_fault(self, target: str, fault: str, until: int | None = None) -> None:
        """Call this just before the fault, which may change what housekeeping has to do."""
        self.notes.fault(target, fault, until)
        self.resume_housekeeping()

    def resume_housekeeping(self) -> None:
        if "wires" in vars(self):
            self.wires.idling.resume_all()

    def freeze(self, host: Host, until: int) -> None:
        self.note_fault(host.name, "freeze", until)
        host.freeze(until)
        if self.has_application:
            self.clock.at(until, self.resume_housekeeping)

    def replace_host(self, name: str) -> Host:
        self.replaced_hosts.append(self.hosts[name])
        self.hosts[name] = self.hosts[name].successor()
        return self.hosts[name]

    def cut_network(self, duration: int) -> None:
        self.network.cut(duration)
        self.note_fault("redis", "outage", self.network.reconnects_at)
        for host in self.hosts.values():
            if host.alive:
                host.lose_redis()
        if "wires" in vars(self):
            self.wires.cut(duration)

    def when_reachable(
        self, action: Callable[[int], object], on_rejection: Callable[[str], object]
    ) -> None:
        """Make a Queue's or FlowProducer's call, now or when the outage ends.

        `action` gets the time of sending. If the client gives up first, `on_rejection` gets its
        error message instead.
        """
        self._send(self.clock.now, action, on_rejection)

    def _send(
        self, sent_at: int, action: Callable[[int], object], on_rejection: Callable[[str], object]
    ) -> None:
        network = self.network
        if not network.is_down:
            action(sent_at)
        elif (deadline := network.gives_up_at(sent_at)) <= self.clock.now:
            on_rejection(GAVE_UP)
        else:
            again = partial(self._send, sent_at, action, on_rejection)
            self.clock.at(min(network.reconnects_at, deadline), again)

    # Jobs

    def find_job(self, reference: str, queue: str | None = None) -> JobTrace:
        """The one job that has, or had, this id or else this name."""
        selector = self.recorder.selector
        found = selector.select(reference, lambda job: queue in (None, job.queue.name))
        if not found:
            hint = selector.suggestion(reference)
            raise InputError(f"no job with the id or name {reference!r} has been added. {hint}")
        if len(found) > 1:
            raise InputError(
                f"{reference!r} fits {len(found):,} jobs, such as {found[0].key} and"
                f" {found[1].key}. Give an id, and the queue if the id is in several."
            )
        return found[0]

    def read_job(self, job: JobTrace) -> Job | None:
        return read_job(Job, self.connection.link(job.queue.name, job.queue.prefix), job.id)

    # Running

    def advance(self, horizon: float = inf, done: Callable[[], bool] | None = None) -> bool:
        """Run until nothing more can happen by `horizon`, or the guard stops the run.

        Returns True, at once, when `done()` holds.
        """
        if self.is_closed:
            raise InputError("this simulation is closed. Make a new one.")
        if self._is_running:
            raise InputError(
                "the simulation is already running, so a processor or a callback cannot run it."
                " To let time pass, use asyncio.sleep, env.timeout or sim.at."
            )
        clock, guard = self.clock, self.guard
        clock.is_stopping = False
        with deferring_ctrl_c(clock.stop), collecting_rarely(), ExitStack() as contexts:
            guard.reset()
            guard.has_horizon, self._is_running = horizon < inf, True
            contexts.callback(setattr, self, "_is_running", False)
            if self._progress:
                contexts.enter_context(showing_progress(self.connection))
            self._enter_surroundings(contexts)
            self.while_advancing = contexts
            is_done = clock.run(min(horizon, _END_OF_TIME), done, guard.has_horizon)
            if clock.pending and horizon == inf and not is_done and not clock.is_stopping:
                guard.verdict = "the next thing to happen is over 1,000 years away"
        for host in self.hosts.values() if self.has_application else ():
            host.after_advancing()
        return is_done

    def _advance_for_simpy(self, horizon: float, done: Callable[[], bool] | None) -> bool:
        """`env.run` gives no Result, so it raises if the run was stopped as endless."""
        is_done = self.advance(horizon, done)
        if not is_done and (verdict := self.guard.verdict):
            raise RuntimeError(f"the run seemed endless: {verdict}. If not, raise `patience`.")
        return is_done

    def as_user_code(self, step: Callable[[], object], is_counted: bool = True) -> None:
        """Run a user's callback, or a step of a user's SimPy process."""
        if is_counted:
            self.guard.code_woke()
        outer, self.recorder.generation = self.recorder.generation, 1
        try:
            step()
        finally:
            self.recorder.generation = outer
        if self.clock.take_blocked_time():
            raise InputError(
                "a callback or a SimPy process waited with time.sleep, or by watching the clock."
                " Use sim.at or env.timeout."
            )

    def stop_run(self, error: BaseException) -> NoReturn:
        """Raise this here, and again from the run in case it is caught."""
        self.clock.fail(error)
        raise error

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        with ExitStack() as contexts:
            contexts.callback(self.connection.engine.close)
            contexts.callback(self.outside.close)
            contexts.callback(self.clock.clear)
            # Users' code runs now only if it has tasks to cancel or clients to release.
            if self.loop_in_use is not None and (self.loop_in_use.has_tasks or self.on_close):
                self._enter_surroundings(contexts)
            if "wires" in vars(self):
                contexts.callback(self.wires.close)
            for listener in self.on_close:
                contexts.callback(listener)
            if self.loop_in_use is not None:
                contexts.callback(self.loop_in_use.close)
            for host in self.hosts.values():
                contexts.callback(host.shut_down)

    def _enter_surroundings(self, contexts: ExitStack) -> None:
        if self.has_user_code:
            contexts.enter_context(self._surroundings.in_place())
            contexts.enter_context(async_patches().applied(lambda: self.loop))
            for context in self.while_running:
                contexts.enter_context(context())

    async def _round_trip(self) -> None:
        network, sent_at = self.network, self.clock.now
        await asyncio.sleep(network.latency / 1000)  # even 0 lets other tasks run
        while network.is_down:
            deadline = network.gives_up_at(sent_at)
            if deadline <= self.clock.now:
                raise BullMQError(GAVE_UP)
            await asyncio.sleep((min(network.reconnects_at, deadline) - self.clock.now) / 1000)

    def _time_passed(self, time: int) -> None:
        self.connection.set_time(time)
        if self.guard.has_horizon:
            self.guard.note_progress()  # the run is getting nearer to its end

    def _async_code_woke(self, owner: Owner | None, generation: int) -> None:
        self.recorder.generation = generation
        if owner is None:
            return
        if generation and owner.name != APP:
            self.guard.processor_woke()
        else:
            self.guard.code_woke(_EFFORT_OF_AN_ASYNC_STEP, APP)

    def _async_code_blocked(self, owner: Owner | None, duration: int) -> None:
        if isinstance(owner, Host) and not self.is_closed:
            for host in owner.sharing_its_loop():
                self.freeze(host, self.clock.now + duration)
