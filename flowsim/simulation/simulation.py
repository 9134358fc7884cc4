"""Simulation, with which users build a run and step through it."""

import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import simpy
from pydantic import Field

from flowsim.client.connection import DEFAULT_PREFIX, Connection
from flowsim.client.flow_producer import FlowProducer, JobNode
from flowsim.client.job import Job
from flowsim.client.options import (
    FlowJob,
    FlowOptions,
    PositiveCount,
    Prefix,
    QueueName,
    QueueOptions,
    WorkerOptions,
)
from flowsim.client.queue import Queue
from flowsim.client.scripts import installed_scripts, node_scripts
from flowsim.hosts.model.attempt import Attempt
from flowsim.hosts.model.crew import Crew
from flowsim.hosts.model.processors import Processor, after_behaviors, processor_work
from flowsim.hosts.model.worker import new_worker
from flowsim.hosts.python.redis_clients import RedisClients
from flowsim.hosts.world import World
from flowsim.node.commands import NodeCommand, read_commands
from flowsim.patching.allowed import Allowed
from flowsim.record.format import APP, STATES, State
from flowsim.record.selector import could_mean
from flowsim.results.result import Result
from flowsim.simulation.handles import Worker
from flowsim.simulation.redis_faults import Loss, RedisFaults, lost_span
from flowsim.simulation.snapshot import result_of
from flowsim.store import open_engine
from flowsim.store.maxmemory import Policy, Size, size_in_bytes
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.markup import html_block, html_table, html_text
from flowsim.support.times import PositiveTime, Time, milliseconds, readable
from flowsim.support.validation import checked, suggest, validate
from flowsim.timing.chance import DEFAULT_SEED
from flowsim.timing.durations import Duration
from flowsim.timing.start import DEFAULT_START, Start, default_start, start_ms
from flowsim.timing.triggers import Moment

_MOST_QUEUES_SHOWN = 30

Seed = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Patience = Annotated[float, Field(gt=0)]
App = Callable[..., Awaitable[Any]]
Node = str | Path | list[str | Path] | tuple[str | Path, ...]


class Simulation:
    """A simulated Redis with BullMQ's scripts, a virtual clock, and the workers that you add.

    Time passes only in the `run` methods. `bullmq` is the path of a Node package to use,
    and `latency` is the time of a round trip to Redis. `patience` scales how long
    a run may go on without getting anywhere before it is stopped as endless. `app` is the
    `main` of an application, as for `run_app`. `node` is a Node application's script or its
    `[NAME=]COMMAND`, or a list of those. `allow` lists the real servers, as HOST:PORT, that your
    code may use. `start` is the ISO date or time at which the clock starts, in UTC unless it has a
    zone. By default that is the real present if a server is allowed, or else the last midnight UTC
    for an application, or else 2010-01-01.
    """

    @checked
    def __init__(
        self,
        *,
        seed: Seed | None = None,
        engine: str = "memory",
        bullmq: str | Path | None = None,
        latency: Time | None = None,
        patience: Patience = 1,
        progress: bool = True,
        app: App | None = None,
        node: Node = (),
        allow: Sequence[Allowed] = (),
        start: Start | None = None,
    ) -> None:
        commands = read_commands([node] if isinstance(node, str | Path) else node)
        has_application = app is not None or bool(commands)
        if has_application and (engine not in ("memory", "fakeredis") or bullmq is not None):
            raise InputError(
                "an application runs on the memory engine, with the scripts of its own client."
                " Leave out `engine` and `bullmq`."
            )
        scripts = installed_scripts() if bullmq is None else node_scripts(Path(bullmq))
        if scripts.played_by and engine != "memory":
            raise InputError(f"{scripts.origin} runs on the memory engine. Leave out `engine`.")
        store = open_engine("memory" if has_application else engine)
        start = start or DEFAULT_START.get()
        self._has_default_start = start is None
        epoch = start_ms(start or default_start(has_application, allow))
        connection = Connection(store, scripts, DEFAULT_SEED.get() if seed is None else seed, epoch)
        round_trip = None if latency is None else milliseconds(latency)
        self.world = World(connection, round_trip, patience, progress, allow)
        self.world.service(RedisClients)
        self.flow_producer = FlowProducer(connection, DEFAULT_PREFIX, Job)
        if app is not None:
            self._host_application(app)
        if commands:
            self._host_node(commands, patience)

    def _host_node(self, commands: list[NodeCommand], patience: float) -> None:
        from flowsim.node.host import NodeHost

        for command in commands:
            host = NodeHost(self.world, command, patience)
            self.world.add_host(host)
            self.world.clock.after(0, host.start)

    def _host_application(self, main: App) -> None:
        from flowsim.hosts.python.application import Application
        from flowsim.hosts.python.workers import AppWorkers

        wanted = inspect.signature(main).parameters.get("simulation")
        if wanted and wanted.default is wanted.empty:
            main = partial(main, simulation=self)
        application = Application(self.world.service(AppWorkers), main)
        self.world.add_host(application)
        self.world.expect_user_code()
        self.world.clock.after(0, application.start)

    def __repr__(self) -> str:
        jobs, workers = len(self.world.recorder.jobs), len(self.world.hosts.keys() - {APP})
        return f"<Simulation at {readable(self.now)}: {jobs:,} jobs, {workers:,} workers>"

    def _repr_html_(self) -> str:
        rows_of_workers = (row for host in self.world.hosts.values() for row in host.rows())
        workers = Counter(row.queue_key for row in rows_of_workers if row.stopped_at is None)
        queues = list(self.world.recorder.queues.values())[:_MOST_QUEUES_SHOWN]
        states = [state for state in STATES if any(q.counts[state] for q in queues)]
        rows = [[q.name, workers[q.qualified_name], *(q.counts[s] for s in states)] for q in queues]
        title = html_text("p", repr(self).strip("<>"))
        return html_block(title, html_table(["queue", "workers", *states], rows))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel async processors that are still waiting, end Node processes, free the engine."""
        self.world.close()

    @property
    def now(self) -> int:
        """Virtual milliseconds since the start."""
        return self.world.clock.now

    @property
    def env(self) -> simpy.Environment:
        """SimPy's environment, for your own processes and resources. It counts milliseconds."""
        self.world.expect_user_code()
        return self.world.clock.env

    # Setting up and looking

    @checked
    def allow(self, address: Allowed) -> None:
        """Allow one more real server, such as one whose port is only known once it has started.

        If no `start` was given and no job has been added yet, the date steps to the real present.
        """
        self.world.allow(address, moves_start=self._has_default_start)

    def add_flow(self, flow: FlowJob, opts: FlowOptions | None = None) -> JobNode[Job]:
        """Short for `flow_producer.add`."""
        with collecting_rarely():
            return self.flow_producer.add(flow, opts)

    def add_worker(
        self,
        queue: str,
        processor: Processor | None = None,
        opts: WorkerOptions | None = None,
        *,
        duration: Duration = 0,
        name: str | None = None,
    ) -> Worker:
        """Start a worker. Each job takes `duration`, and then the processor is called.

        Without a processor, jobs complete with None.
        """
        queue = validate(QueueName, queue, "queue")
        name = validate(str | None, name, "name")
        valid_opts = validate(WorkerOptions, {} if opts is None else opts, "opts")
        duration = validate(Duration, duration, "duration")
        work = Attempt.complete if processor is None else processor_work(processor)
        if duration:
            work = partial(Attempt.after, duration=duration, then=work)
        if self.world.service(Crew).follows_behaviors:
            work = after_behaviors(self.world, work)
        if processor is not None:
            self.world.expect_user_code()
        worker = new_worker(self.world, name, queue, valid_opts, work)
        if valid_opts.get("autorun", True):
            worker.start()
        return Worker(self.world, worker.name)

    @checked
    def worker(self, name: str) -> Worker:
        if name not in self.world.hosts:
            raise InputError(f"no worker is named {name!r}. {suggest(name, self.world.hosts)}")
        return Worker(self.world, name)

    @checked
    def queue(
        self, name: QueueName, opts: QueueOptions | None = None, *, prefix: Prefix = DEFAULT_PREFIX
    ) -> Queue[Job]:
        """BullMQ's Queue. As there, its `defaultJobOptions` do not reach the jobs of a flow."""
        link = self.world.connection.link(name, (opts or {}).get("prefix", prefix))
        return Queue(link, Job, opts)

    @checked
    def job(self, reference: str, queue: str | None = None) -> Job:
        """The job with this id, or else with this name, read afresh."""
        job = self.world.read_job(self.world.find_job(reference, queue))
        if job is None:
            raise InputError(f"job {reference!r} has been removed. The result has its history.")
        return job

    def result(self) -> Result:
        """The Result of what has happened so far."""
        with collecting_rarely():
            return result_of(self.world)

    @checked
    def worker_of(self, job: str, queue: str | None = None) -> Worker:
        """The worker that last started this job."""
        name = self.world.find_job(job, queue).worker
        if name is None:
            raise InputError(f"no worker has started job {job!r} yet. Run until it is active.")
        return Worker(self.world, name)

    # Faults, and acting later

    @checked
    def outage(self, duration: PositiveTime) -> None:
        """Make Redis unreachable for workers. Its keys go on expiring."""
        self.world.cut_network(milliseconds(duration))

    @checked
    def restart_redis(self, duration: PositiveTime, lose: Loss = 0) -> None:
        """Kill Redis, and start it again after this time.

        It loses its scripts, and the writes of the span `lose` before now, or with "all" its data.
        """
        self.world.service(RedisFaults).restart(milliseconds(duration), lost_span(lose))

    @checked
    def failover(self, duration: PositiveTime, lose: Time = 0) -> None:
        """Promote a replica that lacks the writes of the span `lose` before now.

        Open connections stay on the old primary, now read-only, and are dropped after `duration`.
        """
        self.world.service(RedisFaults).fail_over(milliseconds(duration), milliseconds(lose))

    @checked
    def limit_memory(self, size: Size, policy: Policy = "noeviction") -> None:
        """Set Redis's `maxmemory`, such as "4mb", and its `maxmemory-policy`. 0 lifts the limit."""
        self.world.service(RedisFaults).limit_memory(size_in_bytes(size), policy)

    def keep_writes(self) -> None:
        """Keep every command, so that `lose` works however long the run has been by then."""
        self.world.service(RedisFaults).keep_writes()

    @checked
    def evict(self, job: str, queue: QueueName | None = None) -> None:
        """Delete a job behind BullMQ's back, as Redis does when it runs out of memory."""
        trace = self.world.find_job(job, queue)
        command, base = self.world.connection.engine.command, trace.queue.base
        if trace.state in ("waiting", "active"):
            command("LREM", base + ("wait" if trace.state == "waiting" else "active"), 0, trace.id)
        elif trace.state is not None:
            command("ZREM", base + trace.state, trace.id)
        command("DEL", trace.key)
        self.world.recorder.absorb_foreign(self.now, "eviction")

    @checked
    def at(self, time: Time, action: Callable[[], object]) -> None:
        """Call `action()` at this time, counted from the start."""
        self.world.clock.at(self._not_past(time), self._users(action))

    @checked
    def every(self, period: PositiveTime, action: Callable[[], object]) -> None:
        """Call `action()` after each period. This alone does not keep the run going."""
        self.world.clock.every(milliseconds(period), self._users(action, is_counted=False))

    @checked
    def when(
        self,
        job: str,
        becomes: Moment,
        action: Callable[[], object],
        *,
        parent: str | None = None,
        queue: str | None = None,
        nth: PositiveCount = 1,
        after: Time = 0,
    ) -> None:
        """Call `action()` once, the `nth` time that a job enters a state, or `after` that.

        `job` and `parent` are globs for an id or a name.
        """
        call, delay = self._users(action), milliseconds(after)
        self.world.triggers.add(lambda _: call(), becomes, job, parent, queue, nth, delay)

    def _users(self, action: Callable[[], object], is_counted: bool = True) -> Callable[[], None]:
        self.world.expect_user_code()
        return partial(self.world.as_user_code, action, is_counted)

    def _not_past(self, time: Time) -> int:
        if (when := milliseconds(time)) < self.now:
            raise InputError(f"it is already {self.now} ms, which is after {when} ms.")
        return when

    # Running

    def run(self) -> Result:
        """Run until nothing more can happen."""
        self.world.advance()
        return self.result()

    @checked
    def run_until(self, time: Time) -> None:
        """Run up to and including this time, counted from the start."""
        horizon = self._not_past(time)
        self.world.advance(horizon)
        if not self.world.guard.verdict:
            self.world.clock.move_to(horizon)

    @checked
    def run_for(self, duration: Time) -> None:
        self.run_until(self.now + milliseconds(duration))

    @checked
    def run_until_state(
        self, job: str, state: Literal[State, "removed"], queue: str | None = None
    ) -> None:
        """Run until a job, given by id, name or glob, is in this state or passes through it.

        Raises AssertionError if the run ends first.
        """
        world, recorder = self.world, self.world.recorder
        seen = len(recorder.transitions)

        def fits(index: int) -> bool:
            trace = recorder.jobs[index]
            return could_mean(job, trace.id, trace.name) and queue in (None, trace.queue.name)

        def reached() -> bool:
            nonlocal seen
            new, seen = recorder.transitions[seen:], len(recorder.transitions)
            return any(row[3] == state and fits(row[1]) for row in new)

        named = recorder.selector.select(job, lambda trace: fits(trace.index))
        if any(trace.state == state for trace in named):
            return
        if not world.advance(done=reached):
            last_state = world.find_job(job, queue).state
            raise AssertionError(
                f"job {job!r} never became {state}: it is {last_state}, and"
                f" {world.guard.verdict or 'nothing more can happen'}."
            )
