import io
import random

import matplotlib
import pytest
from helpers import ROOT, job
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

import flowsim
from flowsim.results.folding import fold
from flowsim.results.plots import fonts

NAMES = ["<script>", "$x^$", "=1+1", "[red]", "销售报告"]
REASON = "</script><img src=x onerror=alert(1)>"
PLOTS = {
    "jobs": lambda result, ax: result.plot_gantt(ax=ax),
    "workers": lambda result, ax: result.plot_gantt("worker", ax=ax),
    "tree": lambda result, ax: result.plot_tree(ax=ax),
    "states": lambda result, ax: result.plot_states(ax=ax),
    "utilisation": lambda result, ax: result.plot_utilisation(ax=ax),
}


@pytest.fixture(scope="module")
def odd():
    """Each name is a job, a queue and a worker. Job n runs for n+1 seconds, and the first fails."""
    children = [{"name": name, "queueName": name} for name in NAMES]
    children[0]["opts"] = {"ignoreDependencyOnFailure": True}
    behaviors = [{"match": {"name": n}, "duration": 1000 * i} for i, n in enumerate(NAMES, 1)]
    behaviors[0]["fail"] = REASON
    workers = [{"queueName": name, "name": name} for name in NAMES]
    return flowsim.run(
        {"flows": [job("top", *children)], "workers": workers, "behaviors": behaviors}
    )


def drawn(plot, result):
    ax = Figure(layout="constrained", figsize=(9, 6)).add_subplot()
    assert plot(result, ax) is ax
    ax.figure.savefig(io.BytesIO(), format="png")  # a missing glyph warns, which fails the test
    return ax


def words(ax):
    return "\n".join(text.get_text() for text in ax.findobj(Text))


@pytest.mark.usefixtures("cjk_font")
@pytest.mark.parametrize("kind", ["jobs", "workers", "tree", "utilisation"])
def test_names_appear_as_typed(odd, kind):
    families = list(matplotlib.rcParams["font.family"])
    text = words(drawn(PLOTS[kind], odd))
    assert [name for name in NAMES if name not in text] == []
    assert matplotlib.rcParams["font.family"] == families


@pytest.mark.usefixtures("cjk_font")
def test_a_font_that_is_newer_than_matplotlibs_list_is_used(monkeypatch):
    manager = font_manager.fontManager
    bundled = [font for font in manager.ttflist if matplotlib.get_data_path() in font.fname]
    monkeypatch.setattr(manager, "ttflist", bundled)
    fonts._families.cache_clear()
    name = "月结 ⊕ 😀 ქ"  # no one font has all of these
    assert name in words(drawn(PLOTS["jobs"], flowsim.run({"flows": [job(name)]})))
    fonts._families.cache_clear()


@pytest.mark.usefixtures("cjk_font")
def test_figures_show_the_right_values(odd):
    assert "$x^$ (40%)" in words(drawn(PLOTS["utilisation"], odd))  # busy for 2 of 5 seconds
    tree = words(drawn(lambda result, ax: result.plot_tree("2.5s", ax=ax), odd))
    assert all(
        s in tree
        for s in ("<script>: failed", "$x^$: completed", "=1+1: active", "ignoreDependency")
    )
    gantt = drawn(PLOTS["jobs"], odd)
    bars = [path.get_extents() for bar in gantt.collections for path in bar.get_paths()]
    assert {(box.x0, box.x1) for box in bars} == {(0, 1000 * n) for n in range(1, 6)}
    assert gantt.get_xlabel() == "virtual time (seconds)"


@pytest.mark.parametrize("kind", PLOTS)
def test_empty_instant_and_faulty_runs_can_be_drawn(kind):
    instant = flowsim.run({"flows": [job("a", job("b"))], "workers": [{"queueName": "q"}]})
    faulty = [flowsim.run(ROOT / f"scenarios/{name}.flow.yaml") for name in ("freeze", "scaling")]
    for result in (flowsim.Simulation().run(), instant, *faulty):
        assert drawn(PLOTS[kind], result).get_title("left")


def test_a_large_run_is_folded_and_says_so():
    leaves = {"name": "leaf", "queueName": "q", "count": 3000}
    flow = {"name": "link", "queueName": "q", "chain": 1000, "children": [leaves]}
    workers = [{"queueName": "q", "count": 50}]
    result = flowsim.run({"flows": [flow], "workers": workers, "behaviors": [{"duration": 10}]})
    for kind in ("jobs", "tree"):
        assert "4,000 jobs folded into 3 rows" in words(drawn(PLOTS[kind], result))
    assert "50 slots folded" in words(drawn(PLOTS["workers"], result))
    assert len(result.report().html) < 500_000
    assert max(len(result._repr_html_()), len(result.explain()._repr_html_())) < 5000


@given(st.integers(0, 1000), st.integers(1, 300), st.integers(1, 300), st.integers(3, 40))
def test_folding_keeps_each_job_once_within_the_limit(seed, size, reach, most_rows):
    chance, nodes, roots = random.Random(seed), [], []
    for _ in range(size):
        node = {
            "name": chance.choice("abcdefghijklm"[: seed % 13 + 1]),
            "queueName": "q",
            "children": [],
        }
        is_root = not nodes or chance.random() < 0.02
        (roots if is_root else chance.choice(nodes[-reach:])["children"]).append(node)
        nodes.append(node)
    rows = fold(flowsim.run({"flows": roots}).history, most_rows)
    assert sorted(job for row in rows for job in row.jobs) == list(range(size))
    assert len(rows) <= most_rows
    assert len(rows) == size or size > most_rows


def test_names_that_differ_only_at_the_end_get_different_labels():
    names = [f"{'a-long-name-' * 8}{end}" for end in ("eu", "us")]
    result = flowsim.run({"flows": [{"name": name, "queueName": "q"} for name in names]})
    assert [row.label[-7:] for row in fold(result.history, 10)] == ["name-eu", "name-us"]


def test_html_reprs_escape(sim, odd):
    root = sim.add_flow({"name": "<script>", "queueName": "<b>", "data": "x" * 100_000}).job
    for shown in (root, sim, odd, odd.explain(), odd.report()):
        assert "<script>" not in shown._repr_html_()
        assert "<b>" not in shown._repr_html_()
    assert len(root._repr_html_()) < 5000
