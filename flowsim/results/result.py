"""The result of a run."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from flowsim.record import Outcome, Record
from flowsim.results import export, text

if TYPE_CHECKING:
    from pandas import DataFrame

TABLES = ("timeline", "jobs", "completion_order", "events", "calls", "errors", "faults")


def _table(name: str, doc: str) -> "cached_property[DataFrame]":
    def build(result: "Result") -> "DataFrame":
        from flowsim.results import frames  # pandas takes longer to import than most runs

        frame: DataFrame = getattr(frames, name)(result._record)
        return frame

    build.__doc__ = doc
    return cached_property(build)


class Result:
    """What happened. Times are virtual milliseconds from the start."""

    timeline = _table("timeline", "Every state change, in order.")
    jobs = _table("jobs", "One row for each job that was ever added.")
    completion_order = _table("completion_order", "Each time that a job completed or failed.")
    events = _table("events", "BullMQ's stream events that name a job, untrimmed.")
    calls = _table("calls", "A scenario's calls and actions, with their results.")
    errors = _table("errors", "Errors from processors, and finishes that BullMQ refused.")
    faults = _table("faults", "Crashes, freezes, outages and other acts on workers.")

    def __init__(self, record: Record, unmet: Sequence[str] = ()) -> None:
        self._record = record
        self.outcome: Outcome = record.outcome
        self.stop_reason = record.stop_reason
        self.end_time = record.end_time
        self.seed = record.seed
        self.scripts = record.scripts
        self.unmet_expectations = list(unmet)

    def __repr__(self) -> str:
        return f"<Result: {text.headline(self._record)}>"

    def __str__(self) -> str:
        """The tree of jobs and a summary, as `flowsim run` prints them."""
        return text.report(self._record, self.unmet_expectations)

    def to_json(self) -> str:
        """One line of JSON, as `flowsim run --json` prints it, without `file`."""
        return export.json_line(self._record, {}).decode()

    def to_csv(self, folder: str | Path, name: str = "run", *, overwrite: bool = False) -> None:
        """Write each table to `folder/NAME.TABLE.csv`."""
        paths = export.csv_paths(Path(folder), name, TABLES, overwrite)
        for table, path in paths.items():
            export.write_csv(getattr(self, table), path)
