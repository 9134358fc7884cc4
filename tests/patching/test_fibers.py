"""A plain processor stops at `time.sleep`, as it would on a thread, but stays on the main one."""

import asyncio
import concurrent.futures
import contextlib
import sqlite3
import threading
import time

import pytest
from helpers import job, times

import flowsim


def run(processor, jobs, **keys):
    flows = [{"name": "j", "queueName": "q", "opts": {"jobId": f"j{n}"}} for n in range(jobs)]
    workers = [{"queueName": "q", "name": "w", "opts": {"concurrency": jobs}}]
    return flowsim.run({"flows": flows, "workers": workers, **keys}, processors={"q": processor})


def test_effects_come_in_the_order_of_their_times():
    log = []

    def process(job):
        time.sleep({"j0": 30, "j1": 10, "j2": 20}[job.id])
        log.append((job.id, time.monotonic(), threading.get_ident()))

    run(process, 3)
    here = threading.get_ident()
    assert log == [("j1", 10, here), ("j2", 20, here), ("j0", 30, here)]


def test_short_sleeps_add_up_exactly():
    def process(job):
        for seconds in [0.0001, 0.0015] * 1000:
            time.sleep(seconds)

    assert times(run(process, 2), "completed") == [1600, 1600]


@pytest.mark.parametrize("end", ["crash", "close"])
def test_nothing_runs_after_the_sleep_that_a_process_ends_in(end):
    log = []

    def process(job):
        try:
            log.append("debit")
            time.sleep(10)
            log.append("credit")
        finally:
            log.append("cleanup")

    with flowsim.Simulation() as sim:
        sim.add_flow(job("x"))
        worker = sim.add_worker("q", process)
        if end == "crash":
            sim.at("5s", worker.crash)
        sim.run_until("1m" if end == "crash" else "5s")
    assert log == ["debit"]


def test_a_sleep_lasts_from_one_run_to_the_next_and_through_a_freeze(sim):
    def process(job):
        time.sleep(10)
        return time.monotonic()

    sim.add_flow(job("x"))
    worker = sim.add_worker("q", process)
    sim.run_until("5s")
    worker.freeze("8s")
    assert list(sim.run().jobs.return_value) == [13]


def test_other_code_that_blocks_does_not_cut_a_sleep_short(sim):
    log = []

    def sleeps(job):
        time.sleep(10)
        log.append("credit")

    async def blocks(job):
        time.sleep(20)

    sim.add_flow(job("x"))
    sim.queue("other").add("y", {}, {"delay": 1000})
    sim.at("5s", sim.add_worker("q", sleeps).crash)
    sim.add_worker("other", blocks)
    sim.run()
    assert log == []


@pytest.mark.parametrize("make", [threading.Lock, threading.RLock, threading.Semaphore])
def test_a_lock_that_is_held_through_a_sleep_keeps_others_out(make):
    lock, total = make(), [0]

    def process(job):
        with lock, lock if make is threading.RLock else contextlib.nullcontext():
            before = total[0]
            time.sleep(10)
            total[0] = before + 1

    assert times(run(process, 3), "completed") == [10_000, 20_000, 30_000]
    assert total == [3]


def test_a_deadlock_names_its_line():
    locks = [threading.Lock(), threading.Lock()]

    def process(job):
        first, second = locks if job.id == "j0" else locks[::-1]
        with first:
            time.sleep(1)
            with second:
                pass

    result = run(process, 2)
    assert result.outcome == "stuck"
    assert f"test_fibers.py:{process.__code__.co_firstlineno + 4}" in str(result.explain())


def test_a_failed_assertion_after_a_sleep_stops_the_run():
    def process(job):
        time.sleep(1)
        assert job.id == "another", "wrong job"

    with pytest.raises(AssertionError, match="wrong job"):
        run(process, 1)


def test_an_endless_loop_of_sleeps_is_stopped():
    def process(job):
        while True:
            time.sleep(1)

    assert run(process, 1, patience=0.01).outcome == "unfinished"


def test_a_processor_may_have_its_own_event_loop():
    async def inner():
        time.sleep(1)

    def process(job):
        time.sleep(1)
        asyncio.run(inner())

    assert times(run(process, 2), "completed") == [2000, 2000]


def test_a_tests_own_sqlite_connection_can_be_used():
    def process(job):
        time.sleep(1)
        return db.execute("SELECT 7").fetchone()[0]

    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        assert list(run(process, 2).jobs.return_value) == [7, 7]


@pytest.mark.parametrize(
    ("seconds", "states"), [(2, ["completed"] * 2), (6, ["completed", "failed"])]
)
def test_a_locked_sqlite_file_is_waited_for_as_long_as_its_timeout(tmp_path, seconds, states):
    def process(job):
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=5)) as db, db:
            db.executemany("INSERT INTO t VALUES (?)", iter([[1], [2]]))
            time.sleep(seconds)

    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as ours:
        ours.execute("CREATE TABLE t (n)")
        result = run(process, 2)
        rows = ours.execute("SELECT count(*) FROM t").fetchone()[0]
    assert (list(result.jobs.state), rows) == (states, 2 * states.count("completed"))
    assert result.end_time == pytest.approx(4000 if seconds == 2 else 6000, abs=10)


def test_another_thread_cannot_resume_a_sleeping_processor(sim):
    sim.add_flow(job("x"))
    sim.add_worker("q", lambda job: time.sleep(10))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(sim.run_until, "5s").result()
        with pytest.raises(flowsim.InputError, match="Run it from that thread"):
            sim.run()
