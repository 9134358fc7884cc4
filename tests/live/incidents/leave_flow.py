"""leave_flow.cjs on the official Python client. Usage: leave_flow.py URL PREFIX < flow"""

import asyncio
import json
import sys

from bullmq import FlowProducer, UnrecoverableError, Worker


async def processor(job, token):
    data = job.data or {}
    await asyncio.sleep(((job.attemptsMade and data.get("retryMs")) or data.get("ms", 20)) / 1000)
    if data.get("hopeless"):
        raise UnrecoverableError("no use")
    if job.attemptsMade < data.get("failures", 0):
        raise ValueError(f"{job.name} is down")
    return "confidential result"


async def main(url, prefix):
    options = {"connection": url, "prefix": prefix}
    nodes = [await FlowProducer(options).add(json.loads(input()))]
    for node in nodes:
        nodes += node.get("children", ())
    for queue in ("top", "q"):
        Worker(queue, processor, {**options, "concurrency": 2})
    before, states = None, []
    while states != before:
        await asyncio.sleep(0.6)
        before, states = states, [[node["job"].id, await node["job"].getState()] for node in nodes]
    print(json.dumps(states), flush=True)
    await asyncio.Event().wait()


asyncio.run(main(*sys.argv[1:]))
