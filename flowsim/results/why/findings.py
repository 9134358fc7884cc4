"""Collects what was found, so that many jobs with one cause make one finding."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from flowsim.record.format import SignalRow
from flowsim.results.history import History, Stint
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.wording import chain, listed, quoted, sentences

_MOST_ERRORS = 4

# `finders.py` says how to add one.
Kind = Literal[
    # Why a flow is stuck or failed
    "failed-child",
    "failed-again",
    "failure",
    "stalled-too-often",
    "no-worker",
    "lazy-failure",
    "paused-queue",
    "workers-stopped",
    "queue-full",
    "crashed-worker",
    "hung-processor",
    "other-parent",
    "circular-wait",
    "lost-child",
    "never-released",
    "resource-wait",
    "unknown-cause",
    # What stopped or vanished
    "lost-job",
    "stopped-fetching",
    "late-start",
    "never-settled",
    "dead-scheduler",
    "doubled-scheduler",
    "ignored-upsert",
    "stranded-by-close",
    "worker-error",
    # Redis's own faults
    "rolled-back",
    "denied-write",
    "full-memory",
    "evicted-key",
    # Mistakes in a processor
    "moved-without-error",
    "error-without-move",
    "pending-sibling",
    "wrong-token",
    "move-not-awaited",
    "work-not-awaited",
    "delay-in-the-past",
    "finished-by-hand",
    "blocked-event-loop",
    # Mistakes in options
    "parent-without-prefix",
    "added-twice",
    "unused-defaults",
    "ignored-option",
    "unknown-backoff",
    "lock-not-renewed",
    "no-limiter",
    "overtaken",
    "kept-past-age",
    # What BullMQ did silently
    "removed-on-fail",
    "cleared-children",
    "dropped-add",
    "not-deduplicated",
    "work-after-failure",
    "ran-twice",
    "leftovers",
    # Limits of a real deployment
    "slow-removal",
    "too-deep",
    "socket-timeout",
]

# What happened, and the remedy.
Advice = tuple[str, str]


@dataclass
class Finding:
    """One thing that went wrong, for all the jobs that it happened to."""

    kind: str
    message: str  # about the first job
    remedy: str
    jobs: dict[Hashable, None] = field(default_factory=dict)
    # The roots of the flows that it left stuck or failed.
    roots: dict[int, None] = field(default_factory=dict)
    chain: str = ""  # the jobs from the first of those roots down to the job that is to blame
    chain_length: int = 0
    involved: list[int] = field(default_factory=list)  # the jobs that it names
    errors: dict[str, None] = field(default_factory=dict)  # the first few different ones

    def note_error(self, error: str | None) -> None:
        if error and len(self.errors) < _MOST_ERRORS:
            self.errors[error] = None

    @property
    def sentence(self) -> str:
        if len(self.jobs) < 2:
            return self.message
        flows = f", in {len(self.roots):,} flows" if len(self.roots) > 1 else ""
        others = [quoted(error) for error in self.errors][1:]
        return sentences(
            self.message,
            f"({len(self.jobs):,} jobs like this{flows}.)",
            f"Their errors include {listed(others)}." if others else "",
        )


class Findings:
    """The findings so far, and the evidence that finders look for more in."""

    def __init__(self, history: History) -> None:
        self.run = Evidence(history)
        # For a job that failed or is stuck, the earlier mistake that made it so.
        self.first_mistakes: dict[int, Finding] = {}
        # For a parent that BullMQ refused to complete, the mistake that left a child pending.
        self.early_returns: dict[int, Finding] = {}
        # The errors such as DelayedError that processors threw without having moved their job.
        self.unmoved: list[SignalRow] = []
        # For a job that stalled, a function that says what is known of why it last did.
        self.stall_causes: dict[int, Callable[[], str]] = {}
        # Gives the finding for a stall that Redis caused. See `redis_faults.py`.
        self.stall_by_redis: Callable[[Stint, int, Callable[[], str]], Finding | None] | None = None
        self._found: dict[tuple[str, Hashable], Finding] = {}

    def add(
        self, kind: Kind, group: Hashable, job: Hashable, describe: Callable[[], Advice]
    ) -> Finding:
        """Add a job to the finding of this kind and group. Only the first job is described.

        Jobs that need different remedies must be in different groups.
        """
        if (kind, group) not in self._found:
            involved = [job] if isinstance(job, int) else []
            self._found[kind, group] = Finding(kind, *describe(), involved=involved)
        finding = self._found[kind, group]
        finding.jobs[job] = None
        return finding

    def has(self, kind: Kind, group: Hashable) -> bool:
        return (kind, group) in self._found

    def jobs_with(self, *kinds: Kind) -> set[Hashable]:
        return {job for found in self._found.values() if found.kind in kinds for job in found.jobs}

    def blame(self, finding: Finding, job: int, top: int) -> None:
        """Marks the finding as a reason why `top`, the job or its ancestor, is stuck or failed."""
        finding.roots[top] = None
        if not finding.chain:
            history, path = self.run.history, [job]

            def link(index: int) -> str:
                finding.involved.append(index)
                return f"{history.name(index)} ({history.jobs[index].state})"

            while path[-1] != top and history.forest.depth[path[-1]]:
                path.append(history.jobs[path[-1]].parent or 0)
            finding.chain, finding.chain_length = chain(path[::-1], link), len(path)

    def causes_first(self) -> list[Finding]:
        return sorted(self._found.values(), key=lambda finding: not finding.roots)
