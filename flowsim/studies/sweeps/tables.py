"""What a sweep found."""

from collections.abc import Sequence
from functools import cached_property
from math import isnan
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from flowsim.client.codec import Json, to_json
from flowsim.markup import clipped, html_block, html_table, html_text, text_table
from flowsim.studies.sweeps import intervals
from flowsim.studies.sweeps.intervals import Estimate
from flowsim.studies.sweeps.measures import Measures
from flowsim.times import readable
from flowsim.validation import validate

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
]
METRICS: tuple[Metric, ...] = get_args(Metric)
_PERCENTILES = {"latency_p50": 0.5, "latency_p95": 0.95, "latency_p99": 0.99}
_MOST_ROWS_SHOWN = 100


class Variant(NamedTuple):
    choice: Json
    runs: dict[int, Measures]  # by seed
    errors: dict[int, str]

    @property
    def labels(self) -> Json:
        """The choice as values that can be grouped by."""
        return {name: _label(value) for name, value in self.choice.items()}


def _label(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    return to_json(value) if isinstance(value, dict | list) else str(value).replace("None", "none")


def _estimates(runs: Sequence[Measures]) -> dict[str, Estimate]:
    flows, latencies = [run.flows for run in runs], [run.latencies for run in runs]
    busy = intervals.mean([run.utilisation for run in runs])
    return {
        "end_time": intervals.mean([run.end_time for run in runs]),
        **{name: intervals.percentile(latencies, part) for name, part in _PERCENTILES.items()},
        "throughput": intervals.mean([run.throughput for run in runs]),
        "utilisation": busy._replace(high=min(busy.high, 1)),
        "stuck": intervals.share([run.stuck for run in runs], flows),
        "failed": intervals.share([run.failed for run in runs], flows),
    }


def _figures(run: Measures) -> Json:
    parts = list(_PERCENTILES.values())
    latencies = np.quantile(np.array(run.latencies or np.nan), parts, method="inverted_cdf")
    return {
        **run._asdict(),
        **dict(zip(_PERCENTILES, latencies, strict=True)),
        "stuck": run.stuck / max(run.flows, 1),
        "failed": run.failed / max(run.flows, 1),
    }


def shown(metric: str, value: float) -> str:
    if isnan(value):
        return "-"
    if metric == "throughput":
        return f"{value:,.0f}/s" if value >= 100 else f"{value:.3g}/s"
    is_time = metric == "end_time" or metric in _PERCENTILES
    return readable(round(value)) if is_time else f"{value * 100:.3g}%"


class Sweep:
    """`stopped_by` says why some runs are missing, if they are."""

    def __init__(self, variants: Sequence[Variant], stopped_by: str | None) -> None:
        self._variants = variants
        self._parameters = list(variants[0].choice)
        self.stopped_by = stopped_by

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each combination: each metric over all seeds, and its 95% interval."""
        rows = []
        for variant in self._variants:
            row = {**variant.labels, "runs": len(variant.runs)}
            for name, (value, low, high) in _estimates(list(variant.runs.values())).items():
                row |= {name: value, f"{name}_low": low, f"{name}_high": high}
            rows.append(row)
        return pd.DataFrame(rows)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """A row for each run. One that broke off has an `error` and no figures."""
        rows = [
            {"seed": seed, "error": variant.errors.get(seed)}
            | (_figures(variant.runs[seed]) if seed in variant.runs else {})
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
        from flowsim.results.plots.sweep import against_parameter

        return against_parameter(
            self.table, self._parameters, validate(Metric, metric, "metric"), ax
        )

    def __repr__(self) -> str:
        return "\n\n".join([text_table(*self._readable()), *self._notes()])

    def _repr_html_(self) -> str:
        notes = (html_text("p", note) for note in self._notes())
        return html_block(html_table(*self._readable()), *notes)

    def _readable(self) -> tuple[list[str], list[list[str]]]:
        rows = []
        for row in self.table.head(_MOST_ROWS_SHOWN).to_dict("records"):
            cells = [shown(name, row[name]) for name in METRICS]
            if row["end_time_high"] - row["end_time"] >= 1:
                cells[0] += f" ± {shown('end_time', row['end_time_high'] - row['end_time'])}"
            rows.append([*(clipped(str(row[name]), 40) for name in self._parameters), *cells])
        heading = [name.replace("latency_", "").replace("_", " ") for name in METRICS]
        return [*map(clipped, self._parameters), *heading], rows

    def _notes(self) -> list[str]:
        errors = [error for variant in self._variants for error in variant.errors.values()]
        runs = [run for variant in self._variants for run in variant.runs.values()]
        notes = [f"{self.stopped_by} These are the {len(runs):,} runs that finished."]
        notes *= bool(self.stopped_by)
        if errors:
            notes.append(
                f"{len(errors):,} runs broke off, the first with: {clipped(errors[0], 500)}"
            )
        if unfinished := sum(run.outcome == "unfinished" for run in runs):
            notes.append(f"{unfinished:,} runs were stopped with more to happen.")
        if len(self._variants) > _MOST_ROWS_SHOWN:
            notes.append(f"The table has {len(self._variants) - _MOST_ROWS_SHOWN:,} more rows.")
        return notes
