"""`flowsim.explain`, which triages a live Redis, and the `Triage` that it returns."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from textwrap import fill
from typing import TYPE_CHECKING

from flowsim.client.codec import Json, to_json
from flowsim.live.health import Health
from flowsim.live.live_queues import LiveQueues
from flowsim.live.live_server import reading
from flowsim.live.reader import JobReader
from flowsim.live.translation import counted
from flowsim.live.triage.blockers import Blockers
from flowsim.live.triage.holdups import Holdups
from flowsim.live.triage.problem import Problem
from flowsim.live.triage.remedies import try_remedy
from flowsim.live.triage.stuck import Ancestry, Stuck
from flowsim.results.result import Result
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped, html_block, html_table, html_text, text_table
from flowsim.support.times import Time, readable
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from pandas import DataFrame

_FIELDS = (
    *("name", "opts", "timestamp", "processedOn", "atm", "attemptsMade"),
    *("failedReason", "defa", "parent", "parentKey", "pb"),
)
_STATES = ("waiting-children", "delayed", "waiting", "prioritized", "active", "completed", "failed")
_MOST_PROBLEMS = 20
_MOST_QUEUES = 30
_UNBROKEN: Json = {"break_on_hyphens": False, "break_long_words": False}  # so that ids stay whole


def explain(url: str, *, hung_after: Time | None = None, progress: bool = True) -> "Triage":
    """Find what is stuck on a live Redis, and why. Nothing is written to it.

    A job is hung once it has been active for `hung_after`. By default that is ten times the
    longest recent run of its name, or an hour if there are too few runs to tell.
    """
    if not isinstance(url, str) or "://" not in url:
        raise InputError("explain takes a Redis URL. For a scenario, use run(scenario).explain().")
    limit = None if hung_after is None else validate(Time, hung_after, "hung_after")
    with reading(url, progress) as server:
        queues, health = LiveQueues(server), {}
        with server.showing(len(queues.found), "queues read") as advance:
            for queue in queues.found:
                health[queue] = Health(queue, limit)
                advance(1)
        reader = JobReader(server, queues, _FIELDS)
        blockers = Blockers(reader, health)
        found = blockers.find()
        ancestry = Ancestry(reader, blockers.parents)
        stuck = Stuck(reader, ancestry, health, found)
        healthy = (each for each in health.values() if not each.trouble)
        waits = [problem for each in healthy for problem in Holdups(reader, ancestry, each).find()]
        waits.sort(key=lambda problem: (problem.status != "warning", -problem.jobs))
        rows = list(map(_queue_row, health.values()))
        problems = [*stuck.problems, *waits]
        return Triage(url, server.label, server.now(), stuck.flows, server.unknown, problems, rows)


def _queue_row(health: Health) -> Json:
    workers = "seen" if health.has_worker or health.worked_lately else "not seen"
    return {
        "prefix": health.queue.prefix,
        "queue": health.queue.name,
        "workers": "none" if health.trouble in ("no worker", "dead worker") else workers,
        "connected": health.queue.connected,
        "paused": health.look.is_paused,
        **{state: health.look.counts[state] for state in _STATES},
    }


@dataclass(repr=False, eq=False)
class Triage:
    """What is stuck on a server, worst first, and then what only waits."""

    _url: str
    server: str
    time: int  # when it was read, in milliseconds since 1970
    stuck: int  # the number of flows that cannot finish
    unknown: list[str]  # what could not be learned, and why
    _problems: list[Problem]
    _queues: list[Json]
    _trials: dict[int, Json] = field(default_factory=dict)

    @cached_property
    def findings(self) -> "DataFrame":
        """A row for each cause, numbered from 1 as in the report."""
        import pandas as pd

        columns = [each.name for each in fields(Problem)]
        numbers = pd.RangeIndex(1, len(self._problems) + 1)
        frame = pd.DataFrame(map(vars, self._problems), index=numbers, columns=columns)
        frame["until"] = pd.to_datetime(frame["until"].astype("Int64"), unit="ms", utc=True)
        return frame.astype(dict.fromkeys(["jobs", "flows", "oldest_age"], "Int64"))

    @cached_property
    def queues(self) -> "DataFrame":
        """A row for each queue, with its number of jobs in each state."""
        import pandas as pd

        columns = ["prefix", "queue", "workers", "connected", "paused", *_STATES]
        return pd.DataFrame(self._queues, columns=columns).astype({"connected": "Int64"})

    def try_remedy(self, number: int = 1) -> Result:
        """Copy the oldest flow of this finding, apply the remedy to the copy, and simulate it.

        The report then says how that ended. The server is read again, and is not written to.
        """
        if not 1 <= number <= len(self._problems):
            count = len(self._problems)
            raise InputError(f"there is no finding {number}, since the triage has {count:,}.")
        problem = self._problems[number - 1]
        remedy, result = try_remedy(self._url, problem)
        causes = [finding.message for finding in result.explain().found if finding.roots]
        trial = {"root": problem.roots[0].id, "remedy": remedy, "outcome": result.outcome}
        self._trials[number] = {**trial, "causes_left": causes}
        return result

    def to_json(self) -> str:
        findings = [
            vars(problem)
            | {"roots": [root._asdict() for root in problem.roots]}
            | {"tried": self._trials.get(number)}
            for number, problem in enumerate(self._problems, 1)
        ]
        header = {"server": self.server, "time": self.time, "stuck": self.stuck}
        return to_json(
            {**header, "findings": findings, "queues": self._queues, "unknown": self.unknown}
        )

    def __repr__(self) -> str:
        def wrapped(line: str, indent: str) -> str:
            return fill(line, 100, initial_indent=indent, subsequent_indent=indent, **_UNBROKEN)

        parts = [
            "\n".join([wrapped(first, ""), *(wrapped(line, "   ") for line in rest)])
            for first, *rest in self._paragraphs()
        ]
        if self._queues:
            parts.append(text_table(*self._table()))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        parts = [
            html_text("p", first) + f"<ul>{''.join(html_text('li', line) for line in rest)}</ul>"
            for first, *rest in self._paragraphs()
        ]
        return html_block(*parts, html_table(*self._table()))

    def _paragraphs(self) -> list[list[str]]:
        verdict = (
            f"{counted(self.stuck, 'flow')} cannot finish" if self.stuck else "nothing is stuck"
        )
        opening = f"In {counted(len(self._queues), 'queue')} on {self.server}, {verdict}."
        if not self._queues:
            opening = f"No BullMQ queue was found on {self.server}. Check the URL's database."
        paragraphs = [[opening]]
        paragraphs += (self._lines(n) for n in range(1, len(self._problems) + 1)[:_MOST_PROBLEMS])
        if (more := len(self._problems) - _MOST_PROBLEMS) > 0:
            paragraphs.append([f"--json and `findings` have {more:,} more findings."])
        if self.unknown:
            paragraphs.append(["Could not learn:", *self.unknown])
        return paragraphs

    def _lines(self, number: int) -> list[str]:
        problem = self._problems[number - 1]
        status = problem.status.capitalize()
        if problem.until is not None:
            status += f" until {datetime.fromtimestamp(problem.until / 1000, UTC):%F %T} UTC"
        size = counted(problem.jobs, "job")
        size += f" in {counted(problem.flows, 'flow')}" if problem.flows else ""
        if problem.oldest_age is not None:
            size += f", the oldest added {readable(problem.oldest_age)} ago"
        lines = [f"{number}. {status} ({problem.kind}): {size}.", problem.message]
        lines += [f"Chain: {problem.chain}"] if problem.chain else []
        for queue in dict.fromkeys(root.queue for root in problem.roots):
            ids = (clipped(root.id) for root in problem.roots if root.queue == queue)
            lines.append(f"Roots in '{clipped(queue)}': {', '.join(ids)}")
        lines.append(f"Remedy: {problem.remedy}")
        if trial := self._trials.get(number):
            tried = f"Tried on a copy of '{clipped(trial['root'])}': after {trial['remedy']},"
            ending = f"the outcome is {trial['outcome']}."
            lines.append(" ".join([tried, ending, *trial["causes_left"][:3]]))
        return lines

    def _table(self) -> tuple[list[str], list[list[str]]]:
        """The heading and rows of the table of queues, those with most unfinished jobs first."""
        queues = sorted(self._queues, key=lambda row: -sum(row[state] for state in _STATES[:-2]))
        rows = [
            [
                clipped(row["prefix"], 30),
                clipped(row["queue"], 40) + (" (paused)" if row["paused"] else ""),
                f"{row['connected']:,}" if row["connected"] else row["workers"],
                *(f"{row[state]:,}" for state in _STATES),
            ]
            for row in queues[:_MOST_QUEUES]
        ]
        if len(queues) > _MOST_QUEUES:
            rows.append(["", f"{len(queues) - _MOST_QUEUES:,} more", *[""] * (len(_STATES) + 1)])
        return ["prefix", "queue", "workers", *_STATES], rows
