"""Times flowsim beside Node BullMQ on a Redis that this script starts.

Both sides get the same flows of zero-length jobs, written out in full, and are timed from
the first add to the last completion; flowsim's time includes checking the flows and building
the timeline DataFrame. Each figure is the median of the repeats, and Node's is at its best
concurrency. Needs redis-server on PATH and `npm install`.
"""

import argparse
import gc
import json
import subprocess
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import flowsim
from flowsim.engine.private_server import private_server

NODE_CONCURRENCIES = (10, 100, 1000)


def job(*children):
    return {"name": "job", "queueName": "work", "children": list(children)}


def balanced(width, depth):
    return job(*(balanced(width, depth - 1) for _ in range(width if depth else 0)))


def chain(length):
    top = job()
    for _ in range(length - 1):
        top = job(top)
    return top


SHAPES = {
    "10,000 children": lambda: ([balanced(10_000, 1)], 10_001),
    "10-ary tree of depth 4": lambda: ([balanced(10, 4)], 11_111),
    "chain of 2,000": lambda: ([chain(2000)], 2000),
    "2,000 flows of 5 jobs": lambda: ([balanced(4, 1) for _ in range(2000)], 10_000),
}


def time_flowsim(flows, jobs, engine="memory"):
    workers = [{"queueName": "work", "opts": {"concurrency": 100}}]
    gc.collect()
    start = perf_counter()
    result = flowsim.run({"flows": flows, "workers": workers}, engine=engine, progress=False)
    timeline = result.timeline
    seconds = perf_counter() - start
    assert (timeline.to_state == "completed").sum() == jobs
    return seconds


def time_node(url, flows, jobs, concurrency):
    peer = Path(__file__).with_name("node_peer.cjs")
    output = subprocess.run(
        ["node", peer, url, str(concurrency)],
        input=json.dumps({"flows": flows, "jobs": jobs}),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return float(output.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = range(parser.parse_args().repeats)
    sys.setrecursionlimit(10_000)  # for json.dumps on the chain
    time_flowsim([job()], 1)  # imports are left out on both sides

    print("| work | flowsim, jobs/s | Node BullMQ, jobs/s | ratio |\n| --- | --- | --- | --- |")
    with private_server() as url:
        for name, build in SHAPES.items():
            flows, jobs = build()
            # The two sides take turns, so that a busy spell on the machine slows both.
            rounds = [
                [time_flowsim(flows, jobs)]
                + [time_node(url, flows, jobs, each) for each in NODE_CONCURRENCIES]
                for _ in repeats
            ]
            ours, *theirs = map(median, zip(*rounds, strict=True))
            best = min(theirs)
            print(f"| {name} | {jobs / ours:,.0f} | {jobs / best:,.0f} | {best / ours:.1f}x |")


if __name__ == "__main__":
    main()
