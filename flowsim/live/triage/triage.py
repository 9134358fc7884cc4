"""`flowsim.explain`, which triages a live Redis, and the `Triage` that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, get_args

from flowsim.client.codec import Json, to_json
from flowsim.client.options import Prefix
from flowsim.live.health import Health
from flowsim.live.live_queues import LiveQueue, LiveQueues
from flowsim.live.live_server import reading
from flowsim.live.reader import JobReader
from flowsim.live.translation import counted
from flowsim.live.triage.ancestry import Ancestry
from flowsim.live.triage.blockers import Blockers
from flowsim.live.triage.dead_schedulers import Schedulers
from flowsim.live.triage.diagnoses import Diagnoses
from flowsim.live.triage.holdups import Holdups
from flowsim.live.triage.problem import Problem, Status
from flowsim.live.triage.remedies import try_remedy
from flowsim.live.triage.scope import Scope
from flowsim.live.triage.server_state import server_problems, stale_replica
from flowsim.live.triage.stuck import Stuck
from flowsim.results.result import Result
from flowsim.results.why.wording import paragraphs_html, paragraphs_text
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped, html_block, html_table, text_table
from flowsim.support.times import Time, readable
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from pandas import DataFrame

_FIELDS = (
    *("name", "opts", "timestamp", "processedOn", "finishedOn", "atm", "attemptsMade"),
    *("failedReason", "defa", "parent", "parentKey"),
)
_STATES = ("waiting-children", "delayed", "waiting", "prioritized", "active", "completed", "failed")
_MOST_PROBLEMS = 20
_MOST_QUEUES = 30


def explain(
    url: str,
    *,
    hung_after: Time | None = None,
    queue: str | Sequence[str] = (),
    prefix: str | None = None,
    ignore: str | Sequence[str] = (),
    progress: bool = True,
) -> "Triage":
    """Find what is stuck on a live Redis, and why. Nothing is written to it.

    A job is hung once it has been active for `hung_after`. By default that is ten times the
    longest recent run of its name, or an hour if there are too few runs to tell.

    `queue`, `prefix` and `ignore` choose the queues to report on, by names or globs. A job in
    another queue is still reported if it holds up a parent in a chosen one.
    """
    if not isinstance(url, str) or "://" not in url:
        raise InputError("explain takes a Redis URL. For a scenario, use run(scenario).explain().")
    limit = None if hung_after is None else validate(Time, hung_after, "hung_after")
    prefix = None if prefix is None else validate(Prefix, prefix, "prefix")
    scope = Scope(_patterns(queue, "queue"), prefix, _patterns(ignore, "ignore"))
    with reading(url, progress) as server:
        queues, health = LiveQueues(server), {}
        scope.check(queues.found, server.label)
        with server.showing(len(queues.found), "queues read") as advance:
            for each in queues.found:
                health[each] = Health(each, limit)
                advance(1)
        if stale := stale_replica(server):
            stuck, problems = 0, [stale]
            for unjudged in health.values():
                unjudged.trouble = None
        else:
            stuck, problems = _find(JobReader(server, queues, _FIELDS), health, scope)
        rows = [_queue_row(health[each]) for each in health if each in scope]
        return Triage(url, server.label, server.now(), stuck, server.unknown, problems, rows)


def _patterns(given: object, name: str) -> list[str]:
    listed = list(given) if isinstance(given, list | tuple) else [given]
    return [validate(str, each, name) for each in listed]


def _find(
    reader: JobReader, health: dict[LiveQueue, Health], scope: Scope
) -> tuple[int, list[Problem]]:
    """The number of stuck flows, and all findings in the order of the report."""
    schedulers = Schedulers(queue for queue in health if queue in scope)
    blockers = Blockers(reader, health)
    found = blockers.find()
    ancestry = Ancestry(reader, blockers.parents, blockers.listed_by)
    ancestry.climb({blocker.job: blocker.parent for blocker in found})
    if not scope.is_everything:
        found = [b for b in found if any(job.queue in scope for job in ancestry.lineage(b.job))]
    stuck = Stuck(reader, ancestry, Diagnoses(ancestry, health, blockers.lost_parents), found)
    healthy = (each for each in health.values() if each.queue in scope and not each.trouble)
    others = [problem for each in healthy for problem in Holdups(reader, ancestry, each).find()]
    others.sort(key=lambda problem: -problem.jobs)
    problems = [*stuck.problems, *schedulers.dead(), *others]
    problems.sort(key=lambda problem: get_args(Status).index(problem.status))
    # Trouble with the server may explain the rest, so it comes first.
    return stuck.flows, [*server_problems(reader.server), *problems]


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

    @property
    def needs_action(self) -> bool:
        """Whether anything is stuck, be it a flow, a scheduler or Redis, or that is unknown."""
        return any(problem.status in ("stuck", "unknown") for problem in self._problems)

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

        The report then says how that ended, or that the copy does not have the problem. The server
        is read again, and is not written to.
        """
        if not 1 <= number <= len(self._problems):
            count = len(self._problems)
            raise InputError(f"there is no finding {number}, since the triage has {count:,}.")
        problem = self._problems[number - 1]
        remedy, result, mismatch = try_remedy(self._url, problem)
        # A lost child that was added again leaves the run `lost`, though every job completes.
        is_mended = result.outcome == "lost" and all(
            flow.state == "completed" for flow in result.history.flows
        )
        causes = [] if is_mended else [f.message for f in result.explain().found if f.roots]
        self._trials[number] = {
            "root": problem.roots[0].id,
            "remedy": remedy,
            "outcome": "completed" if is_mended else result.outcome,
            "causes_left": causes,
            "reproduced": mismatch is None,
            "mismatch": mismatch,
        }
        return result

    def to_json(self) -> str:
        findings = [
            vars(problem)
            | {"roots": [root._asdict() for root in problem.roots]}
            | {"tried": self._trials.get(number)}
            for number, problem in enumerate(self._problems, 1)
        ]
        header = {"server": self.server, "time": self.time, "stuck": self.stuck}
        header["needs_action"] = self.needs_action
        return to_json(
            {**header, "findings": findings, "queues": self._queues, "unknown": self.unknown}
        )

    def __repr__(self) -> str:
        text = paragraphs_text(self._paragraphs(), "   ")
        return f"{text}\n\n{text_table(*self._table())}" if self._queues else text

    def _repr_html_(self) -> str:
        return html_block(paragraphs_html(self._paragraphs()), html_table(*self._table()))

    def _verdict(self) -> str:
        if self.stuck:
            return f"{counted(self.stuck, 'flow')} cannot finish"
        if any(problem.status == "unknown" for problem in self._problems):
            return "what is stuck is unknown"
        if self.needs_action:
            return "no flow is stuck, but something else is"
        return "nothing stuck was found" + (" in what could be read" if self.unknown else "")

    def _paragraphs(self) -> list[list[str]]:
        opening = f"In {counted(len(self._queues), 'queue')} on {self.server}, {self._verdict()}."
        if not self._queues and not self._problems:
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
        size = f": {counted(problem.jobs, 'job')}" if problem.jobs else ""
        size += f" in {counted(problem.flows, 'flow')}" if problem.flows else ""
        if problem.oldest_age is not None:
            size += f", the oldest added {readable(problem.oldest_age)} ago"
        lines = [f"{number}. {status} ({problem.kind}){size}.", problem.message]
        lines += [f"Chain: {problem.chain}"] if problem.chain else []
        for queue in dict.fromkeys(root.queue for root in problem.roots):
            ids = (clipped(root.id) for root in problem.roots if root.queue == queue)
            lines.append(f"Roots in '{clipped(queue)}': {', '.join(ids)}")
        lines.append(f"Remedy: {problem.remedy}")
        if (trial := self._trials.get(number)) and trial["mismatch"]:
            lines.append(
                f"The copy of '{clipped(trial['root'])}' does not reproduce the problem:"
                f" {trial['mismatch']}. So it cannot show whether the remedy works."
            )
        elif trial:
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
