"""What a search found, and what it covered."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any, NamedTuple

from flowsim.client.codec import Json
from flowsim.markup import clipped, html_block, html_text, printable
from flowsim.results.result import Result
from flowsim.scenario.copies import templates_in
from flowsim.scenario.writing import save_scenario

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Find:
    """A shrunken scenario that goes wrong. `result` is None if an error stopped its run."""

    problem: str
    faults: list[str]
    scenario: Json
    result: Result | None
    _how_to_attach: str

    @property
    def size(self) -> int:
        return len(templates_in(self.scenario["flows"]))

    def __repr__(self) -> str:
        cause = f"If {' and '.join(self.faults)}" if self.faults else "Even with no fault"
        lines = [f"{cause}: {printable(self.problem)}."]
        if self.result is not None:
            lines += ["", indent(str(self.result), "    ")]
        return "\n".join(lines)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a plain scenario, in YAML or else JSON, that replays this run."""
        save_scenario(self.scenario, Path(path), overwrite)


class Stage(NamedTuple):
    name: str
    runs: int
    is_complete: bool


@dataclass(repr=False)
class Exploration:
    """True if something was found. `finds` has one for each cause, simplest first."""

    finds: list[Find]
    more_causes: int
    errors: list[str]  # of runs that broke off, and so have no verdict
    stopped_by: str | None
    _stages: Sequence[Stage]
    _jobs: int
    _kinds: int
    _failure_rows: list[tuple[Any, ...]]

    def __bool__(self) -> bool:
        return bool(self.finds)

    @property
    def runs(self) -> int:
        return 1 + sum(stage.runs for stage in self._stages)

    @property
    def exhaustive(self) -> bool:
        """Whether every single fault and every pair was tried, with like siblings as one."""
        systematic = [stage for stage in self._stages if stage.name != "random"]
        return all(stage.is_complete for stage in systematic)

    @cached_property
    def failures(self) -> "DataFrame":
        """For each job that may fail: if it does, on every attempt, the run ends so."""
        import pandas as pd

        kinds = dict.fromkeys(["job_id", "name", "queue_name", "tried_as", "outcome"], "string")
        kinds |= {"end_time": "Int64", "problem": "string"}
        return pd.DataFrame(self._failure_rows, columns=list(kinds)).astype(kinds)

    @property
    def coverage(self) -> str:
        parts = ["the scenario as it is"]
        for name, runs, is_complete in self._stages:
            some = "" if name == "random" else "all " if is_complete else "only the first "
            parts += [f"{some}{runs:,} {'random runs' if name == 'random' else name}"] * bool(runs)
        widest = "single fault" + " and pair" * any(stage.name == "pairs" for stage in self._stages)
        sentences = [
            self.stopped_by and self.stopped_by + " Finds may not be shrunk." * bool(self.finds),
            f"Tried {', '.join(parts)}.",
            self._kinds < self._jobs
            and f"{self._jobs:,} jobs were taken as {self._kinds:,} kinds.",
            f"That is every {widest}." if self.exhaustive else "That is not exhaustive.",
        ]
        return " ".join(sentence for sentence in sentences if sentence)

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
            first = clipped(self.errors[0], 1000)
            parts.append(f"{len(self.errors):,} runs broke off, the first {first}")
        if self.finds and self.finds[0]._how_to_attach:
            parts.append(clipped(self.finds[0]._how_to_attach, 1000))
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return html_block(html_text("pre", repr(self)))
