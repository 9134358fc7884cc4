"""An application of the official Python client. It knows nothing of flowsim.

flowsim run scenarios/app.py:main
"""

import asyncio

from bullmq import FlowProducer, QueueEvents, Worker

REDIS = {"connection": {"host": "redis.example.com", "socket_timeout": None}}


async def load(job, token):
    await asyncio.sleep(2)
    return job.data["amount"]


async def add_up(job, token):
    return sum((await job.getChildrenValues()).values())


async def main():
    workers = [Worker("sources", load, REDIS), Worker("reports", add_up, REDIS)]
    events, total = QueueEvents("reports", REDIS), asyncio.Future()
    events.on("completed", lambda event, _: total.set_result(event["returnvalue"]))
    sales = {"name": "sales", "queueName": "sources", "data": {"amount": 120}}
    refunds = {"name": "refunds", "queueName": "sources", "data": {"amount": -10}}
    tomorrow = {"delay": 24 * 3600 * 1000}
    await FlowProducer(REDIS).add(
        {
            "name": "report",
            "queueName": "reports",
            "children": [sales, {**refunds, "opts": tomorrow}],
        }
    )
    await total
    for each in (*workers, events):
        await each.close()
    return total.result()
