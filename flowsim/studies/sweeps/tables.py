"""What a sweep found."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import isnan
from typing import TYPE_CHECKING, Any, Literal, get_args

import pandas as pd

from flowsim.results.folding import stem
from flowsim.results.percentiles import percentile
from flowsim.studies.answers import WHAT_INTERVALS_COVER, Answer, Table, as_text
from flowsim.studies.sweeps.estimates import LATENCIES, QUEUE_METRICS, SHARES, Estimates, Variant
from flowsim.studies.sweeps.measures import Measures
from flowsim.support.flat import Json
from flowsim.support.markup import clipped
from flowsim.support.times import readable
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Metric = Literal[
    "end_time",
    "latency_p50",
    "latency_p95",
    "latency_p99",
    "throughput",
    "utilisation",
    "stuck",
    "failed",
    "open",
    "lost",
]
METRICS: tuple[Metric, ...] = get_args(Metric)
_MOST_ROWS_SHOWN = 100
_MOST_KINDS_OF_FLOW = 30
_MOST_OVERLOADS_SHOWN = 5
_NOTABLY_OPEN = 0.05  # with more flows open than this, the true 95th percentile may be among them


def shown(metric: str, value: float) -> str:
    """A metric's value as text, in its unit."""
    if isnan(value):
        return "-"
    if metric == "throughput":
        return f"{value:,.0f}/s" if value >= 100 else f"{value:.3g}/s"
    if metric.endswith("backlog"):
        return f"{value:,.0f}"
    is_time = metric.endswith("_time") or metric.startswith(("latency_", "wait_"))
    return readable(round(value)) if is_time else f"{value * 100:.3g}%"


def overload(variant: Variant) -> str:
    """Describes the queue that is furthest behind."""
    name, ratio = max(variant.overloads.items(), key=lambda item: item[1])
    return f"the work that arrives for '{clipped(name)}' needs {ratio:.0%} of its workers' time"


class Sweep(Answer):
    """A sweep's figures, as tables and plots. `stopped_by` says why any runs are missing."""

    def __init__(
        self,
        variants: Sequence[Variant],
        stopped_by: str | None,
        caveats: Sequence[str],
        sized_queues: Sequence[str] = (),
    ) -> None:
        self.stopped_by = stopped_by
        self._caveats = [*caveats, WHAT_INTERVALS_COVER] if caveats else []
        self._variants = variants
        self._parameters = list(variants[0].choice)
        self._sized_queues = sized_queues  # if there are any, `utilisation` counts only these

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each combination: each metric over all seeds, and its 95% interval."""
        rows = ((v, [len(v.runs)], v.overall(self._sized_queues)) for v in self._variants)
        return self._frame(rows, ["runs"], METRICS)

    @cached_property
    def queues(self) -> pd.DataFrame:
        """A row for each combination and queue."""
        rows = (
            (variant, key.rpartition(":")[::-2], estimates)
            for variant in self._variants
            for key, estimates in variant.by_queue()
        )
        return self._frame(rows, ["queue_name", "prefix"], QUEUE_METRICS)

    @cached_property
    def flows(self) -> pd.DataFrame:
        """A row for each combination and kind of flow. A flow's kind is its root's name."""
        names = {name for run in self._all_runs() for name in run.by_name}
        kind_of = str if len(names) <= _MOST_KINDS_OF_FLOW else stem
        rows = (
            (variant, [kind, count], estimates)
            for variant in self._variants
            for kind, count, estimates in variant.by_kind(kind_of)
        )
        return self._frame(rows, ["name", "flows"], [*LATENCIES, *SHARES])

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run. One that broke off has an `error` and no figures."""
        rows = [
            {"seed": seed, "error": variant.errors.get(seed)}
            | (self._figures(variant.runs[seed]) if seed in variant.runs else {})
            | variant.labels
            for variant in self._variants
            for seed in sorted([*variant.runs, *variant.errors])
        ]
        kinds = {"seed": "int64", "outcome": "string", "jobs": "Int64", "flows": "Int64"}
        kinds |= dict.fromkeys(METRICS, "float64") | {"error": "string"}
        kinds = {name: kind for name, kind in kinds.items() if name not in self._parameters}
        return pd.DataFrame(rows, columns=[*self._parameters, *kinds]).astype(kinds)

    def plot(self, metric: Metric = "end_time", *, ax: "Axes | None" = None) -> "Axes":
        """A metric against the first parameter, with a line for each value of the others."""
        from flowsim.results.plots.sweep_chart import against_parameter

        metric = validate(Metric, metric, "metric")
        # A percentile is too low if the flows that are still open could all be above it.
        too_low = self.table["open"] > 1 - LATENCIES.get(metric, 0)
        return against_parameter(self.table, self._parameters, metric, too_low, ax)

    def text(self, by: str | None = None, *, with_caveats: bool = True) -> str:
        """The table as the command prints it: for the whole, by "queue" or by "flow"."""
        caveats = self._caveats if with_caveats else []
        return as_text(self._readable(by), [*self._notes(), *caveats])

    def _shown(self) -> tuple[Table, list[str]]:
        return self._readable(None), [*self._notes(), *self._caveats]

    def _all_runs(self) -> list[Measures]:
        return [run for variant in self._variants for run in variant.runs.values()]

    def _frame(
        self,
        rows: Iterable[tuple[Variant, Sequence[Any], Estimates]],
        keys: list[str],
        metrics: Sequence[str],
    ) -> pd.DataFrame:
        columns = [*keys, *(name + end for name in metrics for end in ("", "_low", "_high"))]
        parameters = [f"{name}_parameter" if name in columns else name for name in self._parameters]
        cells = [
            [*variant.labels.values(), *key, *(n for name in metrics for n in estimates[name])]
            for variant, key, estimates in rows
        ]
        return pd.DataFrame(cells, columns=[*parameters, *columns])

    def _figures(self, run: Measures) -> Json:
        flows = run.flows
        latencies = sorted(flows.latencies)
        return {
            **{"outcome": run.outcome, "end_time": run.end_time, "jobs": run.jobs},
            **{"flows": flows.flows, "throughput": run.throughput},
            "utilisation": run.utilisation(self._sized_queues),
            **{name: percentile(latencies, part) for name, part in LATENCIES.items()},
            **{name: flows.states[name] / max(flows.flows, 1) for name in SHARES},
        }

    def _readable(self, by: str | None) -> Table:
        table = self.table if by is None else self.queues if by == "queue" else self.flows
        keys = [*table.columns[: len(self._parameters) + (0 if by is None else 1)]]
        figures = [name for name in table.columns if f"{name}_low" in table.columns]
        metrics = [name for name in figures if name not in ("open", "lost") or table[name].any()]
        rows = [
            [clipped(str(row[name]), 40) for name in keys]
            + [shown(name, row[name]) for name in metrics]
            for row in table.head(_MOST_ROWS_SHOWN).to_dict("records")
        ]
        if len(table) > _MOST_ROWS_SHOWN:
            rows.append([f"{len(table) - _MOST_ROWS_SHOWN:,} more", *[""] * (len(rows[0]) - 1)])
        heading = [name.replace("latency_", "").replace("_", " ") for name in metrics]
        return [*map(clipped, keys), *heading], rows

    def _notes(self) -> list[str]:
        errors = [error for variant in self._variants for error in variant.errors.values()]
        runs, notes = self._all_runs(), []
        if self.stopped_by:
            notes.append(f"{self.stopped_by} These are the {len(runs):,} runs that finished.")
        if errors:
            notes.append(
                f"{len(errors):,} runs broke off, the first with: {clipped(errors[0], 500)}"
            )
        if unfinished := sum(run.outcome == "unfinished" for run in runs):
            notes.append(f"{unfinished:,} runs were stopped with more to happen.")
        if lost := sum(run.outcome == "lost" for run in runs):
            notes.append(f"{lost:,} runs lost jobs, which vanished from Redis unfinished.")
        if (most_open := self.table["open"].max()) > _NOTABLY_OPEN:
            notes.append(
                f"Up to {shown('open', most_open)} of flows were still open at the end. Latencies"
                " count only the flows that completed, so they are too low where many are open."
            )
        overloaded = [variant for variant in self._variants if variant.overloads]
        for variant in overloaded[:_MOST_OVERLOADS_SHOWN]:
            choice = ", ".join(f"{name}={value}" for name, value in variant.labels.items())
            title = f"Overloaded with {clipped(choice)}" if choice else "Overloaded"
            notes.append(f"{title}: {overload(variant)}.")
        if (more := len(overloaded) - _MOST_OVERLOADS_SHOWN) > 0:
            notes.append(f"So are {more:,} more combinations.")
        if overloaded:
            notes.append("An overloaded queue's latency grows for as long as the arrivals last.")
        if empty := sum(not run.by_name for run in runs):
            notes.append(f"{empty:,} runs had no flow to measure. Is the warm-up too long?")
        return notes
