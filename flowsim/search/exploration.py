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
from flowsim.search.faults import KINDS, FaultKind
from flowsim.search.replaying import ReplayAdvice
from flowsim.studies.setup import Setup
from flowsim.support.markup import clipped, html_block, html_text, printable

if TYPE_CHECKING:
    from pandas import DataFrame

SINGLES, PAIRS, RANDOM = "single faults", "pairs", "random runs"

_UNSAVED = "found.flow.yaml"


@dataclass(repr=False)
class Find:
    """A shrunken scenario that goes wrong. `result` is None if an error stopped its run."""

    problem: str
    faults: list[str]
    scenario: Json
    result: Result | None
    run: int  # the number of the run that first showed it
    _lines: dict[str, str]  # the text of each FILE:LINE at which a fault hit
    _setup: Setup = field(compare=False)
    _replay: ReplayAdvice
    _saved_as: str | None = None

    @property
    def size(self) -> int:
        return len(templates_in(self.scenario["flows"]))

    @property
    def account(self) -> str:
        """The faults, what went wrong, the lines of code and the tree of jobs."""
        cause = f"If {' and '.join(self.faults)}" if self.faults else "Even with no fault"
        parts = [printable(f"{cause}: {clipped(self.problem, 1000).removesuffix('.')}.")]
        code = [printable(f"{line}  {text}") for line, text in self._lines.items() if text]
        details = ["\n".join(code), "" if self.result is None else str(self.result)]
        return "\n\n".join([*parts, *(indent(text, "    ") for text in details if text)])

    def __repr__(self) -> str:
        how = "To replay it" if self._saved_as else f"To replay it, save it as {_UNSAVED} and run"
        advice = self._replay.advice(self._saved_as or _UNSAVED)
        return f"{self.account}\n\n{printable(f'{how}: {clipped(advice, 1000)}')}"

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
    gaps: list[str] = field(default_factory=list)  # what was left out, and why
    has_harmful_singles: bool = False

    def __str__(self) -> str:
        return "\n".join(map(printable, [*self._conclusion(), *self._tried(), *self.notes]))

    def _conclusion(self) -> list[str]:
        if self.gaps:
            return ["Not exhaustive. It left out:", *(f"- {g}." for g in dict.fromkeys(self.gaps))]
        if not self.possible:
            return ["No fault of the chosen kinds applies here."]
        pairs = " and every pair" if PAIRS in self.stages else ""
        pairs += " of the harmless ones" if pairs and self.has_harmful_singles else ""
        return [f"Exhaustive: every single fault{pairs}, at every effect that was seen."]

    def _tried(self) -> list[str]:
        parts = []
        for name, (runs, total) in self.stages.items():
            if runs and name == RANDOM:
                parts.append(f"{runs:,} {name if runs > 1 else name[:-1]}")
            elif total:
                some = f"all {runs:,}" if runs == total else f"{runs:,} of {total:,}"
                parts.append(f"{some} {name}{self._kinds() if name == SINGLES else ''}")
        return [f"Tried {', '.join(parts)}."] if parts else []

    def _kinds(self) -> str:
        tried, possible = Counter[str](), Counter[str]()
        for kind, (_, plural, _) in KINDS.items():
            tried[plural] += self.tried[kind]
            possible[plural] += self.possible[kind]
        counts = [
            f"{plural} {tried[plural]:,}" + (f" of {total:,}" if tried[plural] < total else "")
            for plural, total in possible.items()
            if total
        ]
        return f" ({', '.join(counts)})"


@dataclass(repr=False)
class Exploration:
    """The answer of `explore`, which is true if something was found.

    `finds` has one find for each cause, simplest first.
    """

    finds: list[Find]
    more_causes: int
    errors: list[str]  # of runs that broke off, and so have no verdict
    unrepeated: list[str]  # the runs that went wrong only once
    stopped_by: str | None
    _coverage: Coverage
    _failure_rows: list[tuple[Any, ...]]
    _caveats: list[str]

    def __bool__(self) -> bool:
        return bool(self.finds)

    def expect(self) -> None:
        """Raise AssertionError if something was found, or if some run has no verdict."""
        __tracebackhide__ = True
        if not self.is_clean:
            raise AssertionError(repr(self))

    @property
    def is_clean(self) -> bool:
        return not (self.finds or self.errors or self.unrepeated or self.stopped_by)

    @property
    def runs(self) -> int:
        return 1 + sum(stage.runs for stage in self._coverage.stages.values())

    @property
    def exhaustive(self) -> bool:
        """Whether each fault that was asked for was tried at every effect, in runs that count."""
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
        return f"{self.stopped_by}{warning}\n{self._coverage}"

    def __repr__(self) -> str:
        return self.told([f"{number}. {find!r}" for number, find in enumerate(self.finds, 1)])

    def told(self, finds: list[str], *, is_brief: bool = False) -> str:
        """The whole verdict, the answer first, with these texts for the finds.

        With `is_brief`, a find is told without what else was tried.
        """
        count, runs = len(self.finds) + self.more_causes, f"{self.runs:,} run{'s'[: self.runs - 1]}"
        doubts = [printable(clipped(sentence, 1000)) for sentence in self.unrepeated]
        if self.errors:
            first = printable(clipped(self.errors[0], 1000))
            many = f"{len(self.errors):,} runs broke off, the first"
            doubts.append(f"{many if len(self.errors) > 1 else 'A run broke off'} {first}")
        if self.more_causes:
            doubts.append(f"{self.more_causes:,} more are not shown. Mend these and search again.")
        if count and is_brief:
            return "\n\n".join([*finds, *doubts])
        if count:
            answer = f"Found {count:,} {'way' if count == 1 else 'ways'} to go wrong, in {runs}."
        elif doubts:
            answer = f"No verdict, after {runs}."
        else:
            return "\n\n".join([f"Found nothing in {runs}.\n{self.coverage}", *self._caveats])
        return "\n\n".join([answer, *finds, *doubts, self.coverage, *self._caveats])

    def _repr_html_(self) -> str:
        return html_block(html_text("pre", repr(self)))
