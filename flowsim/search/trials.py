"""Runs one variation, and says whether and how it went wrong."""

import inspect
import os
import re
import signal
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from flowsim.client.codec import Json
from flowsim.hosts.waits import Point
from flowsim.hosts.watched_calls import Watching
from flowsim.hosts.world import World
from flowsim.record.format import APP, EXIT, CallRow, ImposedFailureRow, Record
from flowsim.results.expectations import unmet_expectations
from flowsim.results.folding import stem
from flowsim.results.result import Result
from flowsim.scenario.running import finished
from flowsim.search.candidates import Candidates, Faults
from flowsim.search.faults import Variation, with_faults
from flowsim.simulation.simulation import Simulation
from flowsim.studies.setup import Setup
from flowsim.support.errors import APP_RAISED, InputError
from flowsim.support.flat import flatten, unflatten
from flowsim.support.times import readable, start_text

FAILED_EXIT = ("exit",)  # the rule that a Node command breaks by failing

_RUNNABLE = ("waiting", "prioritized", "delayed", "active")
# The line with which Node begins an uncaught error, such as "TypeError [CODE]: message".
_UNCAUGHT_ERROR = re.compile(r"^ *([\w.]*Error\b(?: \[\w+\])?(?::.*)?)$", re.MULTILINE)


class Breach(NamedTuple):
    """A rule that a run broke: a part of `expect`, an assertion, or the user's check."""

    rule: tuple[str, ...]
    message: str


class Cause(NamedTuple):
    """How a run went wrong. Runs with equal causes are taken to show the same bug."""

    broke: tuple[str, ...]  # the rule of the Breach
    outcome: str
    finding: tuple[str, ...]


class Verdict(NamedTuple):
    """What a search keeps of a run. `cause` is None unless the run went wrong."""

    outcome: str
    end_time: int | None
    cause: Cause | None = None
    problem: str | None = None
    # The application ended before the fault had played out, so the run shows nothing.
    is_inconclusive: bool = False
    cut_short_by: str | None = None  # what ended the run when more might have happened
    missed_its_fault: bool = False  # it never came to the code at which a fault was to hit
    # For choosing pairs of faults: a digest of what happened, and the faults that could come next.
    state: int = 0
    further: Faults | None = None


class Trial(NamedTuple):
    """A run's verdict, with the parts that are too large to send between processes."""

    verdict: Verdict
    result: Result | None  # None if an error stopped the run
    points: Sequence[Point]
    applications: Sequence[str]  # the hosts that are whole processes
    blind_spots: Sequence[str]  # the places where no fault could be put
    start: str
    shared: Sequence[str]  # the real servers and programs that it used


@dataclass
class Trials:
    """Runs and judges variations of a scenario. It is the function that worker processes call."""

    scenario: Json
    setup: Setup
    is_node: bool
    candidates: Candidates | None = None  # if given, each verdict lists further faults
    by_name: bool = False  # whether faults find their jobs by name, and not by id
    # Whether the user has said which applications are services, so that none is a script.
    declares_services: ClassVar[bool] = False

    def __reduce__(self) -> tuple[object, ...]:
        # A deep flow would overflow pickle's stack, so the scenario is sent flattened.
        return _received, (self._flat, self.setup, self.is_node, self.candidates, self.by_name)

    @cached_property
    def _flat(self) -> Json:
        return flatten(self.scenario)

    @property
    def has_code(self) -> bool:
        """Whether a run could depend on more than the scenario."""
        return self.setup.has_code or self.is_node

    def __call__(self, variation: Variation) -> Verdict:
        trial = self.run(self.scenario, variation, lists_points=self.candidates is not None)
        verdict, result = trial.verdict, trial.result
        if self.candidates is None or result is None or verdict.cause or verdict.is_inconclusive:
            return verdict
        done = variation.faults[-1]
        further = self.candidates.after(done, result.record, trial.points)
        return verdict._replace(state=_digest(trial.points), further=further)

    def run(self, scenario: Json, variation: Variation, lists_points: bool = False) -> Trial:
        varied = with_faults(scenario, variation)
        with self.setup.fresh(), ExitStack() as contexts:
            if self.is_node:  # otherwise its output would be printed once for each run
                nowhere = contexts.enter_context(open(os.devnull, "w", encoding="utf-8"))
                contexts.enter_context(redirect_stdout(nowhere))
                contexts.enter_context(redirect_stderr(nowhere))
            simulation = self.stage(varied)
            world = simulation.world
            points = world.waits.list_points() if lists_points else []
            if lists_points and self.setup.has_code:
                world.service(Watching)
            verdict, result = self._judge(simulation, varied, variation)
        if verdict.cause is None and result is not None:
            verdict = verdict._replace(
                cut_short_by=self.cut_short_by(world, result.record, varied),
                missed_its_fault=len(variation.faults) == 1 and bool(world.triggers.unreached),
            )
        applications = [name for name, host in world.hosts.items() if host.is_application]
        blind_spots, start = list(world.waits.blind_spots), start_text(world.clock.epoch)
        shared = list(world.notes.outside)
        return Trial(verdict, result, points, applications, blind_spots, start, shared)

    def stage(self, scenario: Json) -> Simulation:
        return self.setup.stage(scenario)

    def play(self, simulation: Simulation, scenario: Json) -> Result:
        return finished(simulation, scenario)

    def broken_in_code(self, scenario: Json) -> Breach | None:
        """Returns a failure that the last run reported without raising it, as a test's run does."""
        return None

    def cut_short_by(self, world: World, record: Record, scenario: Json) -> str | None:
        if world.guard.polled_in_vain is not None:
            return "timers kept firing until `patience` ran out. Say when to stop, with --until"
        if record.outcome == "unfinished" and "until" not in scenario:
            return (record.stop_reason or "").removesuffix(".")
        return None

    def _judge(
        self, simulation: Simulation, scenario: Json, variation: Variation
    ) -> tuple[Verdict, Result | None]:
        try:
            result = self.play(simulation, scenario)
        except Exception as error:
            leaves = _leaves(error)
            is_assertion = any(isinstance(each, AssertionError) for each in leaves)
            notes = [note for each in (error, *leaves) for note in getattr(each, "__notes__", ())]
            if not is_assertion and APP_RAISED not in notes:
                raise
            name, imposed = type(leaves[0]).__name__, simulation.world.recorder.imposed.rows
            is_excused = _hit_stall_limit(variation, imposed) or _is_from_outage(error, variation)
            if is_excused and not is_assertion:
                return Verdict("stopped", None, is_inconclusive=True), None
            place, message = _place_and_message(error)
            what = "an assertion failed" if is_assertion else f"the application raised {name}"
            cause = Cause(("assertion", place), "stopped", ())
            return Verdict("stopped", None, cause, f"{what}: {message or place}"), None
        record, ending = result.record, (result.outcome, result.end_time)
        breach = self.broken_in_code(scenario) or self._unmet(result, scenario, variation)
        if breach is None and self.setup.check is not None:
            breach = failed_check(self.setup.check, result)
        exited = next((row for row in record.calls if row.call == EXIT and row.error), None)
        if any(fault.kind == "shutdown" for fault in variation.faults):
            exited = None  # it may give any status on SIGTERM, and is started again
        if exited and any(fault.may_end_its_process for fault in variation.faults):
            return Verdict(*ending, is_inconclusive=True), result
        if exited and "expect" not in scenario:
            if _hit_stall_limit(variation, record.imposed_failures):
                return Verdict(*ending, is_inconclusive=True), result
            breach = Breach(FAILED_EXIT, _exit_in_short(exited))
        elif breach is not None and variation.faults and _was_cut_short(record):
            return Verdict(*ending, is_inconclusive=True), result
        if breach is None:
            return Verdict(*ending), result
        cause = Cause(breach.rule, result.outcome, _finding(result))
        return Verdict(*ending, cause, breach.message), result

    def _unmet(self, result: Result, scenario: Json, variation: Variation) -> Breach | None:
        # A check takes the place of the default, but not of the scenario's own `expect`.
        if "expect" not in scenario and self.setup.check is not None:
            return None
        expect, record = scenario.get("expect", {}), result.record
        # BullMQ is right to fail a job that stalls too often, so long as no flow then sticks.
        if _hit_stall_limit(variation, record.imposed_failures) and record.outcome != "stuck":
            expect = {}
        for unmet in unmet_expectations(expect, result.history, True):
            if expect or unmet.clause != ("calls",):  # a failed exit is judged apart
                return Breach(unmet.clause, unmet.message)
        return None


def _received(flat: Json, *fields: Any) -> Trials:
    return Trials(unflatten(flat), *fields)


def failed_check(check: Callable[[Result], object], result: Result) -> Breach | None:
    """Calls the user's check, which fails by returning false or by raising AssertionError."""
    try:
        passed = check(result)
    except AssertionError as error:
        place, message = _place_and_message(error)
        return Breach(("check", place), f"the check failed: {message}")
    if inspect.iscoroutine(passed):
        passed.close()
        raise InputError("`check` returned a coroutine. Make it a plain function.")
    return None if passed is None or passed else Breach(("check",), "the check returned false")


def _place_and_message(error: BaseException) -> tuple[str, str]:
    """Where in the user's code an error was raised, and its message on one line."""
    leaves, whole = _leaves(error), error
    error = next((each for each in leaves if isinstance(each, AssertionError)), leaves[0])
    if place := getattr(error, "flowsim_place", None):  # in Node, whose messages span lines
        return place, " ".join(str(error).split())
    frame = traceback.extract_tb(error.__traceback__ or whole.__traceback__)[-1]
    return f"{frame.name}:{frame.lineno}", str(error).partition("\n")[0] or frame.line or ""


def _leaves(error: BaseException) -> list[BaseException]:
    """The errors in an ExceptionGroup, or else the error itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


# A correct application may give up in the next two cases, so its error is then no find.


def _hit_stall_limit(variation: Variation, imposed: Sequence[ImposedFailureRow]) -> bool:
    """Whether the search's faults made BullMQ fail a job for stalling too often."""
    return bool(variation.faults) and any(row.cause == "stalled" for row in imposed)


def _is_from_outage(error: Exception, variation: Variation) -> bool:
    """Whether a Python application raised because the search took Redis down."""
    from redis.exceptions import ConnectionError as RedisConnectionError
    from redis.exceptions import ResponseError

    lost = ConnectionError | RedisConnectionError | ResponseError
    return variation.hits_redis and all(isinstance(each, lost) for each in _leaves(error))


def _exit_in_short(exited: CallRow) -> str:
    """How a Node command ended, with the uncaught error from its output if there is one."""
    killed_by = next((each.name for each in signal.Signals if each == -exited.result), None)
    how = f"was ended by {killed_by}" if killed_by else f"exited with status {exited.result}"
    ending = f"{exited.target} {how} at {readable(exited.time)}"
    uncaught = _UNCAUGHT_ERROR.search(exited.error or "")
    return f"{ending}: {uncaught[1]}" if uncaught else ending


def _was_cut_short(record: Record) -> bool:
    """Whether an application ended by itself, and left jobs that its workers would have run."""
    if not any(row.target == APP or row.call == EXIT for row in record.calls):
        return False
    served = {worker.queue_key for worker in record.workers}
    running = {worker.queue_key for worker in record.workers if worker.stopped_at is None}
    left = served - running
    return any(job.state in _RUNNABLE and job.queue_key in left for job in record.jobs)


def _finding(result: Result) -> tuple[str, ...]:
    """What `explain` blames first: the finding's kind, and the names of its job and the parent."""
    cause = next((finding for finding in result.explain().found if finding.roots), None)
    if cause is None:
        return ()
    jobs, index = result.record.jobs, next(iter(cause.jobs), None)
    if not isinstance(index, int):
        return (cause.kind,)
    job = jobs[index]
    # Only a failed child is a different bug under another parent.
    if cause.kind == "failed-child" and job.parent is not None:
        return cause.kind, stem(job.name), stem(jobs[job.parent].name)
    return cause.kind, stem(job.name)


def _digest(points: Sequence[Point]) -> int:
    """A hash that is equal for runs whose jobs passed the same states and lines equally often."""
    counts = Counter((p.job.index if p.job else -1, p.moment, p.wait or ()) for p in points)
    return zlib.crc32(repr(sorted(counts.items())).encode())
