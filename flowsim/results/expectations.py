"""Compares a run with what was expected of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from math import inf
from typing import Any, NamedTuple

import orjson

from flowsim.record.format import JobRow
from flowsim.record.selector import Selector
from flowsim.results.flows import Flow
from flowsim.results.history import History
from flowsim.results.percentiles import percentile
from flowsim.results.why.wasted_work import repeated_jobs
from flowsim.support.flat import Json
from flowsim.support.globs import glob
from flowsim.support.markup import clipped
from flowsim.support.passwords import without_passwords
from flowsim.support.times import readable

NOT_STUCK = ["completed", "failed"]

_PERCENTILES = {f"p{n}": n / 100 for n in (50, 75, 90, 95, 99)} | {"p999": 0.999, "max": 1}


class Unmet(NamedTuple):
    """An expectation that the run did not meet, and a few of the jobs that show it."""

    clause: tuple[str, ...]  # its key in `expect`, and for `jobs` the key under that
    message: str
    jobs: Sequence[int] = ()


def unmet_expectations(expect: Json, history: History, as_test: bool = False) -> list[Unmet]:
    """Checks a run against `expect`.

    With `as_test`, an endless run fails too. So does a stuck or lost run, or a failed application,
    if nothing is expected.
    """
    record, unmet = history.record, list(_Judge(expect, history).unmet())
    if as_test and record.endless:
        unmet.insert(0, Unmet(("outcome",), f"the run should end. {record.stop_reason}"))
    if as_test and not expect:
        if record.outcome == "stuck":
            unmet.append(Unmet(("outcome",), "no flow should end stuck, but the outcome is stuck"))
        elif record.outcome == "lost":
            unmet.append(Unmet(("outcome",), "no job should be lost, but the outcome is lost"))
        for failure in record.failed_exits:
            unmet.append(Unmet(("calls",), f"no application should fail, but {failure}"))
    return unmet


def only_clause(expect: Json, clause: tuple[str, ...]) -> Json:
    """The part of `expect` that an `Unmet.clause` names."""
    if clause[0] == "jobs":
        return {"jobs": {clause[1]: expect["jobs"][clause[1]]}}
    return {key: value for key, value in expect.items() if key == clause[0]}


def _shown(value: object) -> str:
    return clipped(orjson.dumps(value, repr, orjson.OPT_NON_STR_KEYS).decode(), 300)


def _same(wanted: Any, found: Any) -> bool:
    """Equality as in JSON, where true is not 1."""
    if isinstance(wanted, dict) and isinstance(found, dict):
        return wanted.keys() == found.keys() and all(_same(wanted[k], found[k]) for k in wanted)
    if isinstance(wanted, list) and isinstance(found, list):
        return len(wanted) == len(found) and all(map(_same, wanted, found))
    return isinstance(wanted, bool) == isinstance(found, bool) and bool(wanted == found)


def _time_to_complete(flow: Flow) -> float:
    return flow.latency if flow.state == "completed" and flow.latency is not None else inf


def _field(job: JobRow, name: str) -> Any:
    if name == "returnValue":
        return orjson.loads(job.return_json or "null")
    fields = {"attemptsMade": job.attempts_made, "failedReason": job.failed_reason}
    return fields.get(name, job.state)


class _Judge:
    """Checks expectations, with a `_check_KEY` method for each key of `expect`."""

    def __init__(self, expect: Json, history: History) -> None:
        self._expect = expect
        self._history = history
        self._record = history.record
        self._jobs = history.jobs
        self._find = history.selector.positions

    def unmet(self) -> Iterator[Unmet]:
        for key, wanted in self._expect.items():
            yield from getattr(self, f"_check_{key}")(wanted)

    @cached_property
    def _calls(self) -> dict[tuple[str, str | None], list[int]]:
        """The positions of the calls of each method: on each target, and on any (None)."""
        calls: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for position, row in enumerate(self._record.calls):
            calls[row.call, row.target].append(position)
            calls[row.call, None].append(position)
        return calls

    def _check_outcome(self, wanted: str | list[str]) -> Iterator[Unmet]:
        allowed, outcome = [wanted] if isinstance(wanted, str) else wanted, self._record.outcome
        if outcome not in allowed:
            yield Unmet(
                ("outcome",), f"the outcome should be {' or '.join(allowed)}, but is {outcome}"
            )

    def _check_within(self, deadline: int) -> Iterator[Unmet]:
        should = f"the run should end within {readable(deadline)}"
        if self._record.outcome in ("unfinished", "stuck"):
            yield Unmet(("within",), f"{should}, but it is {self._record.outcome}")
        elif self._record.end_time > deadline:
            yield Unmet(("within",), f"{should}, but it ended at {self._record.end_time:,} ms")

    def _check_latency(self, expected: Json | list[Json]) -> Iterator[Unmet]:
        flows, jobs = self._history.flows, self._jobs
        selector = Selector(flows, lambda flow: (jobs[flow.job].id, flow.name))
        for bounds in expected if isinstance(expected, list) else [expected]:
            reference = bounds.get("of")
            which = "flows" if reference is None else f"flows {reference!r}"
            chosen = flows if reference is None else selector.select(reference)
            for key in filter(_PERCENTILES.__contains__, bounds):
                if problem := self._too_slow(chosen, _PERCENTILES[key], bounds[key]):
                    should = f"the {key} latency of {which} should be at most"
                    slowest = sorted(chosen, key=_time_to_complete, reverse=True)[:3]
                    message = f"{should} {readable(bounds[key])}, but {problem}"
                    yield Unmet(("latency", key), message, [flow.job for flow in slowest])

    def _too_slow(self, flows: Sequence[Flow], share: float, bound: int) -> str | None:
        """Says how a percentile of these flows' latencies misses its bound, if it does.

        A flow that did not complete is late, unless the run ended while it still had time.
        """
        end = self._record.end_time
        judged = [flow for flow in flows if flow.state != "open" or end - flow.added_at >= bound]
        if not judged:
            return "none had finished" if flows else "none was added"
        times = sorted(map(_time_to_complete, judged))
        if (found := percentile(times, share)) == inf:
            return f"{times.count(inf):,} of {len(times):,} did not complete"
        return f"it is {found:,} ms" if found > bound else None

    def _check_jobs(self, expected: Json) -> Iterator[Unmet]:
        for reference, fields in expected.items():
            if not (found := self._find(reference)):
                yield Unmet(("jobs", reference, "missing"), f"no job {reference!r} was added")
            for name, wanted in ({"state": fields} if isinstance(fields, str) else fields).items():
                if name == "failedReason" and isinstance(wanted, str):
                    wanted = without_passwords(wanted)  # as the record has it
                if wrong := [i for i in found if not _same(wanted, _field(self._jobs[i], name))]:
                    job = self._jobs[wrong[0]]
                    others = f" (and {len(wrong) - 1:,} more differ)" if len(wrong) > 1 else ""
                    message = (
                        f"{name} of job {job.id!r} should be {_shown(wanted)},"
                        f" but is {_shown(_field(job, name))}{others}"
                    )
                    yield Unmet(("jobs", reference, name), message, wrong[:3])

    def _check_order(self, references: list[str]) -> Iterator[Unmet]:
        rows, groups = self._record.transitions, []
        for reference in references:
            finishes = {index: self._history.last_finish(index) for index in self._find(reference)}
            if not finishes:
                yield Unmet(("order", "missing"), f"no job {reference!r} was added")
            elif never := [index for index in finishes if finishes[index] is None]:
                message = f"job {self._jobs[never[0]].id!r} should finish, but never did"
                yield Unmet(("order", "never"), message, never[:3])
            else:
                groups.append((reference, [position or 0 for position in finishes.values()]))
        for (first, earlier), (second, later) in pairwise(groups):
            if max(earlier) >= min(later):
                late, early = rows[max(earlier)], rows[min(later)]
                message = (
                    f"{first!r} should finish before {second!r}, but finished after it"
                    f" (at {late[0]:,} ms against {early[0]:,} ms)"
                )
                yield Unmet(("order",), message, [late[1], early[1]])

    def _check_counts(self, expected: dict[str, int]) -> Iterator[Unmet]:
        counts = Counter(job.state for job in self._jobs)
        for state, wanted in expected.items():
            if counts[state] != wanted:
                yield Unmet(
                    ("counts",), f"{wanted:,} jobs should be {state}, but {counts[state]:,} are"
                )

    def _check_calls(self, expected: list[Json]) -> Iterator[Unmet]:
        for wanted in expected:
            target = wanted.get("target")
            made = self._calls.get((wanted["call"], target or None), [])
            if target and (others := {self._jobs[i].id for i in self._find(target)} - {target}):
                by_job = (self._calls.get((wanted["call"], job_id), ()) for job_id in others)
                made = sorted(chain(made, *by_job))
            call = f"{target + '.' if target else ''}{wanted['call']}()"
            if len(made) < wanted.get("nth", 1):
                yield Unmet(
                    ("calls", "missing"), f"{call} was called {len(made)} times, which is too few"
                )
                continue
            row = self._record.calls[made[wanted.get("nth", 0) - 1]]
            found = f"gave {_shown(row.result)}" if row.error is None else f"failed: {row.error}"
            if "error" in wanted:
                if row.error is None or not glob(wanted["error"])(row.error):
                    yield Unmet(
                        ("calls",), f"{call} should fail with {wanted['error']!r}, but {found}"
                    )
            elif row.error is not None or not _same(wanted.get("result", row.result), row.result):
                should = f"give {_shown(wanted['result'])}" if "result" in wanted else "succeed"
                yield Unmet(("calls",), f"{call} should {should}, but {found}")

    def _check_repeats(self, most: int) -> Iterator[Unmet]:
        repeated = list(repeated_jobs(self._history))
        yield from self._at_most(most, repeated, "repeats", "run again after a stall")

    def _check_leftovers(self, most: int) -> Iterator[Unmet]:
        left = [index for index, job in enumerate(self._jobs) if job.state != "removed"]
        yield from self._at_most(most, left, "leftovers", "be left in Redis")

    def _at_most(self, most: int, jobs: list[int], key: str, what: str) -> Iterator[Unmet]:
        if len(jobs) > most:
            limit = f"at most {most:,} jobs" if most else "no job"
            first = self._history.name(jobs[0])
            message = f"{limit} should {what}, but that is so of {len(jobs):,}, such as {first}"
            yield Unmet((key,), message, jobs[:3])
