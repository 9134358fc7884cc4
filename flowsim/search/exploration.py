"""What a search found, and what it covered."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any, NamedTuple

from flowsim.client.codec import Json
from flowsim.results.result import Result
from flowsim.scenario.copies import templates_in
from flowsim.scenario.writing import save_scenario
from flowsim.search.faults import FaultKind
from flowsim.search.replaying import ReplayAdvice
from flowsim.studies.setup import Setup
from flowsim.support.markup import clipped, html_block, html_text, printable

if TYPE_CHECKING:
    from pandas import DataFrame

SINGLES, PAIRS, RANDOM = "single faults", "pairs", "random runs"

_PLURALS: dict[FaultKind, str] = {
    "crash": "crashes",
    "producer crash": "crashes between adds",
    "failure": "failures",
    "late failure": "failures after taking effect",
    "duration": "durations",
    "freeze": "freezes",
    "outage": "outages",
}
_UNSAVED = "found.flow.yaml"


@dataclass(repr=False)
class Find:
    """A shrunken scenario that goes wrong. `result` is None if an error stopped its run."""

    problem: str
    faults: list[str]
    scenario: Json
    result: Result | None
    run: int  # the number of the run that first showed it
    _setup: Setup = field(compare=False)
    _replay: ReplayAdvice
    _saved_as: str | None = None

    @property
    def size(self) -> int:
        return len(templates_in(self.scenario["flows"]))

    def __repr__(self) -> str:
        cause = f"If {' and '.join(self.faults)}" if self.faults else "Even with no fault"
        lines = [printable(f"{cause}: {clipped(self.problem, 1000).removesuffix('.')}.")]
        if self.result is not None:
            lines += ["", indent(str(self.result), "    ")]
        how = "To replay it" if self._saved_as else f"To replay it, save it as {_UNSAVED} and run"
        advice = self._replay.advice(self._saved_as or _UNSAVED)
        return "\n".join([*lines, "", printable(f"{how}: {clipped(advice, 1000)}")])

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a plain scenario, in YAML or else JSON, that replays this run."""
        title = self.scenario["description"]
        described = f"{title}\nTo replay it: {self._replay.command(Path(path).name)}"
        save_scenario({**self.scenario, "description": described}, Path(path), overwrite)
        self._saved_as = str(path)

    def replay(self) -> Result:
        """Run it again with the code that was searched, for a debugger. Its errors are raised."""
        with self._setup.fresh():
            return self._setup.run(self.scenario)


class StageCount(NamedTuple):
    """How many runs a stage of the search made, of those that it could have made."""

    runs: int
    total: int


@dataclass
class Coverage:
    """What a search tried and what it left out. As a string, it is the verdict's account."""

    stages: dict[str, StageCount] = field(default_factory=dict)
    # How many single faults of each kind were tried, and how many there are.
    tried: Counter[FaultKind] = field(default_factory=Counter)
    possible: Counter[FaultKind] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # the reasons why it is not exhaustive
    has_harmful_singles: bool = False

    def __str__(self) -> str:
        parts = ["the scenario as it is"]
        for name, (runs, total) in self.stages.items():
            some = f"all {runs:,}" if runs == total else f"{runs:,} of {total:,}"
            if runs and name == RANDOM:
                parts.append(f"{runs:,} {name if runs > 1 else name[:-1]}")
            elif total and name != RANDOM:
                parts.append(f"{some} {name}")
        sentences = [f"Tried {', '.join(parts)}."]
        kinds = [
            f"{plural} {self.tried[kind]:,} of {self.possible[kind]:,}"
            for kind, plural in _PLURALS.items()
            if self.possible[kind]
        ]
        if kinds:
            sentences.append(f"Points tried alone: {', '.join(kinds)}.")
        return " ".join([*sentences, *self.notes, self._conclusion()])

    def _conclusion(self) -> str:
        if self.gaps:
            return f"That is not exhaustive: {'; '.join(dict.fromkeys(self.gaps))}."
        if not self.possible:
            return "No fault of the chosen kinds applies here."
        if PAIRS not in self.stages:
            return "That is every single fault at these points."
        if self.has_harmful_singles:
            pairs = "every pair of the harmless ones"
            return f"That is every single fault, and {pairs}, at these points."
        return "That is every single fault and pair at these points."


@dataclass(repr=False)
class Exploration:
    """The answer of `explore`, which is true if something was found.

    `finds` has one find for each cause, simplest first.
    """

    finds: list[Find]
    more_causes: int
    errors: list[str]  # of runs that broke off, and so have no verdict
    stopped_by: str | None
    _coverage: Coverage
    _failure_rows: list[tuple[Any, ...]]
    _caveats: list[str]

    def __bool__(self) -> bool:
        return bool(self.finds)

    def expect(self) -> None:
        """Raise AssertionError if something was found, or if runs broke off or were interrupted."""
        __tracebackhide__ = True
        if self.finds or self.errors or self.stopped_by:
            raise AssertionError(repr(self))

    @property
    def runs(self) -> int:
        return 1 + sum(stage.runs for stage in self._coverage.stages.values())

    @property
    def exhaustive(self) -> bool:
        """Whether every single fault and pair was tried, with equivalent jobs tried as one."""
        return not self._coverage.gaps

    @cached_property
    def failures(self) -> "DataFrame":
        """How the run ends if a job fails on every attempt, with a row for each job that may."""
        import pandas as pd

        kinds = dict.fromkeys(["job_id", "name", "queue_name", "tried_as", "outcome"], "string")
        kinds |= {"end_time": "Int64", "problem": "string"}
        return pd.DataFrame(self._failure_rows, columns=list(kinds)).astype(kinds)

    @property
    def coverage(self) -> str:
        """What was tried, what was not, and what cut the search short."""
        if self.stopped_by is None:
            return str(self._coverage)
        warning = " Finds may not be shrunk." if self.finds else ""
        return f"{self.stopped_by}{warning} {self._coverage}"

    def __repr__(self) -> str:
        count = len(self.finds) + self.more_causes
        found = (
            f"Found {count:,} {'way' if count == 1 else 'ways'} to go wrong."
            if count
            else "Found nothing."
        )
        parts = [f"{found} {self.coverage}"]
        parts += [f"{number}. {find!r}" for number, find in enumerate(self.finds, 1)]
        if self.more_causes:
            parts.append(f"{self.more_causes:,} more are not shown. Mend these and search again.")
        if self.errors:
            first = printable(clipped(self.errors[0], 1000))
            parts.append(f"{len(self.errors):,} runs broke off, the first {first}")
        return "\n\n".join([*parts, *self._caveats])

    def _repr_html_(self) -> str:
        return html_block(html_text("pre", repr(self)))
