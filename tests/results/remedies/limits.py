"""Limits of a real deployment."""

import asyncio

import bullmq
from helpers import job

import flowsim
from remedies.cases import (
    CONNECTION,
    call,
    does,
    hangs_on_c,
    run,
    shows,
)


@shows("slow-removal", "8,000 waiting jobs", split="split the flow")
def removing_a_wide_flow(fix):
    parts = 8 if fix else 1
    children = {"name": "c", "queueName": "idle", "count": 8000 // parts}
    flows = [job(f"p{n}", children) for n in range(parts)]
    return run(*flows, actions=[call(1, "remove", job=f"p{n}") for n in reversed(range(parts))])


@shows("too-deep", "5,002 jobs deep", parts="add the next part as its child")
def a_very_deep_flow(fix):
    def chain(length, *below):
        return {"name": "link", "queueName": "idle", "chain": length, "children": list(below)}

    if not fix:
        return run(chain(5002)), {"no-worker"}
    behaviors = [does("joint", addChildren=[job("next", chain(2500))])]
    return run(chain(2500, job("joint")), behaviors=behaviors), {"no-worker"}


@shows("socket-timeout", "socket_timeout of 5s", none="Set socket_timeout to None")
def a_short_socket_timeout(fix):
    async def main():
        connection = {**CONNECTION, "socket_timeout": None if fix else 5}
        bullmq.Worker("q", hangs_on_c, {"connection": connection})
        await asyncio.sleep(6)

    return flowsim.run_app(main, progress=False)
