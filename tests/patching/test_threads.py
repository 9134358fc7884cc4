"""Threads that users' code starts run in virtual time. Other threads are waited for."""

import asyncio
import concurrent.futures
import contextlib
import queue
import selectors
import socket
import threading
import time

import bullmq
import pytest
import redis
from helpers import job, times

import flowsim

EXECUTOR = concurrent.futures.ThreadPoolExecutor(2)


def run(processor, jobs=1, **keys):
    flows = [{"name": "j", "queueName": "q", "count": jobs}]
    workers = [{"queueName": "q", "name": "w", "opts": {"concurrency": jobs}}]
    return flowsim.run({"flows": flows, "workers": workers, **keys}, processors={"q": processor})


def test_threads_take_turns_at_a_lock():
    lock = threading.Lock()

    def hold():
        with lock:
            time.sleep(60)

    async def process(job):
        await asyncio.to_thread(hold)

    assert times(run(process, jobs=3), "completed") == [60_000, 120_000, 180_000]


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_an_executor_has_its_size_in_every_run(kind):
    def count(_number):
        time.sleep(10)
        return redis.Redis(host="redis.invalid").incr("n")

    def plain(job):
        return sorted(EXECUTOR.map(count, range(4)))

    async def awaits(job):
        call = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(*(call(EXECUTOR, count, n) for n in range(4)))

    for _ in range(2):
        result = run(plain if kind == "plain" else awaits)
        assert (result.end_time, result.jobs.return_value[0]) == (20_000, [1, 2, 3, 4])


@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue])
def test_a_heartbeat_thread_beats_beside_a_plain_processor(make):
    def process(job):
        stop, beats = threading.Event(), make()

        def beat():
            while not stop.wait(10):
                beats.put(time.monotonic())

        (thread := threading.Thread(target=beat)).start()
        time.sleep(25)
        seen = [beats.get() for _ in range(3)]
        stop.set()
        thread.join()
        return seen

    result = run(process)
    assert (result.end_time, result.jobs.return_value[0]) == (30_000, [10, 20, 30])


def test_a_daemon_thread_keeps_a_run_alive_only_while_it_is_awaited():
    async def process(job):
        loop, ticked = asyncio.get_running_loop(), asyncio.Event()

        def tick():
            while True:
                time.sleep(60)
                loop.call_soon_threadsafe(ticked.set)

        threading.Thread(target=tick, daemon=True).start()
        await ticked.wait()

    before = threading.active_count()
    result = run(process)
    assert (result.outcome, result.end_time) == ("completed", 60_000)
    assert threading.active_count() == before


def test_a_crash_ends_its_threads_and_frees_their_locks():
    ran, lock = [], threading.RLock()

    def pay():
        with lock:
            try:
                time.sleep(10)
                ran.append("paid")
            finally:
                ran.append("finally")

    async def process(job):
        await asyncio.to_thread(pay)

    result = run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
    assert (result.outcome, ran) == ("completed", ["paid", "finally"])


@pytest.mark.parametrize("kind", ["plain", "async", "thread"])
def test_a_processor_that_crashes_its_own_worker_runs_no_further(sim, kind):
    ran = []

    def plain(job):
        try:
            if job.attemptsStarted == 1:
                sim.worker("w").restart()
            ran.append("after")
        finally:
            ran.append("finally")

    async def awaits(job):
        await asyncio.to_thread(plain, job) if kind == "thread" else plain(job)

    sim.add_flow(job("x"))
    sim.add_worker("q", plain if kind == "plain" else awaits, name="w")
    assert (sim.run().outcome, ran) == ("completed", ["after", "finally"])


@pytest.mark.parametrize("woken", [True, False])
def test_a_thread_from_before_the_run_is_waited_for(woken):
    requests = queue.Queue()

    def serve():
        while not woken and requests.empty():
            time.sleep(0.001)
        loop, answer = requests.get()
        time.sleep(0.05)
        loop.call_soon_threadsafe(answer.set_result, "answer")

    async def process(job):
        loop = asyncio.get_running_loop()
        requests.put((loop, answer := loop.create_future()))
        return await asyncio.wait_for(answer, 30)

    (thread := threading.Thread(target=serve)).start()
    result = run(process)
    thread.join()
    assert list(result.jobs.return_value) == ["answer"]


def test_a_thread_of_the_run_waits_for_one_from_before_it():
    began, done = [], threading.Event()

    def serve():
        while not began:
            time.sleep(0.001)
        time.sleep(0.05)
        done.set()

    async def process(job):
        began.append(True)
        return await asyncio.to_thread(done.wait, 30)

    (thread := threading.Thread(target=serve)).start()
    result = run(process)
    thread.join()
    assert list(result.jobs.return_value) == [True]


def test_a_lock_that_nothing_can_free_is_refused():
    def process(job):
        lock = threading.Lock()
        threading.Thread(target=lock.acquire).start()
        lock.acquire()

    if threading.active_count() > 1:
        pytest.skip("another thread might free it")
    with pytest.raises(flowsim.InputError, match="a lock that no thread can free"):
        run(process)


def test_a_plain_processor_may_run_a_loop_of_its_own():
    async def inner():
        return await asyncio.to_thread(lambda: 3)

    assert list(run(lambda job: asyncio.run(inner())).jobs.return_value) == [3]


def test_a_thread_that_waits_on_a_pipe_does_not_hang_the_run():
    async def main():
        ours, theirs = socket.socketpair()
        with ours, theirs, selectors.DefaultSelector() as selector:
            selector.register(theirs, selectors.EVENT_READ)
            waiting = asyncio.create_task(asyncio.to_thread(selector.select))
            await asyncio.sleep(0.01)
            ours.send(b"x")
            return len(await waiting)

    result = flowsim.run_app(main)
    assert (result.returned, result.record.slowed_by) == (1, ["a thread"])


def test_blocking_redis_py_waits_on_a_thread():
    client = redis.Redis(host="redis.invalid", socket_timeout=None)

    def wait():
        with client.pubsub(ignore_subscribe_messages=True) as news:
            news.subscribe("news")
            news.get_message(timeout=0)
            heard = [news.get_message(timeout=5), news.get_message(timeout=60)["data"]]
        return [*heard, client.blpop("list", 5), client.blpop("list"), time.monotonic()]

    async def main():
        waiting = asyncio.create_task(asyncio.to_thread(wait))
        await asyncio.sleep(10)
        client.publish("news", "a")
        await asyncio.sleep(10)
        client.rpush("list", "b")
        return await waiting

    assert flowsim.run_app(main).returned == [None, b"a", None, (b"list", b"b"), 20]


def test_a_crash_leaves_a_lock_in_redis_held():
    client, was_held = redis.Redis(host="redis.invalid"), []

    def pay():
        was_held.append(client.exists("lock"))
        with client.lock("lock", timeout=100):
            time.sleep(10)

    async def process(job):
        await asyncio.to_thread(pay)

    run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
    assert was_held == [0, 1]


def test_blocking_code_adds_a_job_on_a_loop_of_its_own_but_starts_no_worker_there():
    options = {"connection": {"host": "redis.invalid"}}

    async def add():
        await bullmq.Queue("q", options).add("a", {})

    async def work():
        await bullmq.Worker("q", add, {**options, "autorun": False}).run()

    result = flowsim.run_app(lambda: asyncio.to_thread(asyncio.run, add()))
    assert list(result.jobs.state) == ["waiting"]
    with pytest.raises(flowsim.InputError, match="a Worker on an event loop of its own"):
        flowsim.run_app(lambda: asyncio.to_thread(asyncio.run, work()))


def test_an_idle_loop_on_a_thread_does_not_slow_the_run():
    async def main():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            await asyncio.sleep(3600)
            answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0, 42), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
        return answer

    result = flowsim.run_app(main)
    assert (result.returned, result.record.slowed_by) == (42, [])
