"""What a real PostgreSQL costs beside the virtual clock, in Python and in Node.

A query is timed as the difference between a program that makes many and one that makes none, so
start-up is left out. The backoff is timed as a whole, with the start of Node.
"""

import asyncio
import subprocess
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from statistics import median

import asyncpg
import bullmq
import psycopg

import flowsim
from benchmarks.features import seconds
from tests.databases import postgres

QUERIES = 5000
NODE_PROGRAM = str(Path(__file__).with_name("postgres_app.cjs"))
REDIS = {"connection": {"host": "redis.invalid", "socket_timeout": None}}
SEVEN_MINUTES = {"attempts": 4, "backoff": {"type": "exponential", "delay": 60_000}}


@asynccontextmanager
async def connected(driver, url):
    """Gives a function that runs a statement and returns its first row."""
    if driver == "asyncpg":
        connection = await asyncpg.connect(url)
        query = connection.fetchrow
    else:
        connection = await psycopg.AsyncConnection.connect(url, autocommit=True)

        async def query(text):
            return await (await connection.execute(text)).fetchone()

    yield query
    await connection.close()


async def queries(driver, url, count, pause):
    async with connected(driver, url) as query:
        for _ in range(count):
            await query("select 1")
            if pause:
                await asyncio.sleep(pause)


async def backoff(driver, url):
    async with connected(driver, url) as ours, connected(driver, url) as workers:

        async def pay(job, token):
            if job.attemptsMade < 3:
                raise RuntimeError("the bank is down")
            await workers("insert into payments values (1) returning 1")

        worker = bullmq.Worker("pay", pay, REDIS)
        await bullmq.Queue("pay", REDIS).add("order", {}, SEVEN_MINUTES)
        while not await ours("delete from payments returning 1"):
            await asyncio.sleep(1)
        await worker.close()


def bare(driver, url, count):
    if driver == "pg":
        subprocess.run(["node", NODE_PROGRAM, url, str(count), "0"], check=True)
    else:
        asyncio.run(queries(driver, url, count, 0))


def simulated(driver, url, count=None):
    """Makes this many queries, a virtual second apart. With no count, it runs the backoff."""
    options = {"allow": ["127.0.0.1"], "progress": False}
    if driver == "pg":
        arguments = "" if count is None else f"{count} 1000"
        result = flowsim.run({}, node=f"node '{NODE_PROGRAM}' '{url}' {arguments}", **options)
    elif count is None:
        result = flowsim.run_app(partial(backoff, driver, url), **options)
    else:
        result = flowsim.run_app(partial(queries, driver, url, count, 1), **options)
    assert result.end_time >= 1000 * (420 if count is None else count), result.explain()


def each_query(run, driver, url):
    many, none = (seconds(partial(run, driver, url, count)) for count in (QUERIES, 0))
    return (many - none) / QUERIES


def real_services(repeats):
    yield "driver", "bare query, ms", "with a virtual sleep, ms", "ratio", "the backoff, seconds"
    with postgres() as port:
        url = f"postgresql://postgres@127.0.0.1:{port}/postgres?sslmode=disable"
        with psycopg.connect(url) as connection:
            connection.execute("create table payments (amount int)")
        for driver in ("asyncpg", "psycopg", "pg"):
            simulated(driver, url, 1)  # imports
            rounds = [
                (
                    each_query(bare, driver, url) * 1000,
                    each_query(simulated, driver, url) * 1000,
                    seconds(partial(simulated, driver, url)),
                )
                for _ in range(repeats)
            ]
            real, ours, polling = map(median, zip(*rounds, strict=True))
            yield driver, f"{real:.3f}", f"{ours:.3f}", f"{ours / real:.1f}x", f"{polling:.2f}"
