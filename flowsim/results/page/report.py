"""One page with the findings, the Gantt chart and the tree. It loads nothing from elsewhere."""

import io
import json
import warnings
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from flowsim.markup import clipped, html_text
from flowsim.record import STATES
from flowsim.results.export import replacing
from flowsim.results.folding import Group, fold, folding_note
from flowsim.results.history import History, label
from flowsim.results.plots import gantt, style
from flowsim.results.spans import Array, Spans, telling_times
from flowsim.results.why.explanation import Explanation
from flowsim.times import readable

_MOST_ROWS = 250
_MOST_STEPS = 300
_MOST_HISTORIES = 1200
_MOST_CHANGES = 40
_MARK = "<!-- flowsim report -->"


class Report:
    """Shows itself in a notebook. `html` is the whole page."""

    def __init__(
        self, history: History, explanation: Explanation, unmet: list[str], title: str
    ) -> None:
        record = history.record
        groups, times = fold(history, _MOST_ROWS), telling_times(record, _MOST_STEPS)
        svg, place = _gantt(history, explanation, groups)
        data = {
            "colours": style.COLOURS,
            "times": [(time, _both_units(time)) for time in times.tolist()],
            "rows": _rows(history, groups, times),
            "gantt": place,
        }
        sampled = not {row[0] for row in record.transitions} <= set(times.tolist())
        notes = [folding_note(groups), "the slider stops at a sample of the times" * sampled]
        failures = [html_text("p", f"Not as expected: {clipped(each, 300)}") for each in unmet[:20]]
        self._height = 760 + 25 * min(len(groups), 20)
        self.html = (
            Template(_resource("report.html")).substitute(
                title=escape(title),
                provenance=escape(
                    f"Simulated by flowsim with seed {record.seed} on {record.scripts}"
                ),
                findings="".join(failures) + explanation._repr_html_(),
                gantt=svg,
                note="; ".join(filter(None, notes)),
                data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
                script=_resource("report.js"),
            )
            + _MARK
        )

    def __repr__(self) -> str:
        return f"<Report of {len(self.html):,} characters; use save(path)>"

    def _repr_html_(self) -> str:
        look = f"width:100%;height:{self._height}px;border:1px solid #ccc"
        return (
            f'<iframe sandbox="allow-scripts" style="{look}" srcdoc="{escape(self.html)}"></iframe>'
        )

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """An earlier report is replaced. Any other file is, only with `overwrite`."""
        path = Path(path)
        is_report = path.is_file() and path.read_bytes().endswith(_MARK.encode())
        with replacing(path, overwrite or is_report) as unfinished:
            unfinished.write_text(self.html, "utf-8")


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _both_units(time: int) -> str:
    return readable(time) if time < 60_000 else f"{readable(time)} ({time:,} ms)"


def _gantt(
    history: History, explanation: Explanation, tree_rows: list[Group]
) -> tuple[str, dict[str, Any]]:
    """The chart as SVG, and where the page finds its times and its rows."""
    groups = fold(history, gantt.MOST_ROWS)
    figure, output = Figure(style.figure_size(len(groups)), layout="constrained"), io.StringIO()
    ax = gantt.by_job(history, explanation.steps, figure.add_subplot(), groups)
    for number, text in enumerate(ax.get_yticklabels()):
        text.set_gid(f"row-{number}")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "flowsim"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has its own fonts
        figure.savefig(
            output, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
        )
    box, (first, last) = ax.get_position(), ax.get_xlim()
    per_millisecond = box.width / (last - first)
    row_of = {job: number for number, group in enumerate(tree_rows) for job in group.jobs}
    place = {
        "left": box.x0 - first * per_millisecond,
        "width": per_millisecond,
        "top": 1 - box.y1,
        "height": box.height,
        "rows": [row_of[group.jobs[0]] for group in groups],
    }
    svg = output.getvalue()
    return svg[svg.index("<svg") :], place


def _rows(history: History, groups: list[Group], times: Array) -> list[dict[str, Any]]:
    parts = Spans.of_jobs(history.record).by_row([group.jobs for group in groups])
    most_listed = min(_MOST_HISTORIES // max(len(groups), 1), 50)
    rows = []
    for group, spans in zip(groups, parts, strict=True):
        counts = np.array([spans.in_state(state).count_at(times) for state in STATES]).T
        changed = np.flatnonzero(np.diff(counts, axis=0, prepend=-1).any(axis=1)).tolist()
        listed = sorted(group.jobs, key=lambda job: not history.troubled[job])[:most_listed]
        rows.append(
            {
                "label": group.label,
                "depth": group.depth,
                "policy": group.policy,
                "size": len(group.jobs),
                "counts": [
                    (step, {s: n for s, n in zip(STATES, counts[step].tolist(), strict=True) if n})
                    for step in changed
                ],
                "jobs": [_job(history, job) for job in listed],
            }
        )
    return rows


def _job(history: History, index: int) -> dict[str, Any]:
    job, changes = history.jobs[index], list(history.changes(index))
    skipped = max(len(changes) - _MOST_CHANGES, 0)
    lines: list[list[object]] = [
        [_both_units(time), state, worker, attempt or None, reason and clipped(reason)]
        for time, _, _, state, worker, attempt, reason, _ in changes[skipped:]
    ]
    if skipped:
        lines.insert(0, ["…", f"{skipped:,} earlier changes"])
    return {"title": f"{label(job)} in {clipped(job.queue)}", "history": lines}
