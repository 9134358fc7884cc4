"""Flows that real clients left in a real Redis. The states to match are those that they report."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest
import redis
from helpers import ROOT, flowsim_command, job

import flowsim
from flowsim.store.private_server import free_port, private_server

pytestmark = pytest.mark.usefixtures("node_and_redis")

INCIDENTS = ROOT / "tests" / "live" / "incidents"
CLIENTS = {
    "node-4": ["node", INCIDENTS / "leave_flow.cjs", "bullmq4"],
    "node-5": ["node", INCIDENTS / "leave_flow.cjs", "bullmq5"],
    "node-6": ["node", INCIDENTS / "leave_flow.cjs", "bullmq"],
    "python": [sys.executable, INCIDENTS / "leave_flow.py"],
}
FOR_EVER = 3_600_000


def does(node, **data):
    return {**node, "data": {"card": "confidential data", **data}}


def root(*children):
    return job("root", *children, queue="top")


FLOWS = {
    "completed": root(
        does(job("flaky", attempts=3, backoff={"type": "fixed", "delay": 10}), failures=2),
        job("middle", job("gone", removeOnComplete=True), does(job("[red] 销售"), ms=150)),
        does(job("optional", ignoreDependencyOnFailure=True, removeOnFail=True), failures=1),
        does(job("detached", removeDependencyOnFailure=True), failures=1),
        {"name": "no id", "queueName": "q"},
    ),
    "failed": root(
        job(
            "middle",
            does(job("leaf", attempts=4, failParentOnFailure=True), hopeless=True),
            failParentOnFailure=True,
        ),
        job("fine"),
    ),
    "stuck": root(does(job("leaf", attempts=2), failures=9), job("unserved", queue="nobody")),
    "running": root(
        job("middle", job("quick"), does(job("slow"), ms=FOR_EVER), job("deep")),
        does(job("slower"), ms=FOR_EVER),
        job("later", delay=FOR_EVER),
        job("behind"),
        job("lowly", priority=5),
    ),
    "retrying": root(
        does(job("backing off", attempts=3, backoff=FOR_EVER), failures=1),
        job("done"),
        does(job("active again", attempts=3), failures=1, retryMs=FOR_EVER),
        job("also done"),
        does(job("slow"), ms=FOR_EVER),
        job("lowly", priority=5),
    ),
    "refused": root(
        does(job("flight", continueParentOnFailure=True), failures=1), does(job("hotel"), ms=450)
    ),
}


@contextmanager
def incident(client, flow, prefix="bull"):
    """A server, a URL that may only read it, and the states of the flow's jobs."""
    with private_server("user reader on >hunter2 ~* +@read") as url:
        line, pipe = [*CLIENTS[client], url, prefix], subprocess.PIPE
        with subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
            try:
                process.stdin.write(json.dumps(flow).encode() + b"\n")
                process.stdin.flush()
                states = dict(json.loads(process.stdout.readline()))
                yield url, f"redis://reader:hunter2@{url.partition('@')[2]}", states, process
            finally:
                process.kill()


def states_of(result):
    states = result.jobs.state.astype(str).replace("removed", "unknown")
    return dict(zip(result.jobs.job_id, states, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("client", "name"),
    [
        *(("node-6", name) for name in FLOWS),
        *(("node-5", name) for name in ("completed", "refused")),
        *(("node-4", name) for name in ("failed", "retrying")),
        *(("python", name) for name in ("completed", "retrying")),
    ],
)
def test_the_replay_comes_to_the_states_that_were_seen(client, name, tmp_path):
    with incident(client, FLOWS[name]) as (_, url, states, _):
        captured = flowsim.capture(url, "top", "root")
    captured.save(path := tmp_path / "incident.flow.yaml")
    result = flowsim.run(path)
    assert (states_of(result), result.unmet_expectations, captured.differing) == (states, [], [])
    assert "confidential" not in path.read_text()
    assert "hunter2" not in path.read_text()
    outcome, causes = {
        "completed": ("completed", set()),
        "failed": ("failed", {"failure"}),
        "stuck": ("stuck", {"failed-child", "no-worker"}),
        "running": ("unfinished", set()),
        "retrying": ("unfinished", set()),
        "refused": ("failed", {"pending-sibling"}),
    }[name]
    assert result.outcome == outcome
    assert set(result.explain().findings.query("flows > 0").kind) == causes
    if name == "running":
        del captured["until"]
        assert flowsim.run(captured).outcome == "completed"


def test_from_a_leaf_with_a_prefix_and_data_and_then_a_retry():
    flow = root(job("middle", does(job("leaf", attempts=2), failures=9, ms=100), job("fine")))
    with incident("node-6", flow, prefix="{shop}:eu") as (_, url, _, _):
        captured = flowsim.capture(url, "q", "leaf", prefix="{shop}:eu", data=True)
        with pytest.raises(flowsim.InputError, match=r"Did you mean the prefix '\{shop\}:eu'"):
            flowsim.capture(url, "q", "leaf")
        with pytest.raises(flowsim.InputError, match="has no job 'meta'"):
            flowsim.capture(url, "q", "meta", prefix="{shop}:eu")
    assert any("Earlier attempts" in sentence for sentence in captured.assumptions)
    with flowsim.load(captured) as simulation:
        assert simulation.run().outcome == "stuck"
        leaf = simulation.job("leaf")
        assert (leaf.attemptsMade, leaf.failedReason) == (2, "leaf is down")
        assert 99 <= leaf.finishedOn - leaf.processedOn < 600
        assert leaf.data["card"] == "confidential data"
        assert simulation.job("fine").returnvalue == "confidential result"
        leaf.retry()
        assert simulation.run().outcome == "completed"


def test_endless_attempts_half_an_emoji_and_a_child_that_left_from_another_queue():
    forever = job("forever", queue="top", attempts=2**53 - 1, backoff=FOR_EVER)
    left = does(job("left", removeDependencyOnFailure=True), failures=1)
    flow = root(does(forever, failures=9, text="hi \ud83d \\ud83d \U0001f600"), left)
    with incident("node-6", flow) as (_, url, states, _):
        captured = flowsim.capture(url, "top", "root", data=True)
    assert states_of(flowsim.run(captured)) == states
    assert (states["forever"], states["left"]) == ("delayed", "failed")
    node = next(node for node in captured["flows"][0]["children"] if node["name"] == "forever")
    assert node["opts"]["attempts"] > 10**12
    assert node["data"]["text"] == "hi \ufffd \\ud83d \U0001f600"


@pytest.mark.slow
def test_a_flow_whose_workers_died():
    flow = root(job("done"), *(does(job(name), ms=FOR_EVER) for name in "abc"))
    with incident("node-6", flow) as (own_url, url, states, process):
        process.kill()
        with redis.Redis.from_url(own_url) as client:  # as they would expire
            client.delete(*client.keys("*:lock"), *client.keys("*:stalled-check"))
        result = flowsim.run(flowsim.capture(url, "q", "c"))
    assert (states_of(result), result.outcome) == (states, "stuck")
    assert set(result.explain().findings.kind) == {"crashed-worker"}


@pytest.mark.slow
def test_a_wide_flow_is_read_in_pages():
    flow = root(*(job(f"c{n}", queue="nobody") for n in range(3000)))
    with incident("node-6", flow) as (own_url, url, _, _), redis.Redis.from_url(own_url) as client:
        client.config_resetstat()
        captured = flowsim.capture(url, "top", "root")
        calls = client.info("commandstats")
    assert captured["expect"]["counts"] == {"waiting-children": 1, "waiting": 3000}
    assert calls["cmdstat_sscan"]["calls"] > 3
    assert "cmdstat_smembers" not in calls


@pytest.mark.slow
def test_a_deep_flow_is_written_as_json(tmp_path):
    flow = job("c0", queue="nobody")
    for number in range(1, 400):
        flow = job(f"c{number}", flow, queue="nobody")
    with incident("node-6", flow) as (_, url, states, _):
        captured = flowsim.capture(url, "nobody", "c0")
    with pytest.raises(flowsim.InputError, match="too deep for YAML"):
        captured.save(tmp_path / "deep.yaml")
    captured["flows"] = [job("top", flowsim.trees.chain(1000), *captured["flows"])]
    captured.save(tmp_path / "deep.json")
    assert states_of(flowsim.run(tmp_path / "deep.json")).items() > states.items()


@pytest.mark.slow
def test_the_command(tmp_path):
    with incident("node-6", FLOWS["stuck"]) as (_, url, _, _):
        printed = flowsim_command("capture", url, "--queue", "q", "--job", "leaf")
        refused = flowsim_command("capture", url.replace("er2", "er3"), "--queue=q", "--job=leaf")
    (tmp_path / "s.yaml").write_text(printed.stdout)
    assert "Assumed:" in printed.stdout
    assert "has no failure policy" in flowsim_command("explain", tmp_path / "s.yaml").stdout
    assert (refused.returncode, "hunter" in refused.stderr) == (2, False)
    assert "password" in refused.stderr
    closed = f"redis://127.0.0.1:{free_port()}"
    assert "cannot reach" in flowsim_command("capture", closed, "--queue=q", "--job=x").stderr
