"""Unmodified applications of the official Python client."""

import asyncio
import contextlib
import datetime
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
import uuid
from functools import partial
from time import monotonic, sleep

import bullmq
import programs
import pytest
import redis
from helpers import ROOT, assert_timeline_is_whole, flowsim_command, history, job

import flowsim
from flowsim.hosts import idling
from flowsim.store.private_server import private_server

NOWHERE = "redis://:secret@redis.invalid?socket_timeout=60"
OPTS = {"connection": {"host": "redis.invalid", "socket_timeout": None}}
DAY = 86_400_000

ON_REAL_REDIS = """
import asyncio, json, sys
from hosts import programs
print(json.dumps(asyncio.run(getattr(programs, sys.argv[1])(sys.argv[2]))))
"""


@pytest.mark.usefixtures("redis_program")
@pytest.mark.parametrize("program", programs.ALL, ids=lambda program: program.__name__)
def test_the_same_ends_as_on_a_real_redis(program):
    with private_server() as url:
        # `close` sometimes fails to cancel a blocking read, and waits for it. With redis-py's
        # default timeout of 5 s, a longer read is sent again and again, and `close` hangs.
        line = [sys.executable, "-c", ON_REAL_REDIS, program.__name__, f"{url}?socket_timeout=60"]
        real = json.loads(subprocess.check_output(line, cwd=ROOT / "tests", timeout=60))
    result = flowsim.run_app(partial(program, NOWHERE))
    assert json.loads(json.dumps(result.returned)) == real
    assert_timeline_is_whole(json.loads(result.to_json()))


def serving(flow, processor, wait="event"):
    """An application that adds a flow, and waits for its root to complete."""

    async def main():
        worker, done = bullmq.Worker("q", processor, OPTS), asyncio.Event()
        events = bullmq.QueueEvents("q", OPTS)
        events.on("completed:root", lambda *_: done.set())
        root = (await bullmq.FlowProducer(OPTS).add(flow))["job"]
        while wait == "redis" and await root.getState() != "completed":
            await asyncio.sleep(0.1)
        while wait == "flag" and not done.is_set():
            await asyncio.sleep(0.1)
        await done.wait()
        await worker.close()

    return main


async def takes_a_second(job, token):
    await asyncio.sleep(1)


def test_the_result_is_the_usual_one():
    result = flowsim.run_app(partial(programs.policies, NOWHERE))
    jobs = result.jobs.set_index("job_id")
    assert list(jobs.loc["hopeless", ["parent_id", "depth", "policy"]]) == [
        *("middle", 2, "failParentOnFailure")
    ]
    flaky = result.timeline.query("job_id == 'flaky' and from_state == 'active'")
    assert list(flaky.reason.fillna("")) == ["flaky broke", "flaky broke", ""]
    assert set(flaky.worker) == {"q-worker"}
    assert "ValueError: bad broke" in "".join(result.errors.traceback)
    assert "flaky" in result.report().html


@pytest.mark.parametrize("scenario", [{}, {"shuffle": 1}, {"shuffle": 2}, {"shuffle": 3}])
def test_a_long_wait_costs_no_more_polls_than_a_short_one(scenario, monkeypatch):
    polls = []
    original = bullmq.Worker.moveToActive
    monkeypatch.setattr(bullmq.Worker, "moveToActive", lambda *a: polls.append(1) or original(*a))

    async def takes_a_week(job, token):
        await asyncio.sleep(7 * 86_400 * (job.name == "slow"))

    flow = job("root", job("late", delay=30 * DAY), job("slow"))
    result = flowsim.run_app(serving(flow, takes_a_week), {**scenario, "latency": 0})
    assert history(result, "slow")[1:] == [(0, "active"), (7 * DAY, "completed")]
    # The Python client rounds the timeout of its blocking read up to whole seconds.
    assert 30 * DAY <= result.end_time <= 30 * DAY + 1000
    assert len(polls) < 100
    # A renewal is due just as the week ends. If it comes second, the client emits an error.
    assert set(result.explain().findings.kind) <= {"worker-error"}


@pytest.mark.parametrize("wait", ["event", "redis", "flag"])
def test_waiting_on_a_flow_that_cannot_finish(wait):
    result = flowsim.run_app(
        serving(job("root", job("bad")), programs.by_name, wait), {"latency": 0}
    )
    assert (result.outcome, result.end_time) == ("stuck", 10)
    assert list(result.explain().findings.kind) == ["failed-child"]
    assert "test_apps.py:" in result.stop_reason


def test_polling_goes_on_while_something_is_still_to_come():
    flow = job("root", job("late", delay=3_600_000))
    assert flowsim.run_app(serving(flow, takes_a_second, "flag")).outcome == "completed"


def test_a_processor_that_never_returns():
    async def hangs(job, token):
        await asyncio.Event().wait()

    result = flowsim.run_app(serving(job("root"), hangs))
    assert list(result.explain().findings.kind) == ["hung-processor"]


def test_a_stuck_application_goes_on_after_an_operator_acts():
    main = serving(job("root", job("bad")), programs.by_name, "redis")
    with flowsim.Simulation(app=main) as simulation:
        assert simulation.run().outcome == "stuck"
        simulation.job("bad").remove()
        result = simulation.run()
    assert (result.outcome, result.stop_reason) == ("completed", None)


def test_clock_ids_and_chance_follow_the_seed_and_are_put_back():
    async def main():
        start = monotonic()
        await asyncio.sleep(3600)
        await asyncio.to_thread(sleep, 60)
        node = await bullmq.FlowProducer(OPTS).add({"name": "x", "queueName": "q"})
        today = datetime.datetime.now(datetime.UTC).isoformat()[:19]
        return [monotonic() - start, today, node["job"].id, str(uuid.uuid4()), random.random()]

    async def breaks():
        raise KeyError("broken")

    def surroundings():
        members = [vars(redis.asyncio.connection.AbstractConnection), vars(bullmq.Worker)]
        functions = [time.sleep, sleep, monotonic, uuid.uuid4, socket.socket.connect]
        return [*map(dict, members), functions, random.getstate(), time.time() > 1.7e9]

    before = surroundings()
    first, again, other = (
        flowsim.run_app(main, {"latency": 0, "start": "2010-01-01"}, seed=seed).returned
        for seed in (1, 1, 2)
    )
    assert first == again
    assert first[:2] == other[:2] == [3660, "2010-01-01T01:01:00"]
    assert set(first[2:]).isdisjoint(other[2:])
    with pytest.raises(KeyError, match="broken"):
        flowsim.run_app(breaks)
    assert surroundings() == before


def test_the_same_bytes_in_every_process():
    code = """
import asyncio, flowsim, bullmq
async def main():
    async def process(job, token):
        await asyncio.sleep(1)
    opts = {"concurrency": 4, "connection": "redis://redis.invalid"}
    for _ in range(3):
        bullmq.Worker("q", process, opts)
    leaf = {"name": "leaf", "queueName": "q"}
    await bullmq.FlowProducer(opts).add({**leaf, "children": [leaf] * 40})
    await asyncio.sleep(30)
print(flowsim.run_app(main).timeline_text())
"""
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert [output.count(b"completed") for output in outputs] == [41]


def test_nothing_reaches_a_server_that_is_named(redis_url):
    client = redis.asyncio.from_url(redis_url)

    async def main():
        await client.set("from the app", 1)
        return await client.exists("from the app", "real")

    with redis.Redis.from_url(redis_url) as real:
        real.set("real", 1)
        assert [flowsim.run_app(main).returned for _ in range(2)] == [1, 1]
        assert real.delete("from the app", "real") == 1


@pytest.mark.parametrize(
    ("act", "named"),
    [
        (lambda url: redis.Redis.from_url(url).ping(), "two Redis servers"),
        (lambda url: subprocess.run(["true"], check=False), "a subprocess"),
        (lambda url: asyncio.open_connection("127.0.0.1", int(url.split(":")[-1])), "the network"),
    ],
)
def test_real_waiting_is_named_even_if_the_error_is_caught(act, named, redis_url):
    async def process(job, token):
        with contextlib.suppress(Exception):
            await act(redis_url)

    with pytest.raises(flowsim.InputError, match=f"uses {named}"):
        flowsim.run_app(serving(job("root"), process))


def test_an_assertion_in_a_processor_stops_the_run():
    async def process(job, token):
        assert job.name == "other"

    with pytest.raises(AssertionError, match="other"):
        flowsim.run_app(serving(job("root", attempts=3), process))


def test_a_short_socket_timeout_is_pointed_out():
    async def main():
        connection = {"host": "redis.invalid", "socket_timeout": 5}
        bullmq.Worker("q", takes_a_second, {"connection": connection})
        await asyncio.sleep(6)

    assert list(flowsim.run_app(main).explain().findings.kind) == ["socket-timeout"]


@pytest.mark.parametrize(
    ("fault", "starts", "finding"),
    [
        # The lock lapses at 30.5 s at the latest. One check marks the job, and the next moves it.
        ({"call": "restart"}, [0, 60_500], "ran-twice"),
        # On thawing, the job ends just before a renewal that was due, which the client reports.
        ({"call": "freeze", "args": ["10s"]}, [0], "worker-error"),
        ({"call": "crash"}, [0], "crashed-worker"),
    ],
)
def test_faults(fault, starts, finding):
    scenario = {"latency": 0, "actions": [{"at": 500, "worker": "q-worker", **fault}]}
    result = flowsim.run_app(serving(job("root"), takes_a_second), scenario)
    assert [time for time, state in history(result, "root") if state == "active"] == starts
    assert list(result.explain().findings.kind) == [finding]
    assert fault["call"] in list(result.faults.fault)


async def shop(careful):
    ledger, done = redis.asyncio.from_url(NOWHERE), asyncio.Event()

    async def process(job, token):
        if job.name == "charge" and (await ledger.sadd("charged", job.id) or not careful):
            await ledger.incr("charges")

    worker = bullmq.Worker("q", process, OPTS)
    for event in ("completed", "failed"):
        worker.on(event, lambda job, _: job.name == "order" and done.set())
    charge = {"name": "charge", "queueName": "q", "opts": {"failParentOnFailure": True}}
    await bullmq.FlowProducer(OPTS).add({"name": "order", "queueName": "q", "children": [charge]})
    await done.wait()
    await worker.close()
    assert int(await ledger.get("charges") or 0) <= 1, "charged twice"


def test_explore_finds_a_double_charge_and_replays_it(tmp_path):
    (find,) = flowsim.explore(partial(shop, careful=False), max_runs=30).finds
    assert "crashes and restarts" in find.faults[0]
    find.save(tmp_path / "found.flow.yaml")
    with pytest.raises(AssertionError, match="charged twice"):
        flowsim.run_app(partial(shop, careful=False), tmp_path / "found.flow.yaml")
    assert not flowsim.explore(partial(shop, careful=True), max_runs=60)


@pytest.mark.slow
def test_the_commands(tmp_path):
    app, found = f"{ROOT}/scenarios/app.py:main", tmp_path / "found.flow.yaml"
    assert "main() → 110" in flowsim_command("run", app).stdout
    assert flowsim_command("explore", app, "--max-runs=3", "--save", found).returncode == 1
    assert "has no failure policy" in flowsim_command("explain", found, "--app", app).stdout


@pytest.mark.slow
def test_the_marker(pytester):
    pytester.makepyfile("""
import asyncio, bullmq, pytest

pytestmark = pytest.mark.flowsim
OPTS = {"connection": "redis://redis.invalid"}

async def test_passes(simulation, tmp_path):
    async def process(job, token):
        await asyncio.sleep(86_400)
    bullmq.Worker("q", process, OPTS)
    await bullmq.Queue("q", OPTS).add("x", {})
    await asyncio.sleep(86_401)
    assert list(simulation.result().jobs.state) == ["completed"]

async def test_fails():
    assert await bullmq.Queue("q", OPTS).isPaused()

async def test_hangs():
    await bullmq.Queue("q", OPTS).add("x", {})
    await asyncio.Event().wait()
""")
    for options in (["--asyncio-mode=auto"], ["-p", "no:asyncio"]):
        outcome = pytester.runpytest_subprocess("--flowsim-seeds=2", *options)
        outcome.assert_outcomes(passed=2, failed=4)
        outcome.stdout.fnmatch_lines(["*never finished*test_the_marker.py:*", "*has no worker*"])


def test_the_run_may_end_while_a_worker_is_closing():
    async def main():
        worker = bullmq.Worker("q", takes_a_second, OPTS)
        await bullmq.Queue("q", OPTS).add("x", {})
        await asyncio.sleep(0.5)
        await worker.close()

    assert flowsim.run_app(main, {"until": 700}).outcome == "unfinished"
    crash = {"at": 700, "worker": "q-worker", "call": "crash"}
    assert flowsim.run_app(main, {"actions": [crash]}).end_time == 700
    with pytest.raises(flowsim.InputError, match="Did you mean 'q-worker'"):
        flowsim.run_app(main, {"actions": [{**crash, "worker": "qworker"}]})


def test_a_crash_frees_the_locks_that_its_processors_held():
    lock = asyncio.Lock()

    async def process(job, token):
        async with lock:
            await asyncio.sleep(1)

    restart = {"actions": [{"at": 500, "worker": "q-worker", "call": "restart"}]}
    assert flowsim.run_app(serving(job("root"), process), restart).outcome == "completed"


def test_a_module_that_is_imported_in_the_run_gets_the_real_clock_back(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("from time import monotonic")
    monkeypatch.syspath_prepend(tmp_path)

    async def main():
        await asyncio.sleep(5)
        return __import__("imported_late").monotonic()

    assert [flowsim.run_app(main).returned for _ in range(2)] == [5, 5]
    assert sys.modules.pop("imported_late").monotonic is time.monotonic


def test_spinning_is_stopped():
    async def spins():
        while True:
            await asyncio.sleep(0)

    async def blocks():
        while True:
            sleep(1)

    async def waits_in_a_thread():
        await asyncio.to_thread(lambda: [sleep(1) for _ in itertools.count()])

    assert "without letting time pass" in flowsim.run_app(spins, {"patience": 0.01}).stop_reason
    assert "keeps waking" in flowsim.run_app(waits_in_a_thread, {"patience": 0.01}).stop_reason
    with pytest.raises(flowsim.InputError, match="a loop that waits"):
        flowsim.run_app(blocks, {"patience": 0.01})


MAIL = bullmq.Queue("q", OPTS)


def test_explore_copies_a_client_that_a_module_keeps():
    async def main():
        await MAIL.add("x", {})

    assert flowsim.explore(main, max_runs=2).finds[0].result.outcome == "stuck"


@pytest.mark.parametrize("seed", [*range(8), 12, 16])
def test_skipping_idle_time_changes_nothing(seed, monkeypatch):
    async def process(job, token):
        await asyncio.sleep(job.data["seconds"])
        if job.attemptsMade < job.data["failures"]:
            raise ValueError("down")

    async def main():
        pick = random.choice
        limiter = pick([None, {"max": 1, "duration": 90_000}, {"max": 1, "duration": 200_000}])
        bullmq.Worker("q", process, {**OPTS, "limiter": limiter})
        for _ in range(3):
            data = {"seconds": pick([0, 100, 333.3]), "failures": pick([0, 1])}
            opts = {"attempts": 2, "backoff": 250_000, "delay": pick([0, 90_000, 412_345])}
            await bullmq.Queue("q", OPTS).add("x", data, opts)
            await asyncio.sleep(pick([0, 7, 200.5]))
        await asyncio.sleep(3000)

    scenario = {"latency": 0} if seed < 4 else {}
    skipping = flowsim.run_app(main, scenario, seed=seed)
    monkeypatch.setattr(idling._QueueIdling, "_learn_period", lambda *_: False)
    playing = flowsim.run_app(main, scenario, seed=seed)
    assert skipping.timeline_text() == playing.timeline_text()
    assert skipping.outcome == "completed"


def test_an_error_from_the_application_is_a_find():
    async def main():
        await asyncio.wait_for(serving(job("root"), takes_a_second)(), 30)

    (find,) = flowsim.explore(main, vary=["crashes"], max_runs=3).finds
    assert "raised TimeoutError" in find.problem


def test_a_crash_leaves_a_shared_client_usable():
    async def main():
        client = redis.asyncio.Redis(host="redis.invalid", decode_responses=True)
        bullmq.Worker("q", takes_a_second, {"connection": client})
        await asyncio.sleep(2)
        await bullmq.Queue("q", {"connection": client}).add("x", {})
        await asyncio.sleep(2)

    restart = {"actions": [{"at": 500, "worker": "q-worker", "call": "restart"}]}
    assert list(flowsim.run_app(main, restart).jobs.state) == ["completed"]
