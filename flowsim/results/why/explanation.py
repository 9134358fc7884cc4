"""What `Result.explain` returns: the findings, and where the time went."""

from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING

from flowsim.results.history import History
from flowsim.results.text import headline, outside_note
from flowsim.results.why.bottleneck import Bottleneck, describe_bottleneck, find_bottleneck
from flowsim.results.why.critical_path import CriticalPaths, Step
from flowsim.results.why.finders import find_all
from flowsim.results.why.findings import Findings
from flowsim.results.why.wording import chain, paragraphs_html, paragraphs_text, sentences
from flowsim.support.garbage import collecting_rarely
from flowsim.support.markup import html_block
from flowsim.support.times import readable

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_FINDINGS = 20
_NOTHING_FOUND = (
    "None of the problems that flowsim knows was found. It does not check data, side effects or"
    " listeners, or whether jobs ran when you meant them to."
)


class Explanation:
    """Why a run ended as it did, and what to change. Print it, or read its tables."""

    def __init__(self, history: History) -> None:
        self._history = history
        findings = Findings(history)
        self.found = find_all(findings)
        self._waits = findings.run.waits

    @cached_property
    def _paths(self) -> CriticalPaths:
        return CriticalPaths(self._history, self._waits)

    @cached_property
    def steps(self) -> list[Step]:
        with collecting_rarely():
            return self._paths.of_last_flow()

    @cached_property
    def bottleneck(self) -> Bottleneck | None:
        """The queue and phase that cost the slowest 5% of the finished flows most."""
        with collecting_rarely():
            return find_bottleneck(self._history, self._paths)

    @cached_property
    def findings(self) -> "DataFrame":
        """A row for each finding. Those with a `chain` are causes of a stuck or failed flow."""
        import pandas as pd

        rows = [
            (f.kind, len(f.jobs), len(f.roots), f.sentence, f.chain or None, f.remedy)
            for f in self.found
        ]
        kinds = {"kind": "string", "jobs": "int64", "flows": "int64"}
        kinds |= dict.fromkeys(["message", "chain", "remedy"], "string")
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    @cached_property
    def critical_path(self) -> "DataFrame":
        """The steps that set when the last flow finished."""
        import pandas as pd

        jobs = self._history.jobs
        rows = [(jobs[j].id, jobs[j].name, phase, a, b, b - a) for j, phase, a, b in self.steps]
        kinds = dict.fromkeys(["job_id", "name", "phase"], "string")
        kinds |= dict.fromkeys(["start", "end", "duration"], "int64")
        return pd.DataFrame(rows, columns=list(kinds)).astype(kinds)

    def __repr__(self) -> str:
        return paragraphs_text(self._paragraphs(), "  ")

    def _repr_html_(self) -> str:
        return html_block(paragraphs_html(self._paragraphs()))

    def _paragraphs(self) -> list[list[str]]:
        record = self._history.record
        opening = sentences(
            f"Outcome: {headline(record)}.",
            record.stop_reason or "",
            "" if self.found else _NOTHING_FOUND,
        )
        paragraphs = [[opening, *outside_note(record)]]
        for finding in self.found[:_MOST_FINDINGS]:
            way = [f"Chain: {finding.chain}"] if finding.chain_length > 1 else []
            kind = "Cause" if finding.roots else "Warning"
            paragraphs.append([f"{kind}: {finding.sentence}", *way, f"Remedy: {finding.remedy}"])
        if len(self.found) > _MOST_FINDINGS:
            paragraphs.append(
                [f"The table has {len(self.found) - _MOST_FINDINGS:,} more findings."]
            )
        if self.bottleneck is not None:
            paragraphs.append([describe_bottleneck(self._history, self.bottleneck)])
        if self.steps:
            paragraphs.append(self._path_lines())
        return paragraphs

    def _path_lines(self) -> list[str]:
        phases: Counter[str] = Counter()
        for step in self.steps:
            phases[step.phase] += step.end - step.start
        way = chain(list(dict.fromkeys(step.job for step in self.steps)), self._history.name)
        split = ", ".join(f"{readable(time)} {phase}" for phase, time in phases.most_common())
        return [f"Critical path, {readable(phases.total())}: {way}", split]
