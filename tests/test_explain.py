"""What `explain` says, against what each recording's own description says happened."""

import asyncio
from itertools import pairwise

import pytest
from helpers import RECORDED, ROOT, job
from hypothesis import given, settings
from strategies import scenarios

import flowsim

WORKERS = [{"queueName": "q"}]

# For each finding, its kind and then words that its sentence must have.
EXPECTED = {
    "backoff-exponential": [("failure", "'a' failed after 3 attempts", "up to 'p'")],
    "clean-other-queue": [("cleared-children", "clean", "'report'", "released")],
    "clean-same-queue": [("cleared-children", "clean", "'p'", "deleted")],
    "continue-parent-active-sibling": [
        ("pending-sibling", "'report'", "'inventory' was still active"),
        ("work-after-failure", "'inventory'"),
    ],
    "crash-fails-parent": [("stalled-too-often", "'a'", "up to 'p'")],
    "crash-no-worker-left": [("crashed-worker", "'a' was active on 'first'")],
    "crash-recovers": [("ran-twice", "'a'")],
    "default-policy-stuck": [("failed-child", "'refunds'", "no failure policy", "'report' waits")],
    "dynamic-child-fails-parent": [("failure", "'a'", "up to 'p'")],
    "fail-parent": [("failure", "'refunds'"), ("work-after-failure", "'inventory'")],
    "fail-parent-cascade": [("failed-child", "'upper' failed because 'leaf'", "'top' waits")],
    "fail-parent-is-lazy": [("failure", "'refunds'", "up to 'report'")],
    "fail-parent-skips-attempts": [("failure", "'a'", "up to 'p'")],
    "no-worker-for-parent": [("no-worker", "'report'", "queue 'parent'")],
    "remove-on-complete-root": [("leftovers", "'p' was removed", "2 jobs")],
    "remove-on-fail-releases-parent": [("removed-on-fail", "'refunds'", "'report' went on")],
    "remove-on-fail-root": [("failure", "'a'"), ("leftovers", "'a' is still in Redis")],
    "resubmit-partly-done": [("dropped-add", "'a'")],
    "shared-child": [("other-parent", "'x' already belonged to 'p1'", "'p2'")],
    "submit-twice": [("dropped-add", "4 jobs")],
}


def assert_finds(result, expected):
    findings = result.explain().findings
    assert list(findings.kind) == [kind for kind, *_ in expected]
    for message, (_, *words) in zip(findings.message, expected, strict=True):
        assert [word for word in words if word not in message] == [], message


@pytest.mark.parametrize(
    "path", [path for path in RECORDED if "random" not in path.stem], ids=lambda path: path.stem
)
def test_recorded_cases(path):
    assert_finds(flowsim.run(path), EXPECTED.get(path.stem, []))


def assert_is_explained(result):
    """Each flow that is stuck or failed has a cause, and the critical path has no gap."""
    explanation, roots = result.explain(), result.jobs.query("depth == 0")
    troubled = roots[~roots.state.isin(["completed", "removed"])]
    assert explanation.findings.flows.sum() >= len(troubled)
    assert (explanation.findings.flows.sum() > 0) == (result.outcome != "completed")
    path = list(explanation.critical_path.itertuples())
    assert all(one.end == other.start for one, other in pairwise(path))
    finishes = result.completion_order[result.completion_order.job_id.isin(roots.job_id)]
    assert sum(step.duration for step in path) == (finishes.time.max() if len(finishes) else 0)


@pytest.mark.parametrize(
    "path", [path for path in RECORDED if "random" in path.stem], ids=lambda path: path.stem
)
def test_generated_recordings(path):
    assert_is_explained(flowsim.run(path))


@settings(max_examples=150)
@given(scenarios())
def test_random_scenarios(scenario):
    assert_is_explained(flowsim.run(scenario))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"behaviors": [{"fail": "no"}]},
            ("lazy-failure", "'top'", "child bull:q:child failed", "queue 'other' has none"),
        ),
        ({"actions": [{"queue": "q", "call": "pause"}]}, ("paused-queue", "'child'")),
        ({"actions": [{"worker": "w", "call": "close"}]}, ("workers-stopped", "closed")),
        ({"actions": [{"worker": "w", "call": "crash"}]}, ("crashed-worker", "'child'")),
        (
            {"actions": [{"queue": "q", "call": "setGlobalConcurrency", "args": [0]}]},
            ("queue-full", "'child'"),
        ),
    ],
)
def test_other_causes(changes, expected):
    flow = job("top", job("child", failParentOnFailure=True), queue="other")
    scenario = {"flows": [flow], "workers": [{"queueName": "q", "name": "w"}], **changes}
    assert_finds(flowsim.run(scenario), [expected])


def test_a_processor_that_never_returns(sim):
    async def process(job):
        await asyncio.Event().wait()

    sim.add_flow(job("top", job("a"), job("b")))
    sim.add_worker("q", process)
    assert_finds(sim.run(), [("hung-processor", "'a'"), ("queue-full", "'b'")])


def test_many_jobs_with_one_cause_are_one_finding(sim):
    def process(job):
        raise RuntimeError(f"no row {job.id} in shard {len(job.id)}")

    for number in range(20):
        sim.add_flow(job(f"p{number}", *(job(f"c{number}x{n}") for n in range(30))))
    sim.add_worker("q", process)
    assert sim.run().explain().findings[["jobs", "flows"]].values.tolist() == [[600, 20]]


def test_a_long_chain_is_shortened():
    flow = job("top", {**job("link", failParentOnFailure=True), "chain": 5000})
    result = flowsim.run({"flows": [flow], "workers": WORKERS, "behaviors": [{"fail": "no"}]})
    (chain,) = result.explain().findings.query("flows > 0").chain
    assert chain.startswith("'top' (failed) → 'link-1' (failed)")
    assert chain.endswith(
        "4,995 more → 'link-4998' (failed) → 'link-4999' (failed) → 'link-5000' (failed)"
    )


def test_the_critical_path_is_split_by_what_was_waited_for():
    """One start a second. `flaky` starts second, fails, backs off, and finds the worker busy."""
    result = flowsim.run(
        {
            "flows": [
                job("top", job("first"), job("flaky", attempts=2, backoff=1500), queue="top"),
                {**job("hog"), "at": 2400},
            ],
            "workers": [
                {"queueName": "q", "opts": {"limiter": {"max": 1, "duration": 1000}}},
                {"queueName": "top"},
            ],
            "behaviors": [
                {"match": {"name": "flaky"}, "duration": 100, "failAttempts": 1},
                {"match": {"name": "hog"}, "duration": 1600},
                {"duration": 200},
            ],
        }
    )
    assert result.explain().critical_path[["name", "phase", "end"]].values.tolist() == [
        ["flaky", "waiting for a worker", 200],
        ["flaky", "rate limit", 1000],
        ["flaky", "running", 1100],
        ["flaky", "backoff", 2600],
        ["flaky", "waiting for a worker", 4000],
        ["flaky", "running", 4100],
        ["top", "running", 4300],
    ]


def test_comparing_policies():
    """`flight` fails at 200 ms, while `hotel` runs until 600."""
    table = flowsim.compare(ROOT / "scenarios/compensation-race.flow.yaml").table
    assert table.astype(object).fillna(-1).values.tolist() == [
        ["default", "stuck", 600, -1, 800, "nothing: never started"],
        ["failParentOnFailure", "failed", 600, 200, 800, "nothing: failed without running"],
        ["ignoreDependencyOnFailure", "completed", 600, 600, 200, "1 completed, 1 failed"],
        ["removeDependencyOnFailure", "completed", 600, 600, 200, "1 completed"],
        ["continueParentOnFailure", "failed", 600, 200, 800, "1 failed, 1 pending"],
    ]


def test_each_policy_gets_the_same_draws():
    comparison = flowsim.compare(ROOT / "scenarios/random-load.flow.yaml", "reserve", seed=3)
    draws = [list(r.jobs.query("name == 'reserve'").run_time) for r in comparison.results.values()]
    assert len(set(draws[0])) > 50
    assert all(each == draws[0] for each in draws)


def test_a_diff_starts_where_the_runs_part():
    results = flowsim.compare(ROOT / "scenarios/default-policy-hangs.flow.yaml").results
    assert not results["default"].diff(results["default"])
    difference = results["default"].diff(results["failParentOnFailure"])
    _, left, right = difference.first_divergence
    assert (left, right.time, right.from_state, right.to_state) == (
        None,
        200,
        "waiting-children",
        "waiting",
    )
    assert ["report", "state", "waiting-children", "failed"] in difference.jobs.iloc[
        :, 1:
    ].values.tolist()
