"""Runs one variation, and says whether and how it went wrong."""

import inspect
import os
import traceback
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.hosts.waits import Point
from flowsim.record.format import APP, EXIT, Record
from flowsim.results.expectations import unmet_expectations
from flowsim.results.folding import stem
from flowsim.results.result import Result
from flowsim.results.why.failed_jobs import STALLED
from flowsim.scenario.running import finished
from flowsim.search.candidates import Candidates, Faults
from flowsim.search.faults import Variation, with_faults
from flowsim.simulation.simulation import Simulation
from flowsim.studies.setup import Setup
from flowsim.support.errors import APP_RAISED, InputError
from flowsim.support.flat import flatten, unflatten
from flowsim.timing.start import start_text

FAILED_EXIT = ("exit",)  # the rule that a Node command breaks by failing

_DEADLINES = ("within", "latency")
_RUNNABLE = ("waiting", "prioritized", "delayed", "active")
# How Redis clients, in Python and in Node, say that they have lost the server.
_LOST_REDIS = ("ConnectionError", "ECONNREFUSED", "Connection is closed", "max retries per request")


class Breach(NamedTuple):
    """A rule that a run broke: a part of `expect`, an assertion, or the user's check."""

    rule: tuple[str, ...]
    message: str


class Cause(NamedTuple):
    """Runs that go wrong with equal causes are taken to show one bug."""

    broke: tuple[str, ...]
    outcome: str
    finding: tuple[str, ...]


class Verdict(NamedTuple):
    outcome: str
    end_time: int | None
    cause: Cause | None = None
    problem: str | None = None
    # The application ended before the fault had played out, so the run shows nothing.
    is_inconclusive: bool = False
    # If they were asked for: a digest of what happened, and the faults that could come next.
    state: int = 0
    further: Faults | None = None


class Trial(NamedTuple):
    verdict: Verdict
    result: Result | None  # None if an error stopped the run
    points: Sequence[Point]
    producers: Sequence[str]  # the hosts that are whole applications
    blind_spots: Sequence[str]  # sentences about the places where no fault could be put
    start: str


@dataclass
class Trials:
    """Calling it tries a variation of the scenario. It can be sent to other processes."""

    scenario: Json
    setup: Setup
    is_node: bool
    candidates: Candidates | None = None  # if given, each verdict lists further faults

    def __reduce__(self) -> tuple[object, ...]:
        return _received, (self._flat, self.setup, self.is_node, self.candidates)

    @cached_property
    def _flat(self) -> Json:
        return flatten(self.scenario)

    def __call__(self, variation: Variation) -> Verdict:
        trial = self.run(self.scenario, variation, lists_points=self.candidates is not None)
        verdict, result = trial.verdict, trial.result
        if self.candidates is None or result is None or verdict.cause or verdict.is_inconclusive:
            return verdict
        done = variation.faults[-1]
        further = self.candidates.after(done, result.record, trial.points, trial.producers)
        return verdict._replace(state=_digest(trial.points), further=further)

    def run(self, scenario: Json, variation: Variation, lists_points: bool = False) -> Trial:
        varied = faulty_scenario(scenario, variation)
        with self.setup.fresh(), ExitStack() as contexts:
            if self.is_node:  # or its output would be shown once for each run
                nowhere = contexts.enter_context(open(os.devnull, "w", encoding="utf-8"))
                contexts.enter_context(redirect_stdout(nowhere))
                contexts.enter_context(redirect_stderr(nowhere))
            simulation = self.setup.stage(varied)
            world = simulation.world
            points = world.waits.list_points() if lists_points else []
            producers = [name for name, host in world.hosts.items() if host.is_application]
            verdict, result = self._judge(simulation, varied, variation)
            blind_spots, start = list(world.waits.blind_spots), start_text(world.clock.epoch)
            return Trial(verdict, result, points, producers, blind_spots, start)

    def _judge(
        self, simulation: Simulation, scenario: Json, variation: Variation
    ) -> tuple[Verdict, Result | None]:
        try:
            result = finished(simulation, scenario)
        except Exception as error:
            is_assertion = isinstance(error, AssertionError | ExceptionGroup)
            if not is_assertion and APP_RAISED not in getattr(error, "__notes__", ()):
                raise
            name = type(error).__name__
            reasons = [job.payload for job in simulation.world.recorder.jobs]
            if not is_assertion and _is_excused(name, variation, reasons):
                return Verdict("stopped", None, is_inconclusive=True), None
            place, message = _place_and_message(error)
            what = "an assertion failed" if is_assertion else f"the application raised {name}"
            cause = Cause(("assertion", place), "stopped", ())
            return Verdict("stopped", None, cause, f"{what}: {message}"), None
        record, ending = result.record, (result.outcome, result.end_time)
        breach = self._unmet(result, scenario, variation)
        if breach is None and self.setup.check is not None:
            breach = failed_check(self.setup.check, result)
        if record.failed_exits and "expect" not in scenario:
            failure, reasons = record.failed_exits[0], [job.failed_reason for job in record.jobs]
            if _is_excused(failure, variation, reasons):
                return Verdict(*ending, is_inconclusive=True), result
            breach = Breach(FAILED_EXIT, _exit_in_short(failure))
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
        is_at_limit = variation.faults and any(job.failed_reason == STALLED for job in record.jobs)
        if is_at_limit and record.outcome != "stuck":
            expect = {}
        for unmet in unmet_expectations(expect, result.history, True):
            return Breach(unmet.clause, unmet.message)
        return None


def _received(flat: Json, setup: Setup, is_node: bool, candidates: Candidates | None) -> Trials:
    return Trials(unflatten(flat), setup, is_node, candidates)


def faulty_scenario(scenario: Json, variation: Variation) -> Json:
    """That a job which is made slow enough misses a deadline is no find."""
    varied = with_faults(scenario, variation)
    if (expect := varied.get("expect")) and any(fault.is_slow for fault in variation.faults):
        varied["expect"] = {key: expect[key] for key in expect if key not in _DEADLINES}
    return varied


def failed_check(check: Callable[[Result], object], result: Result) -> Breach | None:
    """A check fails by returning false or by raising AssertionError."""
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
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    for note in getattr(error, "__notes__", ()):
        if note.startswith("    at "):  # a frame of a Node application, whose messages have lines
            return note.strip(), " ".join(str(error).split())
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.name}:{frame.lineno}", str(error).partition("\n")[0] or frame.line or ""


def _is_excused(error: str, variation: Variation, reasons: Sequence[str | None]) -> bool:
    """A correct application may give up if it loses a connection, or if a job stalls too often."""
    if "ECONNRESET" in error and any(fault.resets_a_socket for fault in variation.faults):
        return True
    if any(fault.kind == "outage" for fault in variation.faults):
        return any(words in error for words in _LOST_REDIS) or STALLED in reasons
    return bool(variation.faults) and STALLED in reasons


def _exit_in_short(failure: str) -> str:
    ending, _, output = failure.partition(". Its output ends:\n")
    errors = (line.strip() for line in output.splitlines() if "Error" in line.partition(":")[0])
    return ": ".join(
        [ending, *[line for line in errors if not line.startswith(("at ", "thr"))][:1]]
    )


def _was_cut_short(record: Record) -> bool:
    """Whether an application ended by itself, and left jobs that its workers would have run."""
    if not any(row.target == APP or row.call == EXIT for row in record.calls):
        return False
    served = {worker.queue_key for worker in record.workers}
    running = {worker.queue_key for worker in record.workers if worker.stopped_at is None}
    left = served - running
    return any(job.state in _RUNNABLE and job.queue_key in left for job in record.jobs)


def _finding(result: Result) -> tuple[str, ...]:
    """The first cause's kind, and the names of its job and of that job's parent."""
    causes = [finding for finding in result.explain().found if finding.roots]
    if not causes:
        return ()
    jobs, index = result.record.jobs, next(iter(causes[0].jobs))
    assert isinstance(index, int)
    job = jobs[index]
    # A job's own failure or refusal is the same under any parent.
    parent = (
        jobs[job.parent].name if job.parent is not None and causes[0].kind == "failed-child" else ""
    )
    return causes[0].kind, stem(job.name), stem(parent)


def _digest(points: Sequence[Point]) -> int:
    """Equal for runs in which jobs went through the same states and lines equally often."""
    counts = Counter((point.job.index, point.moment, point.wait or ()) for point in points)
    return zlib.crc32(repr(sorted(counts.items())).encode())
