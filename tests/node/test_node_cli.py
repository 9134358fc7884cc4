"""Node applications from the command line and from pytest."""

import json

import pytest
from node_helpers import START
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.node.commands import read_commands

TICK = "setInterval(() => say(Date.now() - START), 60000);"


def cli(*args):
    return CliRunner().invoke(app, list(args))


def test_names_and_variables(project):
    given = ["PORT=1 node a.js", "api=PORT=2 npm start", "npx tsx src/a.ts", "npm run x"]
    assert read_commands(given) == [
        *[("a", "PORT=1 node a.js"), ("api", "PORT=2 npm start")],
        *[("a-2", "npx tsx src/a.ts"), ("node", "npm run x")],
    ]


def test_output_passes_through_and_leaves_json_alone(project):
    project.write("my app.js", TICK, bullmq=False)
    plain = cli("run", "my app.js", "--start", START, "--until", "90s")
    assert (plain.exit_code, plain.stdout.splitlines()[0]) == (0, "> [60000]")
    as_json = cli("run", "--node", "node 'my app.js'", "--start", START, "--until", "90s", "--json")
    assert (json.loads(as_json.stdout)["endTime"], as_json.stderr) == (90_000, "> [60000]\n")


def test_an_application_that_fails_gives_status_1(project):
    ran = cli("explain", project.write("app.js", "say('bye'); process.exit(7);", bullmq=False))
    assert ran.exit_code == 1
    assert "app exited with status 7" in ran.stderr
    assert "bye" in ran.stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "give a scenario, an application or --node"),
        (["missing.js"], "there is no file missing.js"),
        (["main.ts"], "npx tsx main.ts"),
        (["--node", "bun main.ts"], "not bun"),
        (["--node", "api="], "has no command"),
        (["--node", "node 'a.js"], "cannot be read"),
        (["--node", "no-such-program"], "not found"),
        (["--node", "true"], "without running a Node application"),
        (["--node", "a=app.js", "--node", "a=app.js"], "named 'a'"),
        (["--node", "node app.js & node app.js"], "a --node of its own"),
        (["app.js", "--engine", "redis"], "Leave out `engine`"),
        (["app.js", "--allow", "https://example.com"], "HOST:PORT"),
    ],
)
def test_bad_input(project, args, message):
    project.write("app.js", "require('node:child_process').execSync('sleep 0.5');", bullmq=False)
    project.write("main.ts", "")
    ran = cli("run", *args)
    assert ran.exit_code == 2
    assert message in ran.stderr


def test_without_node(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.folder))
    with pytest.raises(flowsim.InputError, match="Install Node 20"):
        project.run("")


def test_a_scenario_test_can_run_node(project, pytester):
    worker = project.write("w.js", "new Worker('q', async () => 42, { connection });")
    command = f"node {project.folder / worker}"
    pytester.makeconftest(f"def pytest_flowsim_node(path): return [{command!r}]")
    scenario = {"flows": [{"name": "a", "queueName": "q"}], "expect": {"outcome": "completed"}}
    pytester.makefile(".flow.json", a=json.dumps(scenario))
    pytester.runpytest("-p", "no:asyncio").assert_outcomes(passed=1)
