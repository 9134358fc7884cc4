"""What users' code sees inside a run, and what it leaves behind."""

import asyncio
import contextlib
import datetime
import functools
import gc
import os
import random
import signal
import subprocess
import sys
import sysconfig
import threading
import time
import uuid
import weakref

import bullmq
import pytest
import redis
import redis.asyncio
from helpers import history, job, times

import flowsim

APP = "(application)"
URL = "redis://redis.invalid"
OPTS = {"connection": {"host": "redis.invalid", "socket_timeout": None}}
THREE_JOBS = {
    "flows": [{"name": "j", "queueName": "q", "count": 3}],
    "workers": [{"queueName": "q"}],
}


async def does_nothing(job, token):
    return 1


def crash_at(time, worker="q-worker", call="crash"):
    return {"actions": [{"at": time, "worker": worker, "call": call}]}


# Clocks and chance


def observe(job):
    now = datetime.datetime.now(datetime.UTC).isoformat()[:19]
    return [now, time.monotonic(), random.random(), str(uuid.uuid4())]


async def observe_async(job):
    return observe(job)


def observe_in_a_generator(job):
    return observe(job)
    yield


@pytest.mark.parametrize("processor", [observe, observe_async, observe_in_a_generator])
def test_clocks_and_chance_follow_the_run_in_every_processor(processor):
    def seen(seed):
        scenario = {**THREE_JOBS, "behaviors": [{"duration": "1m"}]}
        return list(flowsim.run(scenario, processors={"q": processor}, seed=seed).jobs.return_value)

    first, again, other = seen(1), seen(1), seen(2)
    assert first == again
    assert first[2][:2] == other[2][:2] == ["2010-01-01T00:03:00", 180]
    assert len({value for row in first + other for value in row[2:]}) == 12


def test_chance_follows_the_run_in_a_backoff_strategy():
    def retried_at():
        settings = {"backoffStrategy": lambda *_: random.randrange(10**6)}
        scenario = {
            "flows": [job("x", attempts=2, backoff={"type": "own"})],
            "workers": [{"queueName": "q", "opts": {"settings": settings}}],
            "behaviors": [{"fail": "down"}],
        }
        return times(flowsim.run(scenario), "active")

    assert retried_at() == retried_at()


def test_a_clock_that_was_kept_before_the_run_follows_it():
    kept, sleep = functools.partial(time.monotonic), {"sleep": time.sleep}

    async def main(clock=time.perf_counter):
        await asyncio.sleep(5)
        await asyncio.to_thread(sleep["sleep"], 2)
        return kept(), clock()

    before = kept()
    assert flowsim.run_app(main).returned == (7, 7)
    assert before < kept() < before + 60


def test_a_plain_processors_sleep_is_its_duration(sim):
    def process(job):
        start = time.time()
        time.sleep(40)
        time.sleep(50)
        return round(time.time() - start)

    sim.queue("q").addBulk([{"name": "x"}] * 2)
    sim.add_worker("q", process, {"concurrency": 2})
    result = sim.run()
    assert (times(result, "completed"), list(result.jobs.return_value)) == ([90_000] * 2, [90] * 2)
    assert result.faults.empty


def test_an_async_processors_sleep_freezes_its_worker(sim):
    async def process(job):
        time.sleep(100 if job.attemptsStarted == 1 else 0)

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    sim.at(1, lambda: sim.add_worker("q", process))
    result = sim.run()
    assert list(result.faults.fault) == ["freeze"]
    assert len(times(result, "active")) == 2  # its lock lapsed, and the other worker took it
    assert "blocked-event-loop" in list(result.explain().findings.kind)


def test_a_sleep_in_an_application_holds_up_the_whole_process():
    async def main():
        async def blocks(job, token):
            time.sleep(3)

        bullmq.Worker("q", blocks, OPTS)
        await bullmq.Queue("q", OPTS).add("x", {})
        await asyncio.sleep(1)
        resumed_at = time.monotonic()
        await asyncio.sleep(1)
        return resumed_at

    result = flowsim.run_app(main, {"latency": 0})
    assert (result.returned, times(result, "completed")) == (3, [3000])


def test_a_freeze_of_the_application_holds_up_its_workers():
    async def main():
        bullmq.Worker("q", does_nothing, OPTS)
        await asyncio.sleep(20)

    freeze = {"at": 100, "worker": APP, "call": "freeze", "args": ["5s"]}
    scenario = {"latency": 0, "flows": [{**job("x"), "at": 200}], "actions": [freeze]}
    assert times(flowsim.run_app(main, scenario), "completed") == [5100]


def test_every_clock_agrees_with_the_start():
    async def main():
        await asyncio.sleep(86_400)
        moments = [
            time.time(),
            time.clock_gettime(time.CLOCK_REALTIME),
            time.mktime(time.localtime()),
            *(time.mktime(time.strptime(text)) for text in (time.ctime(), time.asctime())),
            time.mktime(time.strptime(time.strftime("%Y %j %H %M %S"), "%Y %j %H %M %S")),
            datetime.datetime.now().timestamp(),
            uuid.uuid1().time / 1e7 - 12_219_292_800,  # the seconds from 1582 to 1970
        ]
        if hasattr(uuid, "uuid7"):
            moments.append(uuid.uuid7().time / 1000)
        return set(map(round, moments)), time.clock_gettime(time.CLOCK_MONOTONIC)

    for year in (2030, 2001):
        second_day = datetime.datetime(year, 1, 2, tzinfo=datetime.UTC).timestamp()
        assert flowsim.run_app(main, start=f"{year}-01-01").returned == ({second_day}, 86_400)


@pytest.mark.slow
def test_reading_the_clock_five_million_times_does_not_use_up_a_lock(sim):
    async def process(job):
        for _ in range(5_000_000):
            time.monotonic()

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    assert sim.run().end_time < 5000


def test_a_loop_that_watches_the_clock_ends(sim):
    def process(job):
        end = time.monotonic() + 0.05
        while time.monotonic() < end:
            pass

    sim.add_flow(job("x"))
    sim.add_worker("q", process)
    assert 50 <= sim.run().end_time <= 51


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.slow
def test_a_job_may_sleep_120_000_times(sim, kind):
    def plain(job):
        for _ in range(120_000):
            time.sleep(1)

    async def awaits(job):
        for _ in range(120_000):
            await asyncio.sleep(1)

    sim.add_flow(job("x"))
    sim.add_worker("q", plain if kind == "plain" else awaits)
    assert times(sim.run(), "completed") == [120_000_000]


# Interrupts, other runs and other threads


@pytest.mark.parametrize("kind", ["processor", "application"])
def test_a_run_goes_on_after_ctrl_c_as_if_there_was_none(kind):
    def result(interrupted):
        async def process(job, token):
            if interrupted and int(job.id) % 3 == 0:
                os.kill(os.getpid(), signal.SIGINT)
            await asyncio.sleep(random.random())
            return str(uuid.uuid4())

        async def main():
            bullmq.Worker("q", process, {**OPTS, "concurrency": 2})
            await asyncio.sleep(60)

        sim = flowsim.Simulation(app=main if kind == "application" else None)
        sim.queue("q").addBulk([{"name": "x"}] * 10)
        if kind == "processor":
            sim.add_worker("q", process, {"concurrency": 2})
        for _ in range(3 * interrupted):
            with pytest.raises(KeyboardInterrupt):
                sim.run()
        with sim:
            return sim.run().to_json()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert result(interrupted=True) == result(interrupted=False)
    finally:
        signal.signal(signal.SIGINT, before)


def test_a_script_that_edits_decoded_tables_does_not_change_the_next_run():
    def firings(wait):
        async def main():
            await asyncio.sleep(wait)
            await bullmq.Queue("q", OPTS).upsertJobScheduler("s", {"every": 60_000})
            bullmq.Worker("q", does_nothing, OPTS)
            await asyncio.sleep(200)

        return [round(at / 1000) - wait for at in times(flowsim.run_app(main), "active")]

    assert firings(10) == firings(45) == [0, 60, 120, 180]


@pytest.mark.parametrize("scenario", [{}, {"until": 500}, crash_at(500), crash_at(500, APP)])
def test_a_finished_run_is_freed(scenario):
    references = []

    async def main(simulation):
        async def process(job, token):
            await asyncio.sleep(1)

        worker = bullmq.Worker("q", process, OPTS)
        references.extend([weakref.ref(worker), weakref.ref(simulation.world)])
        await bullmq.Queue("q", OPTS).add("a", {})
        await asyncio.sleep(2)

    result = flowsim.run_app(main, scenario)
    gc.collect()
    assert len(result.jobs) == 1
    assert [reference() for reference in references] == [None, None]


def test_another_thread_keeps_the_real_clock_and_its_real_redis(redis_url):
    inside, finished, seen = threading.Event(), threading.Event(), []

    async def write():
        async with redis.asyncio.from_url(redis_url) as client:
            await client.rpush("audit", "async")

    def audit():
        inside.wait()
        try:
            with redis.from_url(redis_url) as client:
                client.rpush("audit", "blocking")
            asyncio.run(write())
            seen.extend([datetime.datetime.now().year, time.time()])
        finally:
            finished.set()

    async def main():
        inside.set()
        finished.wait(20)

    thread = threading.Thread(target=audit)
    thread.start()
    flowsim.run_app(main)
    thread.join()
    assert seen == [datetime.datetime.now().year, pytest.approx(time.time(), abs=60)]
    with redis.from_url(redis_url) as client:
        assert client.lpop("audit", 5) == [b"blocking", b"async"]


# Applications


class CallableMain:
    async def __call__(self):
        return {3}


async def identity(value):
    return value


@pytest.mark.parametrize(
    "main", [lambda: identity({3}), functools.partial(identity, {3}), CallableMain()]
)
def test_main_is_any_callable_that_gives_a_coroutine(main):
    assert flowsim.run_app(main).returned == {3}


@pytest.mark.parametrize(("latency", "elapsed"), [(None, 3), (0, 0), (20, 60)])
def test_an_applications_round_trip(latency, elapsed):
    async def main():
        client = redis.asyncio.from_url(URL)
        for _ in range(3):
            await client.ping()
        return round(time.monotonic() * 1000)

    scenario = {} if latency is None else {"latency": latency}
    assert flowsim.run_app(main, scenario).returned == elapsed


def test_simulated_workers_beside_an_application_have_no_latency():
    assert times(flowsim.run_app(lambda: asyncio.sleep(1), THREE_JOBS), "completed") == [0, 0, 0]


@pytest.mark.parametrize("name", ["mail:out", "{mail}", "mail/*", "a:wait"])
def test_any_queue_name_that_the_client_accepts(name):
    async def main():
        child = {"name": "c", "queueName": name, "data": {}}
        await bullmq.FlowProducer(OPTS).add({**child, "name": "p", "children": [child]})
        bullmq.Worker(name, does_nothing, OPTS)
        await asyncio.sleep(5)

    result = flowsim.run_app(main)
    assert (result.outcome, list(result.jobs.queue_name)) == ("completed", [name, name])


@pytest.mark.parametrize(
    ("name", "delay", "cause"),
    [
        ("邮件 队列", 0, 'run() raised "Client names cannot contain spaces'),  # as on a real Redis
        ("mail", 9000, "The application returned at 5"),
    ],
)
def test_why_a_worker_stopped(name, delay, cause):
    async def main():
        await bullmq.Queue(name, OPTS).add("x", {}, {"delay": delay})
        worker = bullmq.Worker(name, does_nothing, {**OPTS, "autorun": False})
        running = asyncio.ensure_future(worker.run())
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.sleep(5)

    assert cause in flowsim.run_app(main).explain().findings.message[0]


def test_a_transaction_with_a_bad_command_does_nothing_and_keys_expire_on_time():
    async def main():
        client = redis.asyncio.from_url(URL)
        with pytest.raises(redis.ResponseError):
            await client.pipeline().set("k", 1).execute_command("GET").execute()
        await client.set("short", 1, px=500)
        left = await client.pttl("short")
        await asyncio.sleep(0.5)
        return left, await client.exists("k", "short")

    assert flowsim.run_app(main, {"latency": 0}).returned == (500, 0)


def test_loopback_names_are_one_server_and_others_are_not():
    async def main(*hosts):
        return [await redis.asyncio.Redis(host=host, port=1).incr("n") for host in hosts]

    assert flowsim.run_app(lambda: main("localhost", "127.0.0.1", "::1")).returned == [1, 2, 3]
    with pytest.raises(flowsim.InputError, match=r"old\.invalid:1 and new\.invalid:1"):
        flowsim.run_app(lambda: main("old.invalid", "new.invalid"))


def test_an_outage_fails_an_applications_calls_and_its_worker_recovers():
    async def main():
        bullmq.Worker("q", does_nothing, OPTS)
        client = redis.asyncio.from_url(URL)
        await client.set("kept", 1)
        await bullmq.Queue("q", OPTS).add("x", {}, {"delay": 20_000})
        await asyncio.sleep(15)
        with pytest.raises(redis.ConnectionError):
            await client.ping()
        await asyncio.sleep(300)
        return await client.get("kept")

    result = flowsim.run_app(main, {"actions": [{"at": "10s", "call": "outage", "args": ["60s"]}]})
    assert (result.returned, result.outcome) == (b"1", "completed")
    assert 70_000 <= times(result, "completed")[0] < 100_000


def test_a_socket_times_out_as_its_client_says():
    async def main(**options):
        with contextlib.suppress(redis.TimeoutError):
            await redis.asyncio.from_url(URL, **options).blpop("empty", 30)
        return round(time.monotonic())

    assert flowsim.run_app(lambda: main(socket_timeout=2)).returned == 2
    assert flowsim.run_app(lambda: main(socket_timeout=None)).returned == 30
    default = redis.asyncio.Connection().socket_timeout
    assert flowsim.run_app(main).returned == (default or 30)


@pytest.mark.parametrize(("socket_timeout", "outcome"), [(5, "stuck"), (None, "completed")])
def test_a_delay_that_is_longer_than_the_socket_timeout(socket_timeout, outcome):
    """On a real Redis too, bullmq 3.4.4 does not run this job in 100 s if its socket times out."""

    async def main():
        opts = {"connection": {"host": "redis.invalid", "socket_timeout": socket_timeout}}
        await bullmq.Queue("q", opts).add("x", {}, {"delay": 8000})
        bullmq.Worker("q", does_nothing, opts)
        await asyncio.sleep(100)

    result = flowsim.run_app(main)
    assert result.outcome == outcome
    assert ("socket_timeout" in str(result.explain())) == (outcome == "stuck")


# Crashes


def cleaning_up(kind, ran):
    @contextlib.asynccontextmanager
    async def transaction():
        try:
            yield
        finally:
            ran.append("async context manager")

    @contextlib.contextmanager
    def span():
        try:
            yield
        finally:
            ran.append("context manager")

    async def rows():
        try:
            while True:
                yield
        finally:
            ran.append("async generator")

    async def wait():
        try:
            await asyncio.sleep(10)
        except BaseException:
            ran.append("except")
            raise
        finally:
            ran.append("finally")

    async def nested(job, token):
        async with transaction():
            with span():
                async for _ in rows():
                    await wait()

    async def stacked(job, token):
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(transaction())
            stack.enter_context(span())
            await wait()

    async def slow_rows():
        yield await wait()

    async def inside_a_generator(job, token):
        async for _ in slow_rows():
            pass

    async def tasks(job, token):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.wait_for(wait(), 20))
            await asyncio.gather(wait(), wait())

    return locals()[kind]


@pytest.mark.parametrize("kind", ["nested", "stacked", "inside_a_generator", "tasks"])
@pytest.mark.parametrize("victim", ["simulated", "q-worker", APP])
def test_a_crash_runs_no_cleanup_then_or_later(kind, victim):
    ran = []

    async def main():
        bullmq.Worker("q", cleaning_up(kind, ran), OPTS)
        await asyncio.sleep(20)

    if victim == "simulated":
        scenario = {
            **THREE_JOBS,
            "workers": [{"queueName": "q", "name": "w"}],
            **crash_at(500, "w"),
        }
        result = flowsim.run(scenario, processors={"q": cleaning_up(kind, ran)})
    else:
        result = flowsim.run_app(main, {"flows": THREE_JOBS["flows"], **crash_at(500, victim)})
    gc.collect()
    assert (ran, list(result.jobs.state)) == ([], ["active", "waiting", "waiting"])


@pytest.mark.parametrize("make", [asyncio.Lock, asyncio.Condition, asyncio.BoundedSemaphore])
def test_a_crash_frees_what_its_tasks_held_or_waited_for(sim, make):
    guard = make()

    async def process(job):
        async with guard:
            await asyncio.sleep(1)

    sim.queue("doomed").addBulk([{"name": "x"}] * 3)
    sim.at(10, lambda: sim.add_flow(job("other")))
    sim.add_worker("q", process)
    sim.at(300, sim.add_worker("doomed", process, {"concurrency": 3}).crash)
    assert history(sim.run(), "other")[-1] == (1300, "completed")
    assert not guard.locked()


@pytest.mark.parametrize(("first", "second"), [("model", "real"), ("real", "model")])
@pytest.mark.parametrize("crashes", [False, True])
def test_simulated_and_real_workers_share_a_queue(first, second, crashes):
    """Each sees the other's locks as they would really be, however long the job has run."""

    async def process(job, token):
        await asyncio.sleep(3600)

    async def main(simulation):
        await bullmq.Queue("q", OPTS).add("x", {})
        for name in (first, second):
            if name == "real":
                bullmq.Worker("q", process, {**OPTS, "name": name})
            else:
                simulation.add_worker("q", process, name=name)
            await asyncio.sleep(1)
        await asyncio.sleep(1000)
        if crashes:
            simulation.worker(first).crash()
        await asyncio.sleep(5000)

    result = flowsim.run_app(main)
    starts = result.timeline.query("to_state == 'active'")
    assert (result.outcome, list(starts.worker)) == ("completed", [first, second][: 1 + crashes])
    if crashes:  # its lock has 15 to 30 s left, and then a check comes within 30 s
        assert 15_000 <= starts.time.iloc[1] - 1_002_000 <= 61_000


# Blocking redis-py


def test_blocking_redis_py_reaches_the_simulated_store(sim):
    client = redis.Redis(host="redis.invalid", decode_responses=True)

    def process(job):
        with client.lock("lock", timeout=5):
            count, _ = client.pipeline().incr("seen").pexpire("seen", 1500).execute()
        return [count, client.lrange("bull:q:active", 0, -1), client.get("lock")]

    for delay in (0, 1000, 3000):
        sim.queue("q").add("x", {}, {"delay": delay})
    sim.add_worker("q", process)
    expected = [[1, ["1"], None], [2, ["2"], None], [1, ["3"], None]]
    assert list(sim.run().jobs.return_value) == expected


def test_blocking_redis_py_cannot_wait(sim):
    sim.add_flow(job("x"))
    sim.add_worker("q", lambda job: redis.from_url(URL).blpop("empty", 5))
    with pytest.raises(flowsim.InputError, match=r"redis\.asyncio"):
        sim.run()


def test_redis_py_may_be_imported_inside_a_processor():
    program = f"""
import sys, flowsim
def process(job):
    import redis
    return redis.from_url({URL!r}).incr("n")
assert "redis" not in sys.modules
result = flowsim.run({THREE_JOBS}, processors={{"q": process}})
print([row.return_json for row in result.record.jobs])
"""
    assert subprocess.check_output([sys.executable, "-c", program]) == b"['1', '2', '3']\n"


def test_an_application_may_end_with_tasks_in_the_background():
    tasks = set()

    async def main():
        tasks.add(task := asyncio.create_task(asyncio.sleep(60)))
        task.add_done_callback(tasks.discard)
        await asyncio.sleep(1)

    flowsim.run_app(main)
    assert not tasks


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", 1)
    with pytest.raises(flowsim.InputError, match="free-threaded"):
        flowsim.run_app(lambda: asyncio.sleep(1))
