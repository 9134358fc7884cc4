"""The same mistakes in an application that uses the official Python client."""

import asyncio
import time

import bullmq
from helpers import job

import flowsim
from remedies.cases import CONNECTION, shows


def serve(
    process, flow, *, connection=CONNECTION, queue_options=None, flow_options=None, **options
):
    """Run `process(job, token, queue)` on a flow, for long enough that a job can stall twice."""

    async def main():
        shared = {"connection": connection}
        queue = bullmq.Queue("q", shared | (queue_options or {}))

        async def processor(job, token):
            return await process(job, token, queue)

        bullmq.Worker("q", processor, shared | options)
        await asyncio.sleep(0.1)
        await bullmq.FlowProducer(connection).add(flow, flow_options or {})
        await asyncio.sleep(200)

    return flowsim.run_app(main, progress=False)


def adding_a_child(*, parent_queue="bull:q", throws=True):
    async def process(job, token, queue):
        if job.name == "p" and not job.data:
            await job.updateData({"added": True})
            await queue.add("c", {}, {"parent": {"id": job.id, "queue": parent_queue}})
            if await job.moveToWaitingChildren(token, {}) and throws:
                raise bullmq.WaitingChildrenError

    return process


async def does_nothing(job, token, queue):
    return None


@shows("moved-without-error", "moveToWaitingChildren", throw="throw WaitingChildrenError")
def an_application_parks_without_the_error(fix):
    return serve(adding_a_child(throws=bool(fix)), job("p"))


@shows("parent-without-prefix", "'bull:q'", key="queueQualifiedName")
def an_application_leaves_out_the_prefix(fix):
    return serve(adding_a_child(parent_queue="bull:q" if fix else "q"), job("p"))


@shows("error-without-move", "threw WaitingChildrenError", check="returned true")
def an_application_throws_without_a_move(fix):
    async def process(job, token, queue):
        if await job.moveToWaitingChildren(token, {}) or not fix:
            raise bullmq.WaitingChildrenError

    return serve(process, job("p"))


@shows("finished-by-hand", "moveToCompleted", leave="return a value")
def an_application_completes_by_hand(fix):
    async def process(job, token, queue):
        return 1 if fix else await job.moveToCompleted(1, token)

    return serve(process, job("p"))


@shows("blocked-event-loop", "blocked for 40s", thread="into another thread")
def an_application_blocks_its_loop(fix):
    async def process(job, token, queue):
        if fix:
            await asyncio.to_thread(time.sleep, 40)
        elif not job.data:
            await job.updateData({"slept": True})
            time.sleep(40)

    return serve(process, job("p"))


@shows("unused-defaults", "did not get attempts", given="queuesOptions")
def an_applications_queue_defaults(fix):
    async def process(job, token, queue):
        if not job.attemptsMade:
            raise TimeoutError("once")

    defaults = {"defaultJobOptions": {"attempts": 3}}
    given = {"queuesOptions": {"q": defaults}} if fix else None
    return serve(process, job("p"), queue_options=defaults, flow_options=given)


@shows("ignored-option", "`timeout`", remove="Remove it")
def an_application_sets_bulls_timeout(fix):
    return serve(does_nothing, job("p", **{} if fix else {"timeout": 5}))


@shows("socket-timeout", "'p' was never started", none="Set socket_timeout to None")
def a_delayed_job_that_never_starts(fix):
    connection = {**CONNECTION, "socket_timeout": None if fix else 5}
    return serve(does_nothing, job("p", delay=60_000), connection=connection)
