"""What the hosts of one simulation share, and the loop that moves it on."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from math import inf
from typing import Final, NoReturn, TypeVar, cast

from flowsim.client.codec import Json
from flowsim.client.connection import Connection
from flowsim.client.job import Job
from flowsim.client.job_fields import read_job
from flowsim.hosts.attempts import Attempts
from flowsim.hosts.host import Host
from flowsim.hosts.run_progress import showing_progress
from flowsim.hosts.waits import Waits
from flowsim.hosts.wire import Wires
from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.outside import Outside
from flowsim.patching.owners import Owner
from flowsim.patching.surroundings import Surroundings
from flowsim.record.format import APP, REDIS
from flowsim.record.traces import JobTrace
from flowsim.store.memory import MemoryEngine
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock
from flowsim.timing.guard import Guard
from flowsim.timing.interrupts import deferring_ctrl_c
from flowsim.timing.outages import GAVE_UP, Network
from flowsim.timing.start import is_server, real_present
from flowsim.timing.triggers import Triggers

_END_OF_TIME = 10 * LONGEST
# The default latency of real clients, in milliseconds. With none, users' tests that assert that
# more than a delay has passed would fail.
_REAL_CLIENTS_LATENCY = 1
_EFFORT_OF_AN_ASYNC_STEP = 3


class Service:
    """State that the hosts of one kind share. `World.service` makes one of each class."""

    def __init__(self, world: "World") -> None:
        self.world = world

    def patches(self) -> AbstractContextManager[object]:
        """A context that is entered whenever users' Python code may run."""
        return nullcontext()

    def close(self) -> None:
        """Release what it holds. This is called after the hosts have shut down."""


S = TypeVar("S", bound=Service)


class World:
    """The clock, the store and the record of one simulation, with its hosts.

    Nothing outside this class assigns to it. Its attributes are fixed when it is built, and its
    properties follow from the hosts that have been added.
    """

    def __init__(
        self,
        connection: Connection,
        latency: int | None,
        patience: float,
        progress: bool,
        allow: Sequence[str],
    ) -> None:
        self.seed: Final = connection.seed
        self.connection: Final = connection
        self.recorder: Final = connection.recorder
        self.notes: Final = connection.notes
        self.clock: Final = Clock(
            connection.epoch, self._time_passed, self._advance_for_simpy, self.as_user_code
        )
        self.network: Final = Network(self.clock, latency or 0)
        self.triggers: Final = Triggers(self.clock, self.recorder)
        self.guard: Final = Guard(self.recorder, self.clock, patience)
        self.attempts: Final = Attempts(self.clock, self.notes, self.guard, self.triggers)
        self.waits: Final = Waits(self.clock, self.recorder, self.triggers)
        self.outside: Final = Outside(allow, self.clock, self.notes, patience)
        self._hosts: dict[str, Host] = {}
        self.hosts: Final[Mapping[str, Host]] = self._hosts  # the latest life of each, by name
        self._replaced_hosts: list[Host] = []
        self._services: dict[type[Service], Service] = {}
        self._loop: VirtualLoop | None = None
        self._wires: Wires | None = None
        self._latency = latency
        self._progress = progress
        self._unnamed_workers: Counter[str] = Counter()
        self._has_real_clients = False
        self._has_user_code = False
        self._is_running = False
        self._is_closed = False
        self._patched: ExitStack | None = None  # the patches that are in force now
        connection.round_trip = self.network.round_trip

    # What is made on first use, so that a plain scenario pays nothing for it

    @property
    def loop(self) -> VirtualLoop:
        if self._loop is None:
            self._loop = self._surroundings.loop
        return self._loop

    @property
    def loop_in_use(self) -> VirtualLoop | None:
        return self._loop

    @property
    def wires(self) -> Wires:
        if self._wires is None:
            if not isinstance(engine := self.connection.engine, MemoryEngine):
                raise InputError("a real Redis client needs the memory engine. Leave out `engine`.")
            engine.keyspace.seed = self.seed
            latency = _REAL_CLIENTS_LATENCY if self._latency is None else self._latency
            self._wires = Wires(
                engine,
                self.clock,
                self.connection,
                self.network,
                latency,
                self._has_simulated_workers,
            )
        return self._wires

    @property
    def wires_in_use(self) -> Wires | None:
        return self._wires

    @cached_property
    def _surroundings(self) -> Surroundings:
        hooks = self._async_code_woke, self._async_code_blocked
        return Surroundings(self.clock, self.seed, self.outside, *hooks)

    def service(self, kind: type[S]) -> S:
        """This simulation's instance of a Service class."""
        if kind not in self._services:
            self.add_service(kind(self))
        return cast(S, self._services[kind])

    def add_service(self, service: Service) -> None:
        """Take charge of a Service that needs more than the world to be made."""
        self._services[type(service)] = service
        if self._patched is not None:
            self._patched.enter_context(service.patches())

    # Users' code

    def expect_user_code(self) -> None:
        """From the next advance on, replace Python's clocks, chance and I/O while the run moves."""
        self._has_user_code = True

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

    # Hosts

    @property
    def all_lives(self) -> list[Host]:
        """Every host there has been, with those that a restart has replaced first."""
        return [*self._replaced_hosts, *self._hosts.values()]

    @property
    def has_real_clients(self) -> bool:
        """Whether a real BullMQ client takes part, which sees all that is in the store."""
        return self._has_real_clients

    def _has_simulated_workers(self) -> bool:
        return any(host.alive and not host.is_real_client for host in self._hosts.values())

    def add_host(self, host: Host) -> None:
        """Register a host under its name. An earlier host of that name becomes a past life."""
        if host.name in self._hosts:
            self._replaced_hosts.append(self._hosts[host.name])
        self._hosts[host.name] = host
        self._has_real_clients = self._has_real_clients or host.is_real_client

    def replace_host(self, name: str) -> Host:
        """Register and return the next life of a host, not yet started."""
        self.add_host(self._hosts[name].successor())
        return self._hosts[name]

    def check_host_name(self, name: str) -> str:
        if name in self._hosts:
            raise InputError(f"there is already a worker named {name!r}. Choose another name.")
        return name

    def free_worker_name(self, queue: str, opts: Json) -> str:
        wanted = opts.get("name") or f"{queue}-worker"
        while True:
            self._unnamed_workers[wanted] += 1
            number = self._unnamed_workers[wanted]
            name = wanted if number == 1 else f"{wanted}-{number}"
            if name not in self._hosts:
                return name

    # Faults

    def note_fault(self, target: str, fault: str, until: int | None = None) -> None:
        """Record a fault that is about to strike, and wake the housekeeping that it may affect."""
        self.notes.fault(target, fault, until)
        self.resume_housekeeping()

    def resume_housekeeping(self) -> None:
        if self._wires is not None:
            self._wires.idling.resume_all()

    def freeze(self, host: Host, until: int) -> None:
        self.note_fault(host.name, "freeze", until)
        host.freeze(until)
        if self.has_real_clients:
            self.clock.at(until, self.resume_housekeeping)

    def cut_network(self, duration: int, fault: str = "outage") -> None:
        self.network.cut(duration)
        self.notes.fault(REDIS, fault, self.network.down_until, self.network.reconnects_at)
        self.resume_housekeeping()
        for host in self._hosts.values():
            if host.alive:
                host.lose_redis()
        if self._wires is not None:
            self._wires.cut()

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
        if self._wires is not None and (end := self._wires.server.paused_until):
            again = partial(self._send, sent_at, action, on_rejection)
            self.clock.at(max(end - self.clock.epoch, self.clock.now + 1), again)
        elif not network.is_down:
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

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    @property
    def has_more_to_do(self) -> bool:
        idle = 0 if self._wires is None else self._wires.idling.idle_timers()
        return self.clock.pending > idle

    def advance(self, horizon: float = inf, done: Callable[[], bool] | None = None) -> bool:
        """Run until nothing more can happen by `horizon`, or the guard stops the run.

        Returns True, at once, when `done()` holds.
        """
        if self._is_closed:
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
            self._apply_patches(contexts)
            is_done = clock.run(min(horizon, _END_OF_TIME), done, guard.has_horizon)
            if clock.pending and horizon == inf and not is_done and not clock.is_stopping:
                guard.verdict = "the next thing to happen is over 1,000 years away"
        if self.has_real_clients:
            for host in self._hosts.values():
                host.after_advancing()
        return is_done

    def _advance_for_simpy(self, horizon: float, done: Callable[[], bool] | None) -> bool:
        """`advance` for `env.run`, which has no Result, and so raises if the run seems endless."""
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
        if self._is_closed:
            return
        self._is_closed = True
        with ExitStack() as contexts:  # so the last callback is the first to be called
            contexts.callback(self.connection.engine.close)
            contexts.callback(self.clock.clear)
            if self._loop is not None:  # users' code may run, as its tasks are cancelled
                self._apply_patches(contexts)
            if self._wires is not None:
                contexts.callback(self._wires.close)
            for service in self._services.values():
                contexts.callback(service.close)
            if self._loop is not None:
                contexts.callback(self._loop.close)
            for host in self._hosts.values():
                contexts.callback(host.shut_down)

    def _apply_patches(self, contexts: ExitStack) -> None:
        if not self._has_user_code:
            return
        contexts.enter_context(self._surroundings.in_place())
        self._loop = self._surroundings.loop
        services, self._patched = list(self._services.values()), contexts
        contexts.callback(setattr, self, "_patched", None)
        for service in services:
            contexts.enter_context(service.patches())

    def _time_passed(self, time: int) -> None:
        self.connection.set_time(time)
        self.recorder.absorb_expiries(time)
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
        if isinstance(owner, Host) and not self._is_closed:
            self.notes.busy(owner.name, self.clock.now + duration)
            for host in owner.sharing_its_loop():
                self.freeze(host, self.clock.now + duration)
