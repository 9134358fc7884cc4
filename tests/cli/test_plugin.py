import json
import shlex
import subprocess
import sys

import pytest
from helpers import job

FINE = json.dumps({"flows": [job("x")], "workers": [{"queueName": "q"}]})
# About half of all seeds leave the parent stuck.
FLAKY = json.dumps(
    {
        "flows": [job("parent", job("child"))],
        "workers": [{"queueName": "q"}],
        "behaviors": [{"match": {"name": "child"}, "failRate": 0.5, "fail": "down"}],
    }
)


@pytest.fixture
def project(pytester):
    def make(files):
        for name, text in files.items():
            (pytester.path / name).write_text(text)
        return pytester.runpytest_subprocess

    return make


def test_scenario_files_are_tests_and_others_are_not(project):
    stuck = json.dumps({"flows": [job("x")]})
    files = {
        "a.flow.json": FINE,
        "b.flow.yml": FINE,
        "c.flow.yaml": stuck,
        "d.flow.yaml": "flow: 1",
    }
    outcome = project({**files, "compose.yaml": "services: 1", "flow.json": "{"})()
    outcome.assert_outcomes(passed=2, failed=2)
    outcome.stdout.fnmatch_lines(
        [
            "Not as expected: no flow should end stuck, but the outcome is stuck",
            "Cause: 'x' is in queue 'q', which has no worker.",
            "Timeline of the jobs involved:",
            "0 * x * waiting",
            "Replay: pytest c.flow.yaml::scenario --flowsim-seed=0",
            "*d.flow.yaml: line 1: flow: unknown key 'flow'. Did you mean 'flows'?",
        ]
    )


@pytest.mark.slow
def test_seeds_reports_xdist_and_replay(project, pytester):
    test = """
import pytest

@pytest.mark.parametrize("size", [1])
def test_quick(simulation, size):
    simulation.queue("q").add("x")
    simulation.add_worker("q", duration={"distribution": "uniform", "min": 0, "max": 100})
    assert simulation.run().end_time < 50
"""
    run = project({"a.flow.json": FLAKY, "test_a.py": test})
    outcome = run(
        "-n", "2", "--flowsim-seeds=8", "--flowsim-reports=out", "--flowsim-engine=fakeredis"
    )
    counts = outcome.parseoutcomes()
    assert counts["passed"] + counts["failed"] == 16
    assert 2 < counts["failed"] < 14
    assert len(list(pytester.path.glob("out/*.html"))) == counts["failed"]
    replays = [line for line in outcome.outlines if line.startswith("Replay: ")]
    for name in ("a.flow.json", "test_a.py"):
        command = next(line for line in replays if f"{name}::" in line)
        run(*shlex.split(command)[2:]).assert_outcomes(failed=1)


def test_processors_from_a_hook(project):
    hook = """
def check(job):
    assert job.id == "y"

def pytest_flowsim_processors(path):
    if path.name == "a.flow.json":
        return {"q": check}
"""
    outcome = project({"a.flow.json": FINE, "b.flow.json": FINE, "conftest.py": hook})()
    outcome.assert_outcomes(passed=1, failed=1)
    outcome.stdout.fnmatch_lines(["*assert 'x' == 'y'", "Timeline*", "Replay: pytest a.flow.json*"])


@pytest.mark.asyncio
async def test_the_fixture_in_an_async_test(simulation):
    async def process(job):
        return await job.getState()

    simulation.add_flow(job("x"))
    simulation.add_worker("q", process)
    simulation.run().expect(jobs={"x": {"returnValue": "active"}})


@pytest.mark.slow
def test_timeline_snapshots(project):
    test = """
def test_timeline(simulation, snapshot):
    simulation.queue("q").add("mail")
    simulation.add_worker("q", duration=DURATION)
    assert simulation.run().timeline_text() == snapshot
"""
    run = project({"test_a.py": test.replace("DURATION", "100")})
    run("--snapshot-update").assert_outcomes(passed=1)
    run().assert_outcomes(passed=1)
    outcome = project({"test_a.py": test.replace("DURATION", "2_50")})(
        "-vv", "--snapshot-no-colors"
    )
    outcome.stdout.fnmatch_lines(["*- *100 *mail #1 *completed*", "*+ *250 *mail #1 *completed*"])


def test_loading_the_plugin_is_light():
    code = "import sys, flowsim.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "matplotlib", "lupa", "pydantic", "redis"} & set(loaded) == set()


def test_a_failures_report_has_no_password(pytester):
    pytester.makepyfile("""
def test_it(simulation):
    def process(job):
        raise ConnectionError("cannot reach redis://app:hunter2@redis.invalid")
    simulation.queue("q").add("x")
    simulation.add_worker("q", process)
    simulation.run().expect(outcome="completed")
""")
    outcome = pytester.runpytest_subprocess()
    outcome.assert_outcomes(failed=1)
    assert "redis://app:***@redis.invalid" in outcome.stdout.str()
    assert "hunter2" not in outcome.stdout.str()


def test_a_start_reaches_the_fixture_and_the_replay(project):
    test = """
def test_dated(simulation):
    assert simulation.queue("q").add("x").timestamp != 1_000_000_000_000

def test_with_a_run_of_its_own():
    import flowsim
    flowsim.run({"flows": [{"name": "x", "queueName": "q"}]}).expect()
"""
    run = project({"test_dated.py": test})
    outcome = run("--flowsim-start", "2001-09-09T01:46:40")
    outcome.stdout.fnmatch_lines(["Replay: *-seed=0 --flowsim-start=2001-09-09T01:46:40Z"] * 2)
