"""What the Python programs share. A short sleep stands for a call to another service."""

import asyncio


async def call():
    await asyncio.sleep(0.05)


def job(name, queue, *children, **opts):
    opts = {"jobId": name, **opts}
    return {"name": name, "queueName": queue, "opts": opts, "children": list(children)}


def scenario(*flows, **workers):
    """`workers` has the number of workers for each queue."""
    entries = [{"queueName": queue, "count": count} for queue, count in workers.items()]
    return {"flows": list(flows), "workers": entries}


def has_completed(result, name):
    return any(row.name == name and row.state == "completed" for row in result.record.jobs)
