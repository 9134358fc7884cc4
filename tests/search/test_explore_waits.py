"""Faults at the waits of Python and Node code, and what a search says of its own coverage."""

import asyncio
import gc
import json
import shlex
import socket
import socketserver
import threading
import time
from contextlib import closing

import bullmq
import pytest
import redis
import redis.asyncio
import simpy
from helpers import job
from typer.testing import CliRunner

import flowsim
from benchmarks.bugs import first_half
from flowsim.cli import app

OPTS = {"connection": "redis://redis.invalid"}
ONE_JOB = {"flows": [job("t")], "workers": [{"queueName": "q"}]}
LOG = []


def action(moment, nth, call="restart"):
    target = {"workerOf": "t"} if call == "restart" else {"job": "t"}
    return {"when": {"job": "t", "becomes": moment, "nth": nth}, **target, "call": call}


@pytest.fixture(autouse=True)
def empty_log():
    LOG.clear()


def step(name, job):
    LOG.append((name, job.attemptsStarted, job.data.get("saved")))


async def awaits(job, token=None):
    step("begin", job)
    try:
        await job.updateData({"saved": True})
        step("end", job)
    finally:
        step("finally", job)


async def awaits_in_a_task(job, token=None):
    await asyncio.gather(awaits(job))


def blocks(job):
    step("begin", job)
    try:
        try:
            job.updateData({"saved": True})
        except BaseException:
            LOG.append(("except",))
            raise
        step("end", job)
    finally:
        step("finally", job)


def run_on(kind, processor, *actions):
    if kind == "simulated":
        return flowsim.run({**ONE_JOB, "actions": list(actions)}, processors={"q": processor})

    async def main():
        queue = bullmq.Queue("q", OPTS)
        warm = await queue.add("t0", {}, {"delay": 1000})
        await warm.updateData({})  # so that Redis has the script, and the call is one wait
        await warm.remove()
        bullmq.Worker("q", processor, OPTS)
        await queue.add("t", {}, {"jobId": "t"})
        await asyncio.sleep(200)

    return flowsim.run_app(main, {"actions": list(actions)})


HOSTS = [
    ("simulated", awaits),
    ("simulated", awaits_in_a_task),
    ("simulated", blocks),
    ("application", awaits),
    ("application", awaits_in_a_task),
]


@pytest.mark.parametrize(("kind", "processor"), HOSTS)
@pytest.mark.parametrize(("moment", "saved"), [("before-wait", None), ("after-wait", True)])
def test_a_crash_on_each_side_of_a_call_runs_no_more_code(kind, processor, moment, saved):
    nth = 2 if (processor, moment) == (awaits_in_a_task, "before-wait") else 1
    assert run_on(kind, processor, action(moment, nth)).outcome == "completed"
    assert LOG[:2] == [("begin", 1, None), ("begin", 2, saved)]
    assert [row[0] for row in LOG[2:]] == ["end", "finally"]


@pytest.mark.parametrize(("kind", "processor"), HOSTS)
@pytest.mark.parametrize("moment", ["after-wait", "returning"])
def test_an_attempt_fails_after_taking_effect(kind, processor, moment):
    result = run_on(kind, processor, action(moment, 1, "failAttempt"))
    assert list(result.errors.error) == ["simulated failure"]
    assert ("end" in [row[0] for row in LOG]) == (moment == "returning")
    assert LOG[-1] == ("finally", 1, True)


def test_a_point_in_code_needs_code():
    with pytest.raises(flowsim.InputError, match="none is attached"):
        flowsim.run({**ONE_JOB, "actions": [action("after-wait", 1)]})


LOCK = threading.Lock()


def transfer_with_sleeps(job):
    with LOCK:  # a crash must free it
        if not LOG:
            LOG.append("debit")
            time.sleep(1)
            LOG.append("credit")


def transfer_with_redis(job):
    if not LOG:
        LOG.append("debit")
        redis.Redis("redis.invalid").incr("audit")
        LOG.append("credit")


async def transfer_that_blocks_the_loop(job):
    if not LOG:
        LOG.append("debit")
        time.sleep(1)
        LOG.append("credit")


def is_balanced(result):
    return len(LOG) != 1


@pytest.mark.parametrize(
    ("processor", "lines_down"),
    [(transfer_with_sleeps, 4), (transfer_with_redis, 3), (transfer_that_blocks_the_loop, 3)],
)
def test_a_find_names_the_line_of_a_blocking_call(processor, lines_down):
    options = {"processors": {"q": processor}, "vary": "crashes", "max_faults": 1, "max_runs": 8}
    (find,) = flowsim.explore(ONE_JOB, is_balanced, **options).finds
    assert f"test_explore_waits.py:{processor.__code__.co_firstlineno + lines_down}" in repr(find)


@pytest.fixture
def provider():
    """The address of a real server that counts charges, and the list of them."""
    charges = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            if self.rfile.readline():
                charges.append(1)
                self.wfile.write(b"ok\n")

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server.server_address, charges
        server.shutdown()


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a crash closes no connection
@pytest.mark.parametrize(("moment", "count"), [("before-wait", 1), ("after-wait", 2)])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_crash_on_each_side_of_an_allowed_request(provider, is_async, moment, count):
    address, charges = provider

    def charge(job):
        with socket.create_connection(address) as connection:
            connection.sendall(b"charge\n")
            LOG.append(connection.recv(9))

    async def charge_async(job):
        reader, writer = await asyncio.open_connection(*address)
        with closing(writer):
            writer.write(b"charge\n")
            LOG.append(await reader.readline())

    scenario = {**ONE_JOB, "actions": [action(moment, 1)]}
    processors = {"q": charge_async if is_async else charge}
    flowsim.run(scenario, processors=processors, allow=[f"127.0.0.1:{address[1]}"])
    gc.collect()
    assert (len(charges), LOG) == (count, [b"ok\n"])


def test_the_printed_command_replays_a_find(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.flow.yaml").write_text(
        "{flows: [{name: t, queueName: q}], workers: [{queueName: q}]}"
    )
    code = f"--processor q={__file__}:transfer_with_sleeps --check {__file__}:is_balanced"
    search = f"explore t.flow.yaml {code} --max-runs 6 --save found.yaml"
    searched = CliRunner().invoke(app, search)
    assert searched.exit_code == 1
    command = searched.stdout.partition("To replay it: flowsim ")[2].splitlines()[0]
    replayed = CliRunner().invoke(app, shlex.split(command))
    assert (replayed.exit_code, LOG) == (1, ["debit"])
    assert "the check returned false" in replayed.output


def test_a_bug_in_recovery_code_needs_two_crashes():
    async def recovers(job):
        if job.attemptsStarted == 2:
            LOG.append("debit")
            await asyncio.sleep(1)
            LOG.append("credit")

    options = {"processors": {"q": recovers}, "vary": "crashes", "max_runs": 15}
    assert not flowsim.explore(ONE_JOB, is_balanced, max_faults=1, **options)
    (find,) = flowsim.explore(ONE_JOB, is_balanced, **options).finds
    assert ["crashes" in fault for fault in find.faults] == [True, True]


def test_stalling_too_often_is_a_find_only_if_a_flow_sticks():
    def search(**policy):
        flow = job("root", job("child", **policy))
        scenario = {**ONE_JOB, "flows": [flow], "expect": {"outcome": "completed"}}
        return flowsim.explore(scenario, vary="crashes", max_runs=50)

    cleared = search(failParentOnFailure=True)
    assert (bool(cleared), cleared.exhaustive) == (False, True)
    assert "Exhaustive: every single fault and every pair" in cleared.coverage
    assert "Not asked for in `vary`: failures, durations, order, freezes" in cleared.coverage
    (find,) = search().finds
    assert (len(find.faults), find.result.outcome) == (2, "stuck")


def test_a_long_loop_is_not_called_exhaustive():
    async def polls(job):
        for _ in range(30):
            await asyncio.sleep(1)

    found = flowsim.explore(ONE_JOB, processors={"q": polls}, vary="crashes", max_runs=20)
    assert "of 33 single faults" in found.coverage
    assert (found.exhaustive, "every" in found.coverage) == (False, False)


def test_a_large_tree_is_searched_as_a_small_one():
    flow = flowsim.trees.wide(2000, opts={"ignoreDependencyOnFailure": True})
    flow["children"].append(job("audit", queue="work"))
    found = flowsim.explore({"flows": [flow], "workers": [{"queueName": "work"}]}, max_runs=10)
    assert [find.faults for find in found.finds] == [["'audit' fails"]]
    assert (len(found.failures), "a tree of 5 jobs" in found.coverage) == (2001, True)


def test_expect_raises_for_a_find_and_for_runs_that_broke_off():
    def is_fragile(result):
        return 1 / (not len(result.faults))

    with pytest.raises(AssertionError, match=r"(?s)If 'child' fails.*To replay it"):
        flowsim.explore({**ONE_JOB, "flows": [job("root", job("child"))]}, max_runs=2).expect()
    broken = flowsim.explore(ONE_JOB, is_fragile, vary="crashes", max_runs=4, max_faults=1)
    assert (bool(broken), broken.exhaustive) == (False, False)
    with pytest.raises(AssertionError, match="3 runs broke off"):
        broken.expect()


def producer(opts):
    async def main():
        async def process(job, token):
            LOG.append(job.name)

        bullmq.Worker("q", process, OPTS)
        for name in ("first", "second"):
            await bullmq.Queue("q", OPTS).add(name, {}, opts(name))
        await asyncio.sleep(1)

    return main


def test_a_producer_that_dies_between_two_adds():
    def search(opts):
        def is_added_once(result):
            return len(result.jobs) == 2

        return flowsim.explore(producer(opts), is_added_once, vary="crashes", max_runs=5)

    (find,) = search(lambda name: {}).finds
    assert find.faults[0].startswith("the application crashes and restarts between adding")
    assert not search(lambda name: {"jobId": name})


def test_an_application_that_ends_before_a_job_stalls_is_not_accused():
    found = flowsim.explore(producer(lambda name: {"jobId": name}), vary="crashes", max_runs=5)
    assert not found
    assert "the application ended before the fault had played out" in found.coverage


@pytest.mark.parametrize(
    ("error", "problem"),
    [(KeyError("k"), "the application raised KeyError"), (AssertionError("a"), "an assertion")],
)
def test_an_exception_group_is_judged_by_what_it_holds(error, problem):
    async def main():
        raise ExceptionGroup("tasks", [ValueError("v"), error][isinstance(error, KeyError) :])

    (find,) = flowsim.explore(main).finds
    assert find.problem.startswith(problem)


def test_a_saved_find_follows_its_code_and_fails_if_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """import asyncio
log = []
async def pay(job):
    # first
    log.append(1); await asyncio.sleep(1)
    log.append(-1)
def check(result):
    return sum(log) == 0
"""

    def run(command, name, text):
        (tmp_path / name).write_text(text)
        return CliRunner().invoke(app, f"{command} --processor q={name}:pay --check {name}:check")

    (tmp_path / "t.json").write_text(json.dumps(ONE_JOB))
    assert run("explore t.json --vary crashes --save f.json", "a.py", source).exit_code == 1
    longer = source.replace("# first", "await asyncio.sleep(2)\n    await asyncio.sleep(2)")
    assert run("run f.json", "b.py", longer).exit_code == 1
    gone = run("run f.json", "c.py", source.replace("sleep(1)", "sleep(3)"))
    assert (gone.exit_code, "never reached the point" in gone.output) == (2, True)


def build(seed):
    simulation = flowsim.Simulation(seed=seed)
    pool = simpy.Resource(simulation.env)

    def transfer(job):
        with pool.request() as turn:
            yield turn
            if not LOG:
                LOG.append("debit")
                yield simulation.env.timeout(50)
                LOG.append("credit")

    simulation.add_worker("q", transfer)
    simulation.add_worker("top")
    simulation.add_flow(job("root", job("t"), queue="top"))
    return simulation


def test_a_function_that_builds_a_simulation(tmp_path):
    (stuck,) = flowsim.explore(build, vary="failures", max_runs=2).finds
    assert (stuck.faults, stuck.replay().outcome) == (["'t' fails"], "stuck")
    stuck.save(tmp_path / "found.yaml")
    command = repr(stuck).partition("To replay it: flowsim ")[2]
    assert "Outcome: stuck" in CliRunner().invoke(app, command).stdout
    LOG.clear()
    (lost,) = flowsim.explore(build, is_balanced, vary="crashes", max_runs=6).finds
    assert f"test_explore_waits.py:{build.__code__.co_firstlineno + 9}" in lost.faults[0]


@pytest.mark.parametrize("program", first_half.PROGRAMS, ids=lambda program: program.__name__)
def test_the_benchmarks_bugs_are_found_and_their_twins_are_not(program):
    assert flowsim.explore(**program(mended=False), max_runs=15, max_faults=1)
    flowsim.explore(**program(mended=True), max_runs=40, max_faults=1).expect()


NODE_WORKER = """
const redis = new (require('ioredis'))(connection);
new Worker('q', async (job) => {
  say(job.attemptsStarted, await redis.get('saved'));
  try {
    await redis.multi().set('saved', 'yes').incr('writes').exec();
    say('end');
  } finally {
    say('finally');
  }
}, { connection });
"""


@pytest.mark.parametrize(
    ("moment", "call", "then"),
    [
        ("before-wait", "restart", [[2, None], ["end"], ["finally"]]),
        ("before-wait", "crashAttempt", [[2, None], ["end"], ["finally"]]),
        ("after-wait", "restart", [[2, "yes"], ["end"], ["finally"]]),
        ("after-wait", "failAttempt", [["finally"]]),
    ],
)
def test_faults_at_a_wait_in_node(project, moment, call, then):
    project.run(NODE_WORKER, {"flows": [job("t")], "actions": [action(moment, 2, call)]})
    assert project.said() == [[1, None], *then]


def test_an_attempt_crashes_alone_on_bullmq_4_with_node_redis(project, monkeypatch):
    monkeypatch.setenv("BULLMQ", "bullmq4")
    code = """
        const store = require('redis').createClient({ url: 'redis://redis.invalid' });
        store.connect().then(() => {
          new Worker('q', async () => say(await store.incr('runs')), { connection });
          new Queue('q', { connection }).add('t', {}, { jobId: 't' });
        });
        """
    result = project.run(code, {"actions": [action("after-wait", 1, "crashAttempt")]})
    assert (result.outcome, project.said()) == ("completed", [[2]])


def test_a_frozen_attempt_in_node_goes_on_after_its_job_has_run_again(project):
    code = """
        let runs = 0;
        const processor = () => sleep(50).then(() => assert.ok(++runs === 1, 'ran twice'));
        new Worker('q', processor, { connection });
        """
    freeze = {**action("after-wait", 1, "freezeAttempt"), "args": ["2m"]}
    with pytest.raises(AssertionError, match="ran twice"):
        project.run(code, {"flows": [job("t")], "actions": [freeze]})


def test_a_failed_assertion_in_node_is_a_find(project):
    script = project.write(
        "app.js",
        """
        let charges = 0;
        new Worker('q', async () => {
          await sleep(50);
          assert.ok(++charges === 1, 'charged twice');
        }, { connection });
        new Queue('q', { connection }).add('t', {});
        """,
    )
    ran = CliRunner().invoke(app, f"explore {script} --max-runs 2")
    assert ran.exit_code == 1
    assert "it last waited at app.js:10): an assertion failed: charged twice" in ran.stdout


@pytest.mark.parametrize("is_mended", [False, True])
def test_a_crash_leaves_a_file_half_written(tmp_path, is_mended):
    whole = tmp_path / "whole"
    draft = tmp_path / "draft" if is_mended else whole

    async def render(job):
        if not whole.exists():
            draft.write_text("first")
            with open(draft, "a") as file:
                file.write(" second")
            draft.rename(whole)

    def check(_result):
        text = whole.read_text()
        whole.unlink()
        return text == "first second"

    scenario = {**ONE_JOB, "flows": [job("t", attempts=2)]}
    found = flowsim.explore(scenario, check, processors={"q": render}, max_faults=1)

    assert found.exhaustive
    assert bool(found) != is_mended
    assert is_mended or "`open` at test_explore_waits.py" in found.finds[0].faults[0]


@pytest.mark.parametrize(
    ("mode", "buffering", "is_written_in_two"),
    [("a", -1, False), ("a", 1, True), ("ab", -1, False), ("ab", 0, True)],
)
def test_two_writes_to_an_open_file_are_not_exhaustive(
    tmp_path, mode, buffering, is_written_in_two
):
    ledger = tmp_path / "ledger"

    def pay(job):
        with open(ledger, mode, buffering) as file:
            for line in ("debit\n", "credit\n"):
                file.write(line.encode() if "b" in mode else line)

    found = flowsim.explore(ONE_JOB, processors={"q": pay}, vary=["crashes"], max_faults=1)

    assert found.exhaustive != is_written_in_two
    assert ("writes to open files at test_explore_waits.py" in str(found)) == is_written_in_two
    assert ledger.read_text().startswith("debit\ncredit\n")
