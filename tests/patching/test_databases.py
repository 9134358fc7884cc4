"""Python processors beside a real PostgreSQL, through each common driver and pool.

Expected times and values are those that PostgreSQL's rules give: a row lock is held until its
transaction ends, and a connection that is dropped rolls back.
"""

import asyncio
import contextlib
import gc
import itertools
import sqlite3
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType

import aiosqlite
import asyncpg
import bullmq
import psycopg
import psycopg2
import psycopg_pool
import pymysql
import pytest
import sqlalchemy
from helpers import times
from sqlalchemy.ext.asyncio import create_async_engine

import flowsim

OPTS = {"connection": {"host": "redis.invalid", "socket_timeout": None}}
ASYNC = ["asyncpg", "asyncpg pool", "psycopg", "psycopg pool", "orm+asyncpg", "orm+psycopg"]
BLOCKING = ["blocking", "blocking pool", "blocking orm", "psycopg2", "orm+psycopg2"]
TABLES = itertools.count()


class Database:
    """A table with one counter, and a transaction through any driver. Pools hold `size`."""

    def __init__(self, port):
        self.allow = [f"127.0.0.1:{port}"]
        self.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
        self.table = f"counter_{next(TABLES)}"
        self.add_one = f"update {self.table} set n = n + 1"
        self.tls, self.size, self.pool = "disable", 1, None
        self.outside(f"create table {self.table} as select 0 n")

    @property
    def dsn(self):
        return f"{self.url}?sslmode={self.tls}"

    def outside(self, statement):
        with psycopg.connect(self.url) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchone()[0] if cursor.description else None

    @property
    def count(self):
        return self.outside(f"select n from {self.table}")

    @contextlib.asynccontextmanager
    async def transaction(self, driver):
        if driver == "asyncpg":
            connection = await asyncpg.connect(self.dsn)
            async with connection.transaction():
                yield connection.execute
            await connection.close()
        elif driver == "asyncpg pool":
            self.pool = self.pool or asyncpg.create_pool(self.dsn, min_size=0, max_size=self.size)
            async with (await self.pool).acquire() as connection, connection.transaction():
                yield connection.execute
        elif driver == "psycopg":
            async with await psycopg.AsyncConnection.connect(self.dsn) as connection:
                yield connection.execute
        elif driver == "psycopg pool":
            self.pool = self.pool or psycopg_pool.AsyncConnectionPool(
                self.dsn, min_size=self.size, open=False, timeout=300
            )
            await self.pool.open()
            async with self.pool.connection() as connection:
                yield connection.execute
        else:
            url = self.url.replace("postgresql", driver.replace("orm", "postgresql"))
            tls = {"ssl" if "asyncpg" in driver else "sslmode": self.tls}
            self.pool = self.pool or create_async_engine(
                url, pool_size=self.size, max_overflow=0, connect_args=tls
            )
            async with self.pool.begin() as connection:
                yield connection.exec_driver_sql

    @contextlib.contextmanager
    def blocking_transaction(self, driver):
        if driver == "blocking":
            with psycopg.connect(self.dsn) as connection:
                yield connection.execute
        elif driver == "psycopg2":
            with contextlib.closing(psycopg2.connect(self.dsn)) as connection, connection:
                yield connection.cursor().execute
        elif driver == "blocking pool":
            self.pool = self.pool or psycopg_pool.ConnectionPool(
                self.dsn, min_size=self.size, open=True
            )
            with self.pool.connection() as connection:
                yield connection.execute
        else:
            dialect = "psycopg2" if driver == "orm+psycopg2" else "psycopg"
            url = self.dsn.replace("postgresql", f"postgresql+{dialect}")
            self.pool = self.pool or sqlalchemy.create_engine(
                url, pool_size=self.size, max_overflow=0
            )
            with self.pool.begin() as connection:
                yield connection.exec_driver_sql

    def processor(self, driver, statement, then_sleep=0):
        def plain(job):
            with self.blocking_transaction(driver) as execute:
                execute(statement)
                time.sleep(then_sleep)

        async def awaits(job, token=None):
            async with self.transaction(driver) as execute:
                await execute(statement)
                await asyncio.sleep(then_sleep)

        return plain if driver in BLOCKING else awaits

    def run(self, processor, jobs=1, actions=()):
        scenario = {
            "flows": [{"name": "j", "queueName": "q", "count": jobs}],
            "workers": [{"queueName": "q", "name": "w", "opts": {"concurrency": jobs}}],
            "actions": list(actions),
        }
        return flowsim.run(scenario, processors={"q": processor}, allow=self.allow)


@pytest.fixture
def db(postgres_port):
    database = Database(postgres_port)
    yield database
    if isinstance(database.pool, psycopg_pool.ConnectionPool):
        database.pool.close()
    elif isinstance(database.pool, sqlalchemy.Engine):
        database.pool.dispose()


@pytest.mark.parametrize("tls", ["disable", "require"])
@pytest.mark.parametrize("driver", ASYNC + BLOCKING)
def test_a_reply_in_pieces_takes_no_virtual_time(db, driver, tls):
    db.tls = tls
    pieces = "do $$ begin raise notice 'a'; perform pg_sleep(0.02); raise notice 'b'; end $$"
    result = db.run(db.processor(driver, pieces, then_sleep=3600))
    assert (result.outcome, times(result, "completed")) == ("completed", [3_600_000])
    assert not result.record.raced


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg pool", "blocking", "psycopg2"])
def test_a_job_gets_a_row_lock_that_a_sleeping_job_holds(db, driver):
    db.size = 2
    result = db.run(db.processor(driver, db.add_one, then_sleep=0.05), jobs=2)
    first, second = times(result, "completed")
    assert (first, db.count) == (50, 2)
    assert 100 <= second < 1000
    assert result.record.slowed_by


@pytest.mark.parametrize("driver", [name for name in ASYNC + BLOCKING if "pool" in name])
def test_jobs_that_wait_for_a_pool_do_not_slow_the_run(db, driver):
    result = db.run(db.processor(driver, db.add_one, then_sleep=10), jobs=3)
    assert (times(result, "completed"), db.count) == ([10_000, 20_000, 30_000], 3)
    assert not result.record.slowed_by


@pytest.mark.parametrize("driver", ASYNC + BLOCKING)
def test_a_crash_rolls_back_and_leaves_a_shared_pool_working(db, driver):
    """With a pool, the second job is waiting for the only connection when the crash comes."""
    jobs = 1 if driver in ("asyncpg", "psycopg", "blocking", "psycopg2") else 2
    crash = {"at": "5s", "worker": "w", "call": "restart"}
    result = db.run(db.processor(driver, db.add_one, then_sleep=10), jobs, [crash])
    assert (result.outcome, len(times(result, "active")), db.count) == ("completed", 2 * jobs, jobs)
    assert result.errors.empty


@pytest.mark.parametrize("victim", ["q-worker", "(application)"])
def test_a_crash_in_an_application_rolls_back(db, victim):
    async def main():
        pool = await asyncpg.create_pool(db.dsn, min_size=2, max_size=2)

        async def pay(job, token):
            async with pool.acquire() as connection, connection.transaction():
                await connection.execute(db.add_one)
                await asyncio.sleep(10)

        bullmq.Worker("q", pay, OPTS)
        await asyncio.sleep(200)

    scenario = {
        "flows": [{"name": "j", "queueName": "q"}],
        "actions": [{"at": "5s", "worker": victim, "call": "restart"}],
    }
    result = flowsim.run_app(main, scenario, allow=db.allow)
    assert (result.outcome, len(times(result, "active")), db.count) == ("completed", 2, 1)
    assert not result.record.raced


@pytest.mark.parametrize("driver", ["asyncpg pool", "psycopg", "blocking"])
def test_a_search_puts_faults_around_each_statement(db, driver, caplog):
    """A job that commits and then crashes runs again, so the counter passes 1."""

    def counts_once(_result):
        count = db.count
        db.outside(f"update {db.table} set n = 0")
        db.pool = None
        return count <= 1

    scenario = {"flows": [{"name": "j", "queueName": "q"}], "workers": [{"queueName": "q"}]}
    options = {"processors": {"q": db.processor(driver, db.add_one)}, "allow": db.allow}
    found = flowsim.explore(
        scenario, counts_once, vary=["crashes", "freezes"], max_runs=20, **options
    )
    assert any("crashes" in repr(find) for find in found.finds)
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:.*sqlite3.Connection")  # a victim never closes its own
@pytest.mark.parametrize("is_atomic", [False, True])
@pytest.mark.parametrize("driver", ["psycopg2", "sqlite3"])
@pytest.mark.slow
def test_a_search_crashes_between_a_compiled_drivers_statements(db, tmp_path, driver, is_atomic):
    """A crash after the first commit leaves the order claimed, and its retry then does nothing."""
    url, table = db.url, db.table

    def connect():
        made = psycopg2.connect(url) if driver == "psycopg2" else sqlite3.connect(tmp_path / "db")
        return contextlib.closing(made)

    def ship(job):
        with connect() as connection, connection:
            cursor = connection.cursor()
            cursor.execute(f"update {table} set n = 1 where n = 0")
            if cursor.rowcount:
                if not is_atomic:
                    connection.commit()
                cursor.execute(f"update {table} set n = 2")

    def was_shipped(_result):
        with connect() as connection, connection:
            cursor = connection.cursor()
            cursor.execute(f"select n from {table}")
            (state,) = cursor.fetchone()
            cursor.execute(f"update {table} set n = 0")
        return state == 2

    with connect() as connection, connection:
        connection.cursor().execute(f"create table if not exists {table} as select 0 n")
    scenario = {"flows": [{"name": "j", "queueName": "q"}], "workers": [{"queueName": "q"}]}
    options = {"processors": {"q": ship}, "allow": db.allow if driver == "psycopg2" else []}
    found = flowsim.explore(scenario, was_shipped, vary=["crashes"], max_faults=1, **options)
    assert (bool(found), found.exhaustive) == (not is_atomic, True)


@pytest.mark.parametrize("driver", ["psycopg2", "sqlite3"])
def test_a_crash_rolls_back_a_connection_that_outlives_its_worker(db, driver):
    shared = psycopg2.connect(db.url) if driver == "psycopg2" else sqlite3.connect(":memory:")
    db.allow = db.allow if driver == "psycopg2" else []

    async def process(job):
        if job.attemptsStarted == 1:
            cursor.execute(db.add_one)
            await asyncio.sleep(10)

    with contextlib.closing(shared):
        cursor = shared.cursor()
        cursor.execute(f"create table if not exists {db.table} as select 0 n")
        shared.commit()
        db.run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
        if driver == "psycopg2":
            assert db.outside(f"select n from {db.table} for update nowait") == 0
        else:
            assert list(shared.execute(f"select n from {db.table}")) == [(0,)]


@pytest.mark.filterwarnings("ignore:.*aiosqlite")  # the victim never closes its own
def test_a_crash_frees_a_database_that_a_librarys_thread_had_locked(db, tmp_path):
    kept = []

    async def process(job):
        async with aiosqlite.connect(tmp_path / "db", timeout=0) as connection:
            kept.append(connection)
            await connection.execute("insert into payments values (1)")
            await asyncio.sleep(10)
            await connection.commit()

    async def free_the_connections():
        # Outside a loop, aiosqlite's finalizer would make one and leave it open.
        kept.clear()
        gc.collect()

    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as ours:
        ours.execute("create table payments (amount)")
        result = db.run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
        assert (result.outcome, len(kept)) == ("completed", 2)
        assert list(ours.execute("select * from payments")) == [(1,)]
    asyncio.run(free_the_connections())


@pytest.mark.parametrize("driver", ASYNC)
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # each run leaves its pool open
@pytest.mark.slow
def test_no_failed_call_breaks_a_transaction_that_is_retried(db, driver):
    def was_set(_result):
        count, db.pool = db.count, None
        db.outside(f"update {db.table} set n = 0")
        return count == 1

    job = {"name": "j", "queueName": "q", "opts": {"attempts": 2}}
    processors = {"q": db.processor(driver, f"update {db.table} set n = 1")}
    options = {"processors": processors, "allow": db.allow, "vary": ["failures"], "max_faults": 1}
    found = flowsim.explore({"flows": [job], "workers": [{"queueName": "q"}]}, was_set, **options)
    assert (found.finds, found.errors) == ([], [])
    assert found.runs > 2


def test_a_search_beside_another_compiled_driver_is_not_exhaustive(monkeypatch):
    driver, extension = ModuleType("somedb"), ModuleType("somedb._native")
    driver.apilevel, extension.__file__ = "2.0", f"_native{EXTENSION_SUFFIXES[0]}"
    scenario = {"flows": [{"name": "j", "queueName": "q"}], "workers": [{"queueName": "q"}]}

    def search():
        return flowsim.explore(scenario, processors={"q": lambda job: 1}, max_faults=1)

    monkeypatch.setitem(sys.modules, "somedb", driver)
    assert search().exhaustive
    monkeypatch.setitem(sys.modules, "somedb._native", extension)
    assert "Not exhaustive. It left out:\n- any statements of somedb" in search().coverage


def test_a_crash_spares_a_shared_connection_that_was_idle(db):
    with psycopg.connect(db.url, autocommit=True) as shared:

        def process(job):
            shared.execute(db.add_one)
            time.sleep(10)

        result = db.run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
    assert (result.outcome, db.count) == ("completed", 2)


@pytest.mark.parametrize("tls", ["disable", "require"])
@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
def test_a_notification_comes_before_time_is_skipped(db, driver, tls):
    db.tls, heard = tls, []

    async def listen():
        if driver == "asyncpg":
            connection = await asyncpg.connect(db.dsn)
            await connection.add_listener("news", lambda *_: heard.append(time.monotonic()))
            try:
                await asyncio.Event().wait()
            finally:
                await connection.close()
        async with await psycopg.AsyncConnection.connect(db.dsn, autocommit=True) as connection:
            await connection.execute("listen news")
            async for _ in connection.notifies():
                heard.append(time.monotonic())

    async def main():
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(listen())
            await asyncio.sleep(3600)
            async with db.transaction(driver) as execute:
                await execute("notify news")
            await asyncio.sleep(3600)
            listening.cancel()

    flowsim.run_app(main, allow=db.allow)
    assert heard == [3600]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg", "blocking", "psycopg2"])
def test_a_server_that_is_not_allowed_is_refused(db, driver):
    address, db.allow = db.allow[0].replace("127.0.0.1", "localhost"), []
    with pytest.raises(flowsim.InputError, match=f"--allow {address}"):
        db.run(db.processor(driver, db.add_one))
    assert db.count == 0


def test_a_connection_from_before_the_run_must_be_allowed_too(db):
    db.allow = []
    with psycopg.connect(db.url) as early, pytest.raises(flowsim.InputError, match="--allow"):
        db.run(lambda job: early.execute(db.add_one))
    assert db.count == 0


def test_overlapping_queries_are_called_a_race(db):
    assert db.run(db.processor("asyncpg", "select pg_sleep(0.01)"), jobs=2).record.raced


def test_a_processor_that_waits_for_ever_after_a_query_is_stuck(db):
    async def process(job):
        async with db.transaction("asyncpg pool") as execute:
            await execute("select 1")
        await asyncio.Event().wait()

    result = db.run(process)
    assert (result.outcome, result.record.slowed_by) == ("stuck", [])


@pytest.mark.slow
def test_async_code_that_blocks_on_a_sleeping_jobs_lock_is_told_so(db):
    async def process(job):
        with db.blocking_transaction("blocking") as execute:
            execute(db.add_one)
            await asyncio.sleep(1)

    with pytest.raises(flowsim.InputError, match=r"test_databases\.py:\d+ waits for a lock"):
        db.run(process, jobs=2)


@pytest.mark.filterwarnings("ignore:.*sqlite3.Connection")  # the victim never closes its own
def test_a_crash_rolls_back_sqlite(db, tmp_path):
    async def process(job):
        connection = sqlite3.connect(tmp_path / "file", timeout=0)
        connection.execute("insert into payments values (1)")
        await asyncio.sleep(10)
        connection.commit()
        connection.close()

    with contextlib.closing(sqlite3.connect(tmp_path / "file")) as ours:
        ours.execute("create table payments (amount)")
        result = db.run(process, actions=[{"at": "5s", "worker": "w", "call": "restart"}])
        assert (result.outcome, list(ours.execute("select * from payments"))) == (
            "completed",
            [(1,)],
        )


@pytest.mark.slow
def test_a_crash_rolls_back_mysql(mysql_port):
    def connect():
        return pymysql.connect(host="127.0.0.1", port=mysql_port, user="root", database="test")

    def process(job):
        with connect() as connection:
            connection.cursor().execute("insert into python_payments values (1)")
            time.sleep(10)
            connection.commit()

    scenario = {
        "flows": [{"name": "j", "queueName": "q"}],
        "workers": [{"queueName": "q", "name": "w"}],
        "actions": [{"at": "5s", "worker": "w", "call": "restart"}],
    }
    with connect() as ours:
        ours.cursor().execute("create table python_payments (amount int)")
        result = flowsim.run(scenario, processors={"q": process}, allow=[f"localhost:{mysql_port}"])
        assert ours.cursor().execute("select * from python_payments") == 1
    assert (result.outcome, len(times(result, "active"))) == ("completed", 2)


def test_an_idle_mongodb_client_does_not_slow_the_run(mongodb_port):
    pymongo = pytest.importorskip("pymongo")

    async def main():
        async with pymongo.AsyncMongoClient("127.0.0.1", mongodb_port) as client:
            await client.python.orders.insert_one({})
            await asyncio.sleep(60)
            return await client.python.orders.count_documents({})

    result = flowsim.run_app(main, allow=[f"localhost:{mongodb_port}"])
    assert (result.returned, result.record.slowed_by) == (1, [])
