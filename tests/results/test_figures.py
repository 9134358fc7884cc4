import io
import json
import random
from functools import partial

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
from flowsim.results.lanes import worker_lanes
from flowsim.results.plots import fonts

NAMES = ["<script>", "$x^$", "=1+1", "[red]", "销售报告"]
REASON = "</script><img src=x onerror=alert(1)>"
PLOTS = {
    "overview": flowsim.Result.plot,
    "jobs": flowsim.Result.plot_gantt,
    "workers": partial(flowsim.Result.plot_gantt, by="worker"),
    "tree": flowsim.Result.plot_tree,
    "states": flowsim.Result.plot_states,
    "utilisation": flowsim.Result.plot_utilisation,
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


def drawn(kind, result, inches=9, render=False, **options):
    """The axes of a figure or, for the overview, the figure."""
    figure = Figure(figsize=(inches, 9))
    if kind == "overview":
        shown = figure
        assert result.plot(figure=figure, **options) is figure
    else:
        figure.set_layout_engine("constrained")
        shown = figure.add_subplot()
        assert PLOTS[kind](result, ax=shown, **options) is shown
    if render:  # a missing glyph or a collapsed layout warns, which fails the test
        figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return shown


def panel(figure, label):
    (ax,) = [ax for ax in figure.axes if label in ax.get_ylabel()]
    return ax


def steps(ax):
    return [list(patch.get_data().values) for patch in ax.patches]


def row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def words(ax):
    return "\n".join(text.get_text() for text in ax.findobj(Text))


@pytest.mark.usefixtures("cjk_font")
@pytest.mark.parametrize("kind", ["overview", "jobs", "workers", "tree", "utilisation"])
def test_names_appear_as_typed(odd, kind):
    families = list(matplotlib.rcParams["font.family"])
    text = words(drawn(kind, odd, render=True))
    assert [name for name in NAMES if name not in text] == []
    assert matplotlib.rcParams["font.family"] == families


@pytest.mark.usefixtures("cjk_font")
def test_a_font_that_is_newer_than_matplotlibs_list_is_used(monkeypatch):
    manager = font_manager.fontManager
    bundled = [font for font in manager.ttflist if matplotlib.get_data_path() in font.fname]
    monkeypatch.setattr(manager, "ttflist", bundled)
    fonts._families.cache_clear()
    name = "月结 ⊕ 😀 ქ"  # no one font has all of these
    assert name in words(drawn("jobs", flowsim.run({"flows": [job(name)]}), render=True))
    fonts._families.cache_clear()


@pytest.mark.usefixtures("cjk_font")
def test_figures_show_the_right_values(odd):
    assert "$x^$ (40%)" in words(drawn("utilisation", odd))  # busy for 2 of 5 seconds
    tree = words(drawn("tree", odd, at="2.5s"))
    assert all(
        s in tree
        for s in ("<script>: failed", "$x^$: completed", "=1+1: active", "ignoreDependency")
    )
    gantt = drawn("jobs", odd)
    bars = [path.get_extents() for bar in gantt.collections for path in bar.get_paths()]
    assert {(box.x0, box.x1) for box in bars} == {(0, 1000 * n) for n in range(1, 6)}
    assert gantt.get_xlabel() == "virtual time (seconds)"


@pytest.mark.parametrize("kind", PLOTS)
def test_empty_instant_and_faulty_runs_can_be_drawn(kind):
    instant = flowsim.run({"flows": [job("a", job("b"))], "workers": [{"queueName": "q"}]})
    faulty = [flowsim.run(ROOT / f"scenarios/{name}.flow.yaml") for name in ("freeze", "scaling")]
    for result in (flowsim.Simulation().run(), instant, *faulty):
        assert "virtual time" in words(drawn(kind, result)) or kind == "tree"
    assert words(drawn(kind, faulty[0], inches=4, render=True)).strip()


def test_a_large_run_is_folded_and_says_so():
    leaves = {"name": "leaf", "queueName": "q", "count": 3000}
    flow = {"name": "link", "queueName": "q", "chain": 1000, "children": [leaves]}
    workers = [{"queueName": "q", "count": 50}]
    result = flowsim.run({"flows": [flow], "workers": workers, "behaviors": [{"duration": 10}]})
    for kind in ("jobs", "tree"):
        assert "4,000 jobs folded into 3 rows" in words(drawn(kind, result))
    assert "50 slots folded" in words(drawn("workers", result))
    assert len(result.report().html) < 500_000
    assert len(result.explain()._repr_html_()) < 5000
    image, text = result._repr_html_().split("<pre>")
    assert '<img alt="The run at a glance"' in image
    assert len(text) < 5000


@pytest.fixture(scope="module")
def shop():
    """An order comes each 10 s. `pack` takes 2 s, but 7 s for order 2, and fails for order 4."""
    flows = [
        {**job(f"order-{n}", job(f"pack-{n}", queue="packs"), queue="orders"), "at": 10_000 * n}
        for n in range(6)
    ]
    behaviors = [
        {"match": {"name": "pack-2"}, "duration": 7000},
        {"match": {"name": "pack-4"}, "duration": 2000, "fail": "torn"},
        {"match": {"name": "pack-*"}, "duration": 2000},
        {"duration": 8000},
    ]
    workers = [{"queueName": "packs"}, {"queueName": "orders", "name": "clerk"}]
    actions = [{"at": 1000, "worker": "clerk", "call": "freeze", "args": [500]}]
    return flowsim.run(
        {"flows": flows, "workers": workers, "behaviors": behaviors, "actions": actions}
    )


def test_the_overview_shows_the_right_values(shop):
    figure = drawn("overview", shop)  # 60 s in 20 bins
    arrivals, _ = steps(panel(figure, "jobs\nper minute"))
    assert [n for n, rate in enumerate(arrivals) if rate] == [0, 3, 6, 10, 13, 16]
    assert max(arrivals) == pytest.approx(40)  # two jobs in three seconds
    p95, p50 = (line.get_ydata() for line in panel(figure, "latency").lines)
    # Order 3 waits 3 s for the clerk, who is busy with order 2 until 35 s.
    assert [t for t in p50 if t > 0] == [t for t in p95 if t > 0] == [10e3, 10e3, 15e3, 13e3, 10e3]
    packs, orders = steps(panel(figure, "waiting"))
    assert (any(packs), [n for n, peak in enumerate(orders) if peak]) == (False, [10, 11])
    assert steps(panel(figure, "failures")) == [[0] * 14 + [1] + [0] * 5]
    for part in ("packs (28%)", "orders (67%)", "1 failed", "freeze clerk", "frozen or cut off"):
        assert part in words(figure)


def test_a_figure_can_be_narrowed(shop):
    slowest = drawn("jobs", shop, flow="slowest")
    assert row_labels(slowest) == ["order-2", "pack-2"]
    assert slowest.get_xlim() == pytest.approx((20_000, 35_000), abs=400)
    assert "the flow of 'order-2'" in words(slowest)
    assert row_labels(drawn("jobs", shop, flow="pack-1")) == ["order-1", "pack-1"]
    assert row_labels(drawn("jobs", shop, flow="slowest", start="36s")) == ["order-3"]
    assert row_labels(drawn("jobs", shop, queue="packs", start="11s", end="25s")) == [
        "pack-1",
        "pack-2",
    ]
    assert row_labels(drawn("workers", shop, queue="bull:orders")) == ["clerk"]
    assert "pack-2: active" in words(drawn("tree", shop, end="25s"))
    assert "packs (70%)" in words(drawn("utilisation", shop, start="20s", end="30s"))
    assert steps(drawn("states", shop, flow="order-0", queue="packs"))[-1] == [1, 1, 1]
    assert "orders" not in words(drawn("overview", shop, queue="packs"))
    assert "seconds after 55s" in drawn("states", shop, start="55s").get_xlabel()


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ({"queue": "pakcs"}, "no queue 'pakcs'.*'packs'"),
        ({"flow": "ordr-1"}, "no job 'ordr-1'.*'order-1'"),
        ({"flow": "order-0", "start": "30s"}, "no flow 'order-0' is in"),
        ({"start": "2m"}, "no time to show from 2m to 1m"),
        ({"start": "soon"}, "start"),
        ({"qeue": "packs"}, "'queue'"),
    ],
)
def test_a_narrowing_that_fits_nothing_is_refused(shop, only, message):
    with pytest.raises(flowsim.InputError, match=message):
        shop.plot(figure=Figure(), **only)


def test_a_worker_that_replaces_another_reuses_its_row():
    actions = [
        {"at": at, "worker": "w", "call": "scale", "args": [count]}
        for at, count in ((100, 1), (200, 2), (300, 1), (400, 3))
    ]
    flows = [{"name": "job", "queueName": "q", "count": 60}]
    workers = [{"queueName": "q", "name": "w", "count": 2}]
    scenario = {"flows": flows, "workers": workers, "behaviors": [{"duration": 20}]}
    result = flowsim.run({**scenario, "actions": actions})
    assert row_labels(ax := drawn("workers", result)) == ["w-1", "w-2 +2", "w-5"]
    assert "start or stop" in words(ax)
    assert "fault" not in words(ax)


def test_a_rolling_deploy_keeps_the_rows_although_new_workers_start_first():
    deploy = {"at": 100, "worker": "w", "call": "deploy", "args": [{"startup": 50}]}
    result = flowsim.run(
        {
            "flows": [{"name": "job", "queueName": "q", "count": 60}],
            "workers": [{"queueName": "q", "name": "w", "count": 3}],
            "behaviors": [{"duration": 40}],
            "actions": [deploy],
        }
    )
    lanes = [lane.names for lane in worker_lanes(result.record)]
    assert lanes == [["w-1", "w-4"], ["w-2", "w-5"], ["w-3", "w-6"]]
    (bars,) = panel(drawn("overview", result), "workers").collections
    assert sorted(round(path.get_extents().y0) for path in bars.get_paths()) == [0, 0, 1, 1, 2, 2]


def test_utilisation_follows_a_change_of_concurrency(sim):
    worker = sim.add_worker("q", duration=1000)
    sim.add_flow(job("top", *(job(f"child-{n}") for n in range(6)), queue="other"))
    sim.run_until(1000)
    worker.concurrency = 4
    # As in Node, the new slots are filled only once the running job ends.
    assert steps(drawn("utilisation", sim.run())) == [[1, 0.25, 1]]


def test_the_trace_has_a_slice_for_each_attempt_and_links_to_parents(tmp_path):
    children = job("slow"), job("flaky", attempts=2), job("instant"), job("lost", queue="far")
    scenario = {
        "flows": [job("top", *children)],
        "workers": [
            {"queueName": "q", "name": "w", "opts": {"concurrency": 2}},
            {
                "queueName": "far",
                "name": "v",
                "opts": {"lockDuration": 100, "stalledInterval": 100},
            },
        ],
        "behaviors": [
            {"match": {"name": "slow"}, "duration": 500},
            {"match": {"name": "flaky"}, "duration": 100, "fail": "oops", "failAttempts": 1},
            {"match": {"name": "lost"}, "duration": 50},
        ],
        "actions": [{"at": 20, "worker": "v", "call": "restart"}],
    }
    flowsim.run(scenario).to_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    found = [
        (tracks[s["tid"]], s["name"], round(s["dur"] / 1000), s["args"]["became"]) for s in slices
    ]
    assert sorted(found) == [
        ("v", "lost", 20, "waiting"),
        ("v", "lost", 50, "completed"),
        ("w (slot 1)", "slow", 500, "completed"),
        ("w (slot 1)", "top", 0, "completed"),
        ("w (slot 2)", "flaky", 100, "completed"),
        ("w (slot 2)", "flaky", 100, "waiting"),
        ("w (slot 2)", "instant", 0, "completed"),
    ]

    def enclosing(event):
        on_track = (s for s in slices if s["tid"] == event["tid"])
        (only,) = [s for s in on_track if s["ts"] < event["ts"] < s["ts"] + s["dur"]]
        return only["name"], only["args"]["became"]

    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert sorted(map(enclosing, starts.values())) == [
        (name, "completed") for name in ("flaky", "instant", "lost", "slow")
    ]
    assert [enclosing(ends[link]) for link in starts] == [("top", "completed")] * 4
    assert [e["name"] for e in events if e["ph"] == "i"] == ["crash of v", "restart of v"]
    assert [
        e["args"]["jobs"] for e in events if e["ph"] == "C" and e["pid"] == slices[-1]["pid"]
    ] == [1, 0]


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
    assert "<img" not in odd._repr_html_()
    assert len(root._repr_html_()) < 5000
