"""flowsim beside Node BullMQ, on a Redis that this starts.

Each side gets a fresh process, and is timed from the first add to the last completion;
flowsim's time includes checking the flows and building the timeline DataFrame.
"""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import redis

from benchmarks.shapes import balanced, chain, scenario
from flowsim.store.private_server import private_server
from flowsim.studies.cost.bench import own_cost

NODE_CONCURRENCIES = (16, 100)

SHAPES = {
    "10,000 children": lambda: scenario([balanced(10_000, 1)]),
    "10-ary tree of depth 4": lambda: scenario([balanced(10, 4)]),
    "chain of 2,000": lambda: scenario([chain(2000)]),
    "2,000 flows of 5 jobs": lambda: scenario([balanced(4, 1) for _ in range(2000)]),
}


@contextmanager
def peer_command(url, flows, jobs, concurrency):
    """The command that runs these flows on Node BullMQ."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "flows.json")
        path.write_text(json.dumps({"flows": flows, "jobs": jobs}))
        yield [
            "node",
            str(Path(__file__).with_name("node_peer.cjs")),
            url,
            str(concurrency),
            str(path),
        ]


def time_node(url, flows, jobs, concurrency):
    with redis.Redis.from_url(url) as client:
        client.flushall()
    with peer_command(url, flows, jobs, concurrency) as command:
        return float(subprocess.check_output(command))


def against_node(repeats):
    sys.setrecursionlimit(10_000)  # for json.dumps on the chain
    yield "work", "flowsim, jobs/s", "Node BullMQ, jobs/s", "ratio"
    with private_server() as url:
        for name, build in SHAPES.items():
            rounds = []
            # The two sides take turns, so that a busy spell on the machine slows both.
            for _ in range(repeats):
                jobs, _, _, seconds, _ = own_cost(build)
                theirs = [time_node(url, build()["flows"], jobs, n) for n in NODE_CONCURRENCIES]
                rounds.append([seconds, *theirs])
            ours, *theirs = map(median, zip(*rounds, strict=True))
            best = min(theirs)
            yield name, f"{jobs / ours:,.0f}", f"{jobs / best:,.0f}", f"{best / ours:.1f}x"
