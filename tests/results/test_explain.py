"""What `explain` says, against what each recording's own description says happened."""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from helpers import RECORDED, ROOT, job
from hypothesis import given, settings
from strategies import scenarios

import flowsim
from flowsim.results.history import History
from flowsim.results.why.critical_path import CriticalPaths
from flowsim.results.why.explanation import Explanation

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


def explained(errors):
    """The explanation of a flow whose children fail with these errors."""
    children = [job(f"c{number}") for number in range(len(errors))]
    behaviors = [{"match": {"name": f"c{n}"}, "fail": error} for n, error in enumerate(errors)]
    scenario = {"flows": [job("p", *children)], "workers": WORKERS, "behaviors": behaviors}
    return flowsim.run(scenario).explain()


@pytest.mark.parametrize(
    ("errors", "findings"),
    [
        (["HTTP 500", "HTTP 401", "HTTP 429"], 3),
        (["Request failed with status code 404", "Request failed with status code 503"], 2),
        (["ffmpeg exited with code 1", "ffmpeg exited with code 137"], 2),
        (["connect ETIMEDOUT", "connect ECONNREFUSED"], 2),
        (["no user 500", "no user 401", "no user 7"], 1),
        (["c0 timed out after 5003ms", "c1 timed out after 5120ms"], 1),
    ],
)
def test_different_errors_are_kept_apart_and_all_are_shown(errors, findings):
    explanation = explained(errors)
    assert len(explanation.findings) == findings
    assert [error for error in errors if error not in repr(explanation)] == []


def test_both_ends_of_a_long_error_are_kept():
    text = repr(explained([f"Request to {'invoices/' * 500} failed with 403: token expired"]))
    assert "Request to invoices" in text
    assert "failed with 403: token expired" in text
    assert len(text) < 1000


@pytest.mark.parametrize(
    ("flow", "behavior", "unfit"),
    [
        (job("c"), {}, "DependencyOnFailure"),  # a root has no parent to spare
        (job("c", removeOnFail=True), {}, "retry"),  # it is gone
        (job("c", attempts=3), {"unrecoverable": True}, "attempts"),
        (job("c"), {"unrecoverable": True}, "attempts"),
        (job("c", attempts=3, backoff=10), {}, "add a backoff"),
    ],
)
def test_no_remedy_that_does_not_fit(flow, behavior, unfit):
    scenario = {"flows": [flow], "workers": WORKERS, "behaviors": [{"fail": "no", **behavior}]}
    (remedy,) = flowsim.run(scenario).explain().findings.remedy
    assert unfit not in remedy


def test_a_correct_step_job_has_no_findings(sim):
    def process(job, token):
        step = job.data.get("step", 0)
        job.updateData({"step": step + 1})
        if job.name == "p" and step == 0:
            parent = {"id": job.id, "queue": job.queueQualifiedName}
            job.queue.add("c", {}, {"parent": parent})
            job.moveToWaitingChildren(token)
            raise flowsim.WaitingChildrenError
        if step == 1:
            job.moveToDelayed(job.epoch_ms + 5, token)
            raise flowsim.DelayedError
        if step == 2:
            job.queue.rateLimit(100)
            raise flowsim.RateLimitError
        if step == 3:
            raise RuntimeError("once")

    sim.add_flow(job("p", attempts=2))
    sim.add_worker("q", process)
    assert_finds(sim.run(), [])


def test_a_move_by_an_operator_is_not_put_down_to_the_processor():
    move = {"at": 50, "job": "a", "call": "moveToDelayed", "args": [0]}
    scenario = {"flows": [job("a")], "workers": WORKERS, "behaviors": [{"duration": 100}]}
    result = flowsim.run({**scenario, "actions": [move]})
    assert "delayed" in list(result.timeline.to_state)
    assert_finds(result, [("worker-error", "Missing lock")])


@pytest.mark.parametrize(
    ("field", "key"), [("outside", "outside"), ("slowed_by", "slowedBy"), ("raced", "raced")]
)
def test_a_run_that_may_not_repeat_says_why(field, key):
    plain = flowsim.run({"flows": [job("a")], "workers": WORKERS})
    result = flowsim.Result(replace(plain.record, **{field: ["db.invalid:5432"]}))
    for text in (str(result), repr(result.explain())):
        assert "db.invalid:5432" in text
        assert "may not repeat" in " ".join(text.split())
    assert json.loads(result.to_json())[key] == ["db.invalid:5432"]
    assert "repeat" not in repr(plain.explain())


def test_a_failure_is_told_after_its_id_was_used_again():
    flows = [job("a", removeOnFail=True), {**job("a"), "name": "second", "at": 100}]
    behaviors = [{"match": {"name": "a"}, "fail": "first try"}]
    result = flowsim.run({"flows": flows, "workers": WORKERS, "behaviors": behaviors})
    assert_finds(result, [("failure", "first try", "used again")])


def test_an_option_that_is_newer_than_the_version_is_pointed_out():
    flow = job("p", job("c", ignoreDependencyOnFailure=True))
    record = flowsim.run({"flows": [flow], "workers": WORKERS}).record
    (finding,) = Explanation(History(replace(record, scripts="bullmq 5.1.0 (npm)"))).found
    assert "which BullMQ 5.1 does not have yet" in finding.message
    assert finding.remedy == "Upgrade to BullMQ 5.2 or later."


@pytest.mark.parametrize(
    ("worker", "child", "behavior", "expected"),
    [
        # 40 flows at once. The slowest two are the last two that the one slot gets to.
        ({}, {}, {}, ("waiting for a worker", (3800 + 3900) / 2)),
        ({"concurrency": 40}, {}, {}, ("running", 100)),
        # The last ten start in the fourth second.
        (
            {"concurrency": 40, "limiter": {"max": 10, "duration": 1000}},
            {},
            {},
            ("rate limit", 3000),
        ),
        (
            {"concurrency": 40},
            {"attempts": 2, "backoff": 700},
            {"failAttempts": 1},
            ("backoff", 700),
        ),
    ],
)
def test_the_bottleneck(worker, child, behavior, expected):
    scenario = {
        "flows": [{**job("p", job("c", **child), queue="top"), "count": 40}],
        "workers": [
            {"queueName": "q", "opts": worker},
            {"queueName": "top", "opts": {"concurrency": 40}},
        ],
        "behaviors": [{"match": {"name": "c"}, "duration": 100, **behavior}, {"duration": 50}],
    }
    explanation = flowsim.run(scenario).explain()
    assert explanation.bottleneck[:3] == ("q", *expected)
    assert "Bottleneck: queue 'q'" in repr(explanation)


def test_summed_waits_agree_with_the_steps():
    scenario = {
        "flows": [{**job("p", job("c")), "count": 30, "every": 130}],
        "workers": [{"queueName": "q", "opts": {"limiter": {"max": 2, "duration": 500}}}],
        "behaviors": [{"duration": 70}],
        "actions": [
            {"at": 1200, "queue": "q", "call": "pause"},
            {"at": 2900, "queue": "q", "call": "resume"},
        ],
    }
    history = History(flowsim.run(scenario).record)
    paths, phases = CriticalPaths(history), set()
    for flow in history.flows:
        difference = Counter()
        for job_index, phase, start, end in paths.back_from(flow.position):
            difference[job_index, phase] += end - start
        for job_index, phase, duration in paths.time_spent(flow.position):
            difference[job_index, phase] -= duration
            phases.add(phase)
        assert not any(difference.values())
    assert phases == {"running", "waiting for a worker", "rate limit", "paused"}


def test_the_bottleneck_is_that_of_the_slowest_flows():
    """In all, the 95 quick flows run for longer than the 5 slow ones."""
    scenario = {
        "flows": [{**job("quick"), "count": 95}, {**job("slow", queue="rare"), "count": 5}],
        "workers": [{"queueName": name, "opts": {"concurrency": 100}} for name in ("q", "rare")],
        "behaviors": [{"match": {"name": "slow"}, "duration": 200}, {"duration": 100}],
    }
    assert flowsim.run(scenario).explain().bottleneck == ("rare", "running", 200, 1, 5)


@pytest.mark.parametrize(
    ("actions", "phase", "duration"),
    [
        # Two jobs of a second each, added at 100 ms, for a worker with two slots.
        ([{"queue": "q", "call": "setGlobalConcurrency", "args": [1]}], "global concurrency", 1000),
        ([{"worker": "w", "call": "freeze", "args": [700]}], "blocked event loop", 600),
        (
            [{"worker": "w", "call": "crash"}, {"at": 900, "worker": "w", "call": "restart"}],
            "no live worker",
            800,
        ),
        (
            [{"worker": "w", "call": "pause"}, {"at": 500, "worker": "w", "call": "resume"}],
            "workers paused",
            400,
        ),
    ],
)
def test_why_a_job_waited(actions, phase, duration):
    scenario = {
        "flows": [{"name": "a", "queueName": "q", "count": 2, "at": 100}],
        "workers": [{"queueName": "q", "name": "w", "opts": {"concurrency": 2}}],
        "behaviors": [{"duration": 1000}],
        "actions": actions,
    }
    path = flowsim.run(scenario).explain().critical_path
    assert path[["phase", "duration"]].values.tolist() == [[phase, duration], ["running", 1000]]


def test_the_critical_path_goes_through_the_child_that_released_the_parent():
    """The parent removes the delayed child in the same millisecond as the other one fails."""
    flow = job("trip", job("flight", continueParentOnFailure=True), job("hotel", delay="1h"))
    behaviors = [
        {"match": {"name": "flight"}, "duration": 50, "fail": "sold out"},
        {"match": {"name": "trip"}, "calls": ["removeUnprocessedChildren"]},
    ]
    path = flowsim.run({"flows": [flow], "workers": WORKERS, "behaviors": behaviors}).explain()
    assert path.critical_path[["name", "phase"]].values.tolist() == [["flight", "running"]]


@pytest.mark.parametrize(
    "error",
    [
        "stalled",
        "job stalled more than allowable limit",
        "job started more than allowable limit",
        "child bull:q:c failed",
        "Job p has at least one failed child",
        "Job p has pending dependencies",
        "Unknown backoff strategy fixed",
    ],
)
def test_a_processors_error_never_passes_for_an_event(error):
    flow = job("p", job("c", ignoreDependencyOnFailure=True), attempts=2)
    result = flowsim.run({"flows": [flow], "workers": WORKERS, "behaviors": [{"fail": error}]})
    assert_finds(result, [("failure", f"'p' failed after 2 attempts with \"{error}\".")])
    assert result.explain().found[0].remedy.startswith("Fix the error.")
    assert result.flows.stalled[0] == 0
    result.expect(repeats=0)


def test_a_fault_that_was_too_short_to_lose_a_lock_is_not_blamed(sim):
    """The lock is deleted by hand. The freeze is only something that was seen."""

    async def process(job):
        if not job.stalledCounter:
            sim.world.connection.link("q", "bull").command("DEL", "a:lock")
            await asyncio.sleep(100)

    sim.add_flow(job("a"))
    worker = sim.add_worker("q", process, {"concurrency": 2})
    sim.at(10, lambda: worker.freeze(50))
    assert_finds(sim.run(), [("ran-twice", "cause is unknown", "blocked for 50ms from 10ms")])


def test_a_start_other_than_the_fixed_one_is_shown():
    scenario = {"flows": [job("a")], "workers": WORKERS}
    result = flowsim.run(scenario, start="2025-03-30T01:59:00+01:00")
    for text in (result.start, result.to_json(), str(result), repr(result.explain())):
        assert "2025-03-30T00:59:00Z" in text
    assert "start" not in flowsim.run(scenario).to_json() + str(flowsim.run(scenario))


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


def test_a_job_keeps_its_name_when_its_uuid_begins_with_that_name():
    flow = {
        "name": "c",
        "queueName": "q",
        "opts": {"jobId": "c8e426b0-a53a-43d2-940b-27e39c82b80e"},
    }
    assert "'c #c8e426b0'" in flowsim.run({"flows": [flow]}).explain().found[0].message
