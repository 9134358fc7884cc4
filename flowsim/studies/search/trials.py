"""Runs one variation, and says whether and how it went wrong."""

import inspect
import traceback
from dataclasses import dataclass
from typing import NamedTuple

from flowsim.client.codec import Json
from flowsim.errors import APP_RAISED, InputError
from flowsim.flat import unflatten
from flowsim.results.expectations import unmet_expectations
from flowsim.results.folding import stem
from flowsim.results.result import Result
from flowsim.scenario.running import finished
from flowsim.studies.search.variations import Variation, varied
from flowsim.studies.setup import Setup

_DEADLINES = ("within", "latency")


class Way(NamedTuple):
    """How a run went wrong. Two runs with one Way have one cause."""

    broke: tuple[str, ...]  # the part of `expect`, or the assertion or check
    outcome: str
    finding: tuple[str, ...]


class Verdict(NamedTuple):
    outcome: str
    end_time: int | None
    way: Way | None = None
    problem: str | None = None


@dataclass(frozen=True)
class Trials:
    flat_scenario: Json
    setup: Setup

    def __call__(self, variation: Variation) -> Verdict:
        scenario = varied(unflatten(self.flat_scenario), variation)
        is_slowed = any(fault.kind == "duration" for fault in variation.faults)
        if is_slowed and (expect := scenario.get("expect")):
            # That a job which is made slow enough misses a deadline is no find.
            scenario["expect"] = {key: expect[key] for key in expect if key not in _DEADLINES}
        return self.run(scenario)[0]

    def run(self, scenario: Json) -> tuple[Verdict, Result | None]:
        with self.setup.fresh():
            return self._judge(scenario)

    def _judge(self, scenario: Json) -> tuple[Verdict, Result | None]:
        simulation, check = self.setup.stage(scenario), self.setup.check
        try:
            result = finished(simulation, scenario)
        except Exception as error:
            if APP_RAISED in getattr(error, "__notes__", ()):
                what = f"the application raised {type(error).__name__}"
            elif isinstance(error, AssertionError | ExceptionGroup):
                what = "an assertion failed"
            else:
                raise
            place, problem = _assertion(error)
            way = Way(("assertion", place), "stopped", ())
            return Verdict("stopped", None, way, f"{what}: {problem}"), None
        broken = None
        # A check takes the place of the default, but not of the scenario's own `expect`.
        if "expect" in scenario or check is None:
            for unmet in unmet_expectations(scenario.get("expect", {}), result.history, True)[:1]:
                broken = unmet.clause, unmet.message
        if broken is None and check is not None:
            try:
                passed = check(result)
                if inspect.iscoroutine(passed):
                    passed.close()
                    raise InputError("`check` returned a coroutine. Make it a plain function.")
                if passed is not None and not passed:
                    broken = ("check",), "the check returned false"
            except AssertionError as error:
                place, problem = _assertion(error)
                broken = ("check", place), f"the check failed: {problem}"
        if broken is None:
            return Verdict(result.outcome, result.end_time), result
        way = Way(broken[0], result.outcome, _finding(result))
        return Verdict(result.outcome, result.end_time, way, broken[1]), result


def _assertion(error: BaseException) -> tuple[str, str]:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{frame.name}:{frame.lineno}", str(error).partition("\n")[0] or frame.line or ""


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
