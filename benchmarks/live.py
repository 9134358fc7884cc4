"""Applications, capturing, and flowsim's estimates beside what a real Redis does."""

import asyncio
import shlex
import subprocess
import sys
from functools import partial
from statistics import median
from time import perf_counter

import bullmq
import redis

import flowsim
from benchmarks.against_node import SHAPES, peer_command, time_node
from benchmarks.features import seconds
from benchmarks.shapes import balanced, scenario
from flowsim.store.private_server import private_server

DAY = 86_400_000


async def application(url, children, delay=0, poll=None):
    options, done = {"connection": f"{url}?socket_timeout=60", "concurrency": 10}, asyncio.Event()

    async def process(job, token):
        if job.name == "root":
            done.set()

    worker, producer = bullmq.Worker("work", process, options), bullmq.FlowProducer(options)
    flow = {**balanced(children, 1), "name": "root", "opts": {"delay": delay}}
    root = (await producer.add(flow))["job"]
    while poll and not await root.isCompleted():
        await asyncio.sleep(poll)
    await done.wait()
    await worker.close()
    await producer.close()


def applications(repeats):
    def simulated(*args, **options):
        main = partial(application, "redis://redis.invalid", *args, **options)
        return seconds(partial(flowsim.run_app, main, progress=False))

    simulated(1)  # imports
    yield "a Python application with", "seconds in `run_app`", "seconds on a real Redis", "ratio"
    for children in (200, 2000):
        rounds = []
        for _ in range(repeats):
            with private_server() as url:
                real = seconds(partial(asyncio.run, application(url, children)))
            rounds.append((simulated(children), real))
        ours, real = map(median, zip(*rounds, strict=True))
        name = f"{children:,} children that take no time"
        yield name, f"{ours:.2f}", f"{real:.2f}", f"{real / ours:.1f}x"
    yield "a day's delay", f"{simulated(1, DAY):.2f}", "86,400", ""
    yield (
        "a day's delay, which it polls each second",
        f"{simulated(1, DAY, poll=1):.2f}",
        "86,400",
        "",
    )


def node_application(repeats):
    """By the wall time of the whole command, with the start-up of Node and of flowsim."""

    def timed(*command):
        return seconds(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL))

    yield "a Node application with", "seconds under flowsim", "seconds on a real Redis", "ratio"
    for name, jobs in (("10,000 children", 10_001), ("2,000 flows of 5 jobs", 10_000)):
        flows, rounds = SHAPES[name]()["flows"], []
        for _ in range(repeats):
            with private_server() as url, peer_command(url, flows, jobs, 100) as peer:
                hosted = [sys.executable, "-P", "-m", "flowsim", "run", "--node", shlex.join(peer)]
                rounds.append((timed(*hosted), timed(*peer)))
        ours, real = map(median, zip(*rounds, strict=True))
        yield name, f"{ours:.1f}", f"{real:.1f}", f"{real / ours:.2f}x"


def on_a_live_redis(repeats):
    async def add(url):
        producer = bullmq.FlowProducer({"connection": url})
        await producer.add({**balanced(40_000, 1), "opts": {"jobId": "root"}})
        await producer.close()

    async def remove(url):
        queue = bullmq.Queue("work", {"connection": f"{url}?socket_timeout=600"})
        start = perf_counter()
        await queue.remove("root", {"removeChildren": True})
        blocked = perf_counter() - start
        await queue.close()
        return blocked

    def counted(scenario):
        start = perf_counter()
        return flowsim.redis_cost(scenario, progress=False), perf_counter() - start

    yield "case", "real", "flowsim's estimate", "seconds to get it"
    with private_server() as url, redis.Redis.from_url(url) as client:
        flows = [balanced(100_000, 1)]
        took = time_node(url, flows, 100_001, 100)
        real = f"{client.info('memory')['used_memory'] / 1e6:.0f} MB, after {took:.0f} s"
        cost, spent = counted(scenario(flows))
        yield "100,000 finished jobs", real, f"{cost.peak_memory / 1e6:.0f} MB", f"{spent:.0f}"
    with private_server() as url:
        asyncio.run(add(url))
        capturing = seconds(lambda: str(flowsim.capture(url, "work", "root")))
        real = f"blocks for {asyncio.run(remove(url)):.0f} s"
    root = {**balanced(40_000, 1), "name": "root"}
    cost, spent = counted({"flows": [root], "actions": [{"job": "root", "call": "remove"}]})
    estimate = f"{cost.heaviest.blocks_for / 1000:.0f} s"
    yield "removing 40,000 waiting children", real, estimate, f"{spent:.0f}"
    yield "capturing those, as YAML", "", "", f"{capturing:.0f}"
