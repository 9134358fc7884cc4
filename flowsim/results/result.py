"""The result of a run."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from flowsim.record.format import APP, Outcome, Record
from flowsim.results import export, saving, text
from flowsim.results.assertion_text import failure_text, timeline_text
from flowsim.results.difference import Difference
from flowsim.results.expect_model import Expect
from flowsim.results.expectations import Unmet, unmet_expectations
from flowsim.results.focus import Focus, Narrowing
from flowsim.results.history import History
from flowsim.results.why.explanation import Explanation
from flowsim.support.errors import InputError
from flowsim.support.flat import Json
from flowsim.support.garbage import collecting_rarely
from flowsim.support.markup import html_block, html_text
from flowsim.support.passwords import file_path
from flowsim.support.times import Time, start_text
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from flowsim.results.page.report import Report

Rows = Literal["job", "worker"]

_FEWEST_JOBS_TO_PLOT = 200

TABLES = (
    *("timeline", "jobs", "flows", "queues", "completion_order"),
    *("events", "calls", "errors", "faults"),
)


def _table(name: str, doc: str) -> "cached_property[DataFrame]":
    """A property that builds the DataFrame of this name when it is first read."""

    def build(result: "Result") -> "DataFrame":
        from flowsim.results import dataframes  # pandas takes longer to import than most runs

        with collecting_rarely():
            frame: DataFrame = getattr(dataframes, name)(result.history)
        return frame

    build.__doc__ = doc
    return cached_property(build)


class Result:
    """What happened in a run. Times are virtual milliseconds from its start."""

    timeline = _table("timeline", "Every state change, in order.")
    jobs = _table("jobs", "One row for each job that was ever added.")
    flows = _table("flows", "One row for each root: its latency, end state, size and phases.")
    queues = _table("queues", "One row for each queue: utilisation, throughput, waits, backlog.")
    completion_order = _table("completion_order", "Each time that a job completed or failed.")
    events = _table("events", "BullMQ's stream events that name a job, untrimmed.")
    calls = _table("calls", "A scenario's calls and actions, with their results.")
    errors = _table("errors", "Errors from processors, and finishes that BullMQ refused.")
    faults = _table("faults", "Crashes, freezes, outages and other acts on workers.")

    def __init__(self, record: Record, scenario: Json | None = None, replay: str = "") -> None:
        self.record = record
        self.outcome: Outcome = record.outcome
        self.stop_reason = record.stop_reason
        self.end_time = record.end_time
        self.seed = record.seed
        self.start = start_text(record.start)  # as `start=` takes it
        self.scripts = record.scripts
        self.scenario = scenario
        self._replay = replay  # a command that runs it again
        expect = (scenario or {}).get("expect", {})
        self._unmet = unmet_expectations(expect, self.history)
        self.unmet_expectations = [each.message for each in self._unmet]

    @cached_property
    def returned(self) -> Any:
        """What an application's `main` returned. A result that was saved has it as JSON values."""
        return next((row.result for row in self.record.calls if row.target == APP), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _decoded, (saving.encode(self.record, self.scenario),)

    def __repr__(self) -> str:
        return f"<Result: {text.headline(self.record)}>"

    def __str__(self) -> str:
        """The tree of jobs and the findings in short, as `flowsim run` prints them."""
        findings = [finding.sentence for finding in self._explanation.found]
        return text.summary(self.history, findings, self.unmet_expectations)

    def _repr_html_(self) -> str:
        """The tree and the findings. A large run's tree is folded, so its figure comes first."""
        words = html_text("pre", str(self))
        if len(self.record.jobs) < _FEWEST_JOBS_TO_PLOT or not self.end_time:
            return html_block(words)
        from flowsim.results.plots import overview

        return html_block(overview.html_image(Focus(self.history, {})), words)

    @cached_property
    def history(self) -> History:
        return History(self.record, self.scenario)

    @cached_property
    def _explanation(self) -> Explanation:
        with collecting_rarely():
            return Explanation(self.history)

    def explain(self) -> Explanation:
        """Why the run ended as it did, what else went wrong, and where the time went."""
        return self._explanation

    def expect(self, **expected: Unpack[Expect]) -> None:
        """Raise AssertionError unless the run meets these expectations.

        The keywords are as in a file's `expect`. With none, it checks the scenario's own
        `expect`, or else that the outcome is neither `stuck` nor `lost`.
        """
        __tracebackhide__ = True
        own = (self.scenario or {}).get("expect", {})
        if failure := failure_of(self, validate(Expect, expected, "expect") or own):
            if self._replay:
                failure += f"\n\nReplay: {self._replay}"
            raise attach_result(AssertionError(failure), self)

    def queues_over_time(self, interval: Time) -> "DataFrame":
        """The `queues` table for each interval of this length. `time` is the interval's start."""
        from flowsim.results import dataframes

        return dataframes.queues_over_time(self.history, validate(Time, interval, "interval"))

    def timeline_text(self) -> str:
        """The timeline with a line for each change, for snapshot tests."""
        return timeline_text(self.record, self.record.transitions)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the whole result, with its scenario, for `flowsim.load_result`."""
        with export.replacing(Path(path), overwrite) as unfinished:
            unfinished.write_bytes(saving.encode_file(self.record, self.scenario))

    def diff(self, other: "Result") -> Difference:
        """How this run differs from another. The value is false if they are the same."""
        return Difference(self.record, other.record)

    def plot(self, *, figure: "Figure | None" = None, **only: Unpack[Narrowing]) -> "Figure":
        """The run at a glance: traffic, latency, backlog, utilisation, workers and failures.

        Every figure can be narrowed with `start`, `end`, `queue` and `flow`, such as
        `flow="slowest"`.
        """
        from flowsim.results.plots import overview

        with collecting_rarely():
            return overview.overview(Focus(self.history, only), figure)

    def plot_gantt(
        self, by: Rows = "job", *, ax: "Axes | None" = None, **only: Unpack[Narrowing]
    ) -> "Axes":
        """A Gantt chart, with a row for each job or for each slot of a worker."""
        from flowsim.results.plots import gantt

        draw = gantt.by_job if validate(Rows, by, "by") == "job" else gantt.by_worker
        return draw(Focus(self.history, only), ax)

    def plot_tree(
        self, at: Time | None = None, *, ax: "Axes | None" = None, **only: Unpack[Narrowing]
    ) -> "Axes":
        """The tree at a virtual time, by default the end."""
        from flowsim.results.plots import tree

        focus = Focus(self.history, only)
        time = min(focus.end, self.end_time) if at is None else validate(Time, at, "at")
        return tree.tree(focus, time, ax)

    def plot_states(self, *, ax: "Axes | None" = None, **only: Unpack[Narrowing]) -> "Axes":
        """How many jobs were in each state, over time."""
        from flowsim.results.plots import load

        return load.states(Focus(self.history, only), ax)

    def plot_utilisation(self, *, ax: "Axes | None" = None, **only: Unpack[Narrowing]) -> "Axes":
        """The share of each queue's slots that was in use, over time."""
        from flowsim.results.plots import load

        return load.utilisation(Focus(self.history, only), ax)

    def to_trace(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write a JSON trace that Perfetto opens, with a track for each slot of each worker."""
        from flowsim.results.trace import trace_json

        with export.replacing(Path(path), overwrite) as unfinished:
            unfinished.write_bytes(trace_json(self.history))

    def report(self, title: str = "flowsim report") -> "Report":
        """One self-contained page, to show in a notebook or to `save`."""
        from flowsim.results.page.report import Report

        return Report(self.history, self._explanation, self._unmet, title)

    def to_json(self) -> str:
        """One line of JSON, as `flowsim run --json` prints it, without `file`."""
        return export.json_line(self.record, {}).decode()

    def to_csv(self, folder: str | Path, name: str = "run", *, overwrite: bool = False) -> None:
        """Write each table to `folder/NAME.TABLE.csv`."""
        paths = export.csv_paths(Path(folder), name, TABLES, overwrite)
        export.write_csvs({path: getattr(self, table) for table, path in paths.items()})


def failure_of(result: Result, expect: Json) -> str:
    """The message that a test with these expectations fails with. It is empty if it passes."""
    unmet = unmet_expectations(expect, result.history, as_test=True)
    return story_of(result, unmet) if unmet else ""


def story_of(result: Result, unmet: Sequence[Unmet] = ()) -> str:
    """The explanation, and the timeline of the jobs that matter."""
    messages, jobs = [each.message for each in unmet], [j for each in unmet for j in each.jobs]
    return failure_text(result.record, result.explain(), messages, jobs)


def attach_result(error: AssertionError, result: Result) -> AssertionError:
    """Puts the result on the error, where the pytest plugin looks for a run to report."""
    vars(error)["flowsim_result"] = result
    return error


def _decoded(data: bytes) -> Result:
    return Result(*saving.decode(data))


def load_result(path: str | Path) -> Result:
    """Read what `Result.save` wrote."""
    file = file_path(path)
    try:
        return Result(*saving.decode_file(file.read_bytes()))
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
