"""Scenarios on BullMQ 4 and 5, played by those versions' own clients."""

import json
import shutil

import psutil
import pytest
from helpers import ROOT, assert_timeline_is_whole, history, job
from typer.testing import CliRunner

import flowsim
from conformance.generate import random_scenario
from flowsim.cli import app
from flowsim.results.why.versions import FIRST_RELEASE, Version

pytestmark = pytest.mark.usefixtures("node_and_redis")

PACKAGES = ROOT / "node_modules"
OLDER = ["bullmq4", "bullmq5.1", "bullmq5.34", "bullmq5"]


@pytest.fixture(scope="module", params=OLDER)
def package(request):
    return request.param


def run(scenario, package="bullmq4", **options):
    return flowsim.run(scenario, bullmq=PACKAGES / package, progress=False, **options)


def failing_child(**opts):
    return {
        "flows": [job("parent", job("child", **opts), queue="top")],
        "workers": [{"queueName": "q"}, {"queueName": "top", "at": 500}],
        "behaviors": [{"match": {"name": "child"}, "duration": 100, "fail": "broken"}],
    }


def test_older_versions_fail_a_parent_at_once(package):
    """Later versions leave the failure to the parent's worker."""
    result = run(failing_child(failParentOnFailure=True), package)
    assert history(result, "parent")[-1] == (500 if package == "bullmq5" else 100, "failed")
    version = json.loads((PACKAGES / package / "package.json").read_text())["version"]
    assert result.scripts == f"bullmq {version} (npm)"


def test_pauses_priorities_and_a_weeks_backoff(package):
    retried = job("retried", attempts=2, backoff="7d")
    scenario = {
        "flows": [job("low", priority=2), job("high", priority=1), retried],
        "workers": [{"queueName": "q"}],
        "behaviors": [{"match": {"name": "retried"}, "failAttempts": 1}, {"duration": 100}],
        "actions": [{"queue": "q", "call": "pause"}, {"at": 1000, "queue": "q", "call": "resume"}],
    }
    result, week = run(scenario, package), 7 * 86_400_000
    assert history(result, "high") == [(0, "prioritized"), (1000, "active"), (1100, "completed")]
    assert history(result, "low")[1:] == [(1100, "active"), (1200, "completed")]
    assert history(result, "retried")[:3] == [(0, "waiting"), (1000, "active"), (1000, "delayed")]
    assert history(result, "retried")[-1] == (1000 + week, "completed")


def test_each_worker_crashes_and_freezes_by_itself(package):
    opts = {"lockDuration": 1000, "stalledInterval": 700}
    scenario = {
        "flows": [job("a"), job("b", queue="other")],
        "workers": [
            {"queueName": "q", "name": "doomed", "opts": opts},
            {"queueName": "q", "name": "spare", "at": 50, "opts": opts},
            {"queueName": "other", "name": "slow"},
        ],
        "behaviors": [{"duration": 200}],
        "actions": [
            {"at": 100, "worker": "doomed", "call": "crash"},
            {"at": 100, "worker": "slow", "call": "freeze", "args": [5000]},
        ],
    }
    result = run(scenario, package)
    # The spare worker's check at 750 marks the job, and its next finds the lock gone.
    again = 5050 if package == "bullmq5.1" else 1450  # its check sets no marker, so a poll finds it
    assert history(result, "a")[2:4] == [(1450, "waiting"), (again, "active")]
    assert history(result, "b")[-1] == (5100, "completed")
    assert [finding.kind for finding in result.explain().found] == ["ran-twice"]


def test_random_runs_are_whole_and_name_no_option_that_is_missing(package):
    for seed in range(4):
        result = run(random_scenario(seed), package)
        assert_timeline_is_whole(json.loads(result.to_json()))
        missing = [name for name in FIRST_RELEASE if not Version(result.scripts).has(name)]
        found = result.explain().found
        assert not [name for name in missing for finding in found if name in finding.remedy]
        assert result.outcome == "completed" or any(finding.roots for finding in found)


def test_an_option_or_method_that_the_version_lacks():
    scenario = failing_child(ignoreDependencyOnFailure=True)
    scenario["actions"] = [{"job": "parent", "call": "removeUnprocessedChildren"}]
    result = run(scenario)
    assert result.outcome == "stuck"
    assert "BullMQ 4.18 does not have yet" in result.explain().found[0].message
    assert "has no Job.removeUnprocessedChildren" in result.record.calls[0].error


def test_the_versions_own_rules_say_which_ids_are_allowed():
    scenario = {"flows": [job("order:7")], "workers": [{"queueName": "q"}]}
    assert history(run(scenario), "order:7")[-1] == (0, "completed")
    with pytest.raises(flowsim.InputError, match="refuses the flow 'order:7': Custom Id cannot"):
        run(scenario, "bullmq5")


def test_a_sibling_that_is_still_active_after_its_parent_has_failed():
    scenario = failing_child(failParentOnFailure=True) | {"until": 200}
    scenario["flows"][0]["children"].append(job("slow"))
    scenario["behaviors"].append({"duration": 1000})
    assert "work-after-failure" in [finding.kind for finding in run(scenario).explain().found]


def test_a_run_that_is_over_before_until_is_not_unfinished():
    scenario = {"flows": [job("a")], "workers": [{"queueName": "q"}], "until": 1000}
    assert run(scenario).outcome == "completed"
    assert run(scenario | {"behaviors": [{"duration": 2000}]}).outcome == "unfinished"


def test_a_reused_process_gives_the_same_bytes():
    first = run(random_scenario(1)).to_json()
    processes = len(psutil.Process().children())
    with flowsim.load(random_scenario(2), bullmq=PACKAGES / "bullmq4") as abandoned:
        abandoned.run_until(1000)
    assert run(random_scenario(1)).to_json() == first
    assert len(psutil.Process().children()) == processes


def test_what_only_flowsims_own_client_can_do_is_refused():
    scenario = {"flows": [job("a")], "workers": [{"queueName": "q"}]}
    with pytest.raises(flowsim.InputError, match="cannot call Python processors"):
        run(scenario, processors={"q": print})
    with pytest.raises(flowsim.InputError, match="Leave out `engine`"):
        run(scenario, engine="fakeredis")
    with pytest.raises(flowsim.InputError, match=r"Put the flows, workers and calls in a scenario"):
        flowsim.Simulation(bullmq=PACKAGES / "bullmq4").add_flow(job("a"))
    scenario["workers"][0]["opts"] = {"settings": {"backoffStrategy": max}}
    with pytest.raises(flowsim.InputError, match="as a list of delays"):
        run(scenario)


def test_a_copy_without_its_dependencies(tmp_path):
    shutil.copytree(PACKAGES / "bullmq4/dist/cjs", tmp_path / "dist/cjs")
    shutil.copy(PACKAGES / "bullmq4/package.json", tmp_path)
    with pytest.raises(flowsim.InputError, match=r"Node cannot load .*Cannot find module"):
        flowsim.run({"flows": [job("a")]}, bullmq=tmp_path)


def test_diff_shows_what_an_upgrade_changes(tmp_path):
    def diff(scenario, *options):
        (tmp_path / "s.json").write_text(json.dumps(scenario))
        done = CliRunner().invoke(app, ["diff", str(tmp_path / "s.json"), *map(str, options)])
        return done.exit_code, done.output

    old, new = ["--bullmq", PACKAGES / "bullmq4"], ["--to", PACKAGES / "bullmq5"]
    for options in (old, old + new):
        status, output = diff(failing_child(ignoreDependencyOnFailure=True), *options)
        assert status == 1
        assert "on bullmq 4.18" in output
        assert "parent: state waiting-children → completed" in output
    adding = {
        "flows": [job("parent")],
        "workers": [{"queueName": "q", "count": 2}],
        "behaviors": [
            {"match": {"name": "parent"}, "addChildren": [job("child")]},
            {"duration": 9},
        ],
    }
    assert diff(adding, *new)[0] == 0
    assert diff(adding)[0] == 2


@pytest.mark.parametrize(("package", "start"), [("bullmq4", 1500), ("bullmq5", 500)])
def test_an_older_worker_that_is_rate_limited_waits_for_its_running_job(package, start):
    """As on a real Redis. The window ends at 500 ms, and the slow job at 1,500 ms."""
    opts = {"concurrency": 3, "limiter": {"max": 2, "duration": 500}}
    scenario = {
        "flows": [{"name": name, "queueName": "q"} for name in ("slow", "quick", "next")],
        "workers": [{"queueName": "q", "opts": opts}],
        "behaviors": [{"match": {"name": "slow"}, "duration": 1500}, {"duration": 100}],
    }
    jobs = run(scenario, package).jobs
    assert jobs.started_at[jobs.name == "next"].item() == pytest.approx(start, abs=5)
