"""One result on every engine, and no harm to a server that others use."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict
from functools import partial

import pytest
import redis
from helpers import FOR_ANY_ENGINE, LIVE_CASES, ROOT, assert_timeline_is_whole, job
from hypothesis import given, settings
from strategies import scenarios

import flowsim
from flowsim.store import lua
from flowsim.store.memory import MemoryEngine
from flowsim.store.private_server import free_port, private_server

REPORT = ROOT / "scenarios" / "report.flow.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("path", [*FOR_ANY_ENGINE, *LIVE_CASES], ids=lambda path: path.name)
def test_examples_give_the_same_bytes(path, engine, monkeypatch):
    expected = flowsim.run(path).to_json()
    monkeypatch.setattr("flowsim.store.MemoryEngine", partial(MemoryEngine, lua.REFERENCE))
    assert flowsim.run(path, engine=engine).to_json() == expected


@pytest.mark.slow
@settings(max_examples=60)
@given(scenarios())
def test_random_scenarios_give_the_same_bytes(redis_url, scenario):
    results = {
        flowsim.run(scenario, engine=e).to_json() for e in ("memory", "fakeredis", redis_url)
    }
    assert len(results) == 1


@pytest.mark.slow
@settings(max_examples=200)
@given(scenarios())
def test_invariants_hold(scenario):
    sim = flowsim.load(scenario)
    for instant in range(0, 600, 50):
        sim.run_until(instant)
        in_redis = Counter(
            (found.id, state)
            for queue in ("a", "b")
            for state, count in sim.queue(queue).getJobCounts().items()
            for found in (sim.queue(queue).getJobs(state) if count else ())
        )
        rows = json.loads(sim.result().to_json())["jobs"]
        # Each job is in exactly one of Redis's sets: the one that the timeline says.
        assert in_redis == Counter((r["id"], r["state"]) for r in rows if r["state"] != "removed")
    result = sim.run()
    assert result.outcome != "unfinished"
    assert_timeline_is_whole(json.loads(result.to_json()))
    if result.faults.empty:  # a job that a worker has lost stays active until it stalls
        assert_limits_hold(scenario, result)
    if not scenario["actions"]:
        assert_parents_wait(result)


def assert_limits_hold(scenario, result):
    for worker in scenario["workers"]:
        rows = result.timeline[result.timeline.worker == worker["name"]]
        busy = ((rows.to_state == "active").astype(int) - (rows.from_state == "active")).cumsum()
        assert (busy <= worker["opts"]["concurrency"]).all()
        if limiter := worker["opts"].get("limiter"):
            # A job that is fetched only to be failed does not count against the limit.
            doomed = result.errors[result.errors.error.str.match("child |job stalled")]
            exempt = set(zip(doomed.job_id, doomed.attempt, strict=True))
            starts = result.timeline.query(
                "to_state == 'active' and queue_name == @worker['queueName']"
            )
            window_end, in_window = -1, 0
            for row in starts.itertuples():
                if (row.job_id, row.attempt) not in exempt:
                    if row.time >= window_end:
                        window_end, in_window = row.time + limiter["duration"], 0
                    in_window += 1
                    assert in_window <= limiter["max"]


def assert_parents_wait(result):
    children, states = defaultdict(list), {}
    for row in result.jobs.dropna(subset="parent_id").itertuples():
        children[row.parent_id].append(row.job_id)
    for row in result.timeline.itertuples():
        states[row.job_id] = row.to_state
        if row.to_state == "completed":
            ends = {states.get(child) for child in children[row.job_id]}
            assert ends <= {"completed", "failed", "removed", None}


@pytest.fixture
def shared(redis_program):
    """A server with someone's real queue on it, under the name that the simulation uses."""
    with private_server() as url, redis.Redis.from_url(url, decode_responses=True) as client:
        client.rpush("bull:q:wait", "real")
        client.hset("bull:q:real", "name", "real")
        yield url, client
        assert sorted(client.keys()) == ["bull:q:real", "bull:q:wait"]
        assert client.lrange("bull:q:wait", 0, -1) == ["real"]


def test_a_run_needs_no_key_but_its_own(shared):
    url, client = shared
    client.execute_command("ACL SETUSER sim on >secret ~flowsim:* +@all -scan -keys -flushall")
    limited = f"redis://sim:secret@{url.rpartition('@')[2]}"
    for path in FOR_ANY_ENGINE:
        assert flowsim.run(path, engine=limited).unmet_expectations == []
    assert client.acl_log() == []


def test_two_runs_and_a_real_queue_do_not_meet(shared):
    url, client = shared
    with flowsim.Simulation(engine=url) as one, flowsim.Simulation(engine=url) as two:
        one.add_flow(job("same"))
        two.add_flow(job("same"))
        one.add_worker("q")
        assert list(one.run().jobs.job_id) == ["same"]
        assert (one.job("same").getState(), two.job("same").getState()) == ("completed", "waiting")
        assert len(client.keys("bull:*")) == 2
        assert client.keys("flowsim:*")


def test_keys_are_gone_after_an_error(shared):
    def process(job):
        raise AssertionError("stop")

    with pytest.raises(AssertionError, match="stop"):
        flowsim.run(REPORT, engine=shared[0], processors={"report-parent": process})


def test_keys_are_gone_at_exit_without_close(shared):
    code = f"import flowsim; s = flowsim.Simulation(engine={shared[0]!r}); s.queue('q').add('x')"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert shared[1].dbsize() == 2


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM])
def test_keys_are_gone_after_an_interrupt(shared, tmp_path, sign):
    url, client = shared
    path = tmp_path / "long.json"
    path.write_text(json.dumps({"flows": [{"name": "x", "queueName": "q", "count": 100_000}]}))
    command = [sys.executable, "-m", "flowsim", "run", path, "--engine", url]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while client.dbsize() < 1500 and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(sign)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode not in (0, 2)


def test_a_private_server_and_a_unix_socket(redis_program, tmp_path_factory):
    expected = flowsim.run(REPORT).to_json()
    assert flowsim.run(REPORT, engine="redis").to_json() == expected
    path = tmp_path_factory.mktemp("s") / "r"
    with private_server(f"unixsocket {path}") as url:
        password = url.split(":")[2].split("@")[0]
        assert flowsim.run(REPORT, engine=f"unix://:{password}@{path}").to_json() == expected


def test_tls(redis_program, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = (
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    files = f"tls-key-file {key}", f"tls-cert-file {certificate}"
    with private_server(f"tls-port {port}", "tls-auth-clients no", *files) as url:
        secure = f"{url.replace('redis:', 'rediss:').rpartition(':')[0]}:{port}"
        assert (
            flowsim.run(REPORT, engine=f"{secure}?ssl_ca_certs={certificate}").outcome
            == "completed"
        )
        assert "certificate verify failed" in refusal(secure)


def refusal(engine):
    with pytest.raises(flowsim.InputError) as caught:
        flowsim.run(REPORT, engine=engine)
    assert "hunter" not in str(caught.value)
    return str(caught.value)


def test_unreachable_servers_and_bad_urls():
    port = free_port()
    assert f"cannot reach the Redis at 127.0.0.1:{port}" in refusal(
        f"redis://:hunter2@127.0.0.1:{port}"
    )
    assert "not valid" in refusal(f"redis://:hunter/2@127.0.0.1:{port}")
    assert "not valid" in refusal("redis://")
    assert "not an engine" in refusal(f"reddis://:hunter2@127.0.0.1:{port}")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "cannot reach" in refusal(f"redis://127.0.0.1:{silent.getsockname()[1]}")


def test_wrong_passwords_clusters_and_full_servers(redis_url):
    address = redis_url.rpartition("@")[2]
    assert "password" in refusal(f"redis://:hunter2@{address}")
    assert "password" in refusal(f"redis://{address}")
    with private_server("cluster-enabled yes", f"cluster-port {free_port()}") as url:
        assert "cluster" in refusal(url)
    with private_server("maxmemory 1") as url:
        assert "OOM" in refusal(url)


@pytest.fixture
def package(npm_bullmq, tmp_path):
    copy = tmp_path / "node_modules" / "bullmq"
    shutil.copytree(npm_bullmq / "dist/esm/scripts", copy / "dist/esm/scripts")
    shutil.copy(npm_bullmq / "package.json", copy)
    return copy


def test_the_users_own_scripts_are_what_runs(package, tmp_path):
    script = package / "dist/esm/scripts/moveToFinished-14.js"
    script.write_text(script.read_text().replace('"child " ..', '"patched " ..'))
    result = flowsim.run(ROOT / "scenarios/fail-parent.flow.yaml", bullmq=tmp_path)
    assert result.jobs.failed_reason[0] == "patched bull:payments:payment failed"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("package.json", lambda p: p.write_text('{"version": "5.58.0"}'), r"bullmq 5\.58\.0"),
        ("package.json", lambda p: p.write_text("{"), "damaged"),
        ("dist/esm/scripts/drain-5.js", lambda p: p.rename(p.with_name("drain-6.js")), "drain-6"),
        ("dist/esm/scripts/drain-5.js", lambda p: p.write_text('`rcall("COPY")`'), "uses COPY"),
        ("dist", shutil.rmtree, "not a copy of BullMQ"),
    ],
)
def test_scripts_that_cannot_be_driven_are_refused(package, name, change, message):
    change(package / name)
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.Simulation(bullmq=package)
