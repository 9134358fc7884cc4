"""Applications of the official Python client. Each takes a Redis URL and returns what it saw."""

import asyncio
import time

import redis.asyncio as redis
from bullmq import FlowProducer, Job, Queue, QueueEvents, UnrecoverableError, Worker
from bullmq.custom_errors import DelayedError, WaitingChildrenError
from helpers import job


async def until(condition):
    while not await condition():
        await asyncio.sleep(0.02)


async def ends(queue, *ids):
    jobs = [await Job.fromId(queue, job_id) for job_id in ids]
    return [j and [await j.getState(), j.attemptsMade, j.failedReason, j.returnvalue] for j in jobs]


async def play(url, processor, flow, last, ids, **worker_opts):
    """Run one flow on queue q until job `last` has finished."""
    opts = {"connection": url}
    queue, producer = Queue("q", opts), FlowProducer(opts)
    await producer.add(flow)
    worker = Worker("q", processor, {**opts, **worker_opts})

    async def has_finished():
        return await queue.getJobState(last) in ("completed", "failed")

    await until(has_finished)
    await worker.close()
    seen = await ends(queue, *ids)
    await queue.close()
    await producer.close()
    return seen


async def by_name(job, token):
    await asyncio.sleep(0.01)
    if job.name == "bad" or (job.name == "flaky" and job.attemptsMade < 2):
        raise ValueError(f"{job.name} broke")
    if job.name == "hopeless":
        raise UnrecoverableError("no use")
    return sorted(await job.getChildrenValues()) or job.name


async def policies(url):
    middle = job("middle", job("hopeless", attempts=5, failParentOnFailure=True))
    middle["opts"]["ignoreDependencyOnFailure"] = True
    flaky = job("flaky", attempts=3, backoff={"type": "exponential", "delay": 20})
    flow = job("root", flaky, middle, job("bad", removeDependencyOnFailure=True), job("fine"))
    return await play(url, by_name, flow, "root", ["root", "flaky", "middle", "hopeless", "bad"])


async def default_policy(url):
    flow = job("root", job("fine", removeOnComplete=True), job("bad"))
    return await play(url, by_name, flow, "bad", ["root", "fine", "bad"])


async def children_at_run_time(url):
    queue = Queue("q", {"connection": url})

    async def process(job, token):
        if job.name != "root":
            return job.name
        step = job.data or 0
        await job.updateData(step + 1)
        if step == 0:
            parent = {"id": job.id, "queue": job.queueQualifiedName}
            await queue.addBulk([{"name": name, "opts": {"parent": parent}} for name in "ab"])
            await job.moveToDelayed(int(time.time() * 1000) + 30, token)
            raise DelayedError
        if await job.moveToWaitingChildren(token, {}):
            raise WaitingChildrenError
        return await job.getChildrenValues()

    seen = await play(url, process, job("root"), "root", ["root", "2", "3"])
    await queue.close()
    return seen


async def events_and_operators(url):
    opts, heard = {"connection": url}, []
    queue, events = Queue("q", opts), QueueEvents("q", {**opts, "lastEventId": "0"})
    for name in ("completed", "failed", "progress", "deduplicated"):
        events.on(name, lambda event, _, name=name: heard.append([name, event["jobId"]]))

    async def process(job, token):
        await job.updateProgress(50)
        await job.log("half way")
        return await by_name(job, token)

    async def heard_all():
        return len(heard) >= 7

    await queue.pause()
    await queue.add("low", {}, {"priority": 9, "jobId": "low"})
    await queue.add("bad", {}, {"priority": 1, "jobId": "bad", "deduplication": {"id": "d"}})
    await queue.add("again", {}, {"deduplication": {"id": "d"}})
    late = await queue.add("late", {}, {"delay": 3_600_000, "jobId": "late"})
    await late.promote()
    counts = await queue.getJobCounts()
    worker = Worker("q", process, opts)
    await queue.resume()
    await until(heard_all)
    seen = [counts, heard, await queue.getJobLogs("low"), await queue.clean(0, 10, "failed")]
    for each in (worker, events, queue):
        await each.close()
    return seen


async def own_redis_calls(url):
    client = redis.from_url(url)
    async with client.pubsub() as channel:
        await channel.subscribe("news")
        await channel.get_message(timeout=1)
        popping = asyncio.create_task(client.blpop("list", 3))
        await asyncio.sleep(0.05)
        async with client.pipeline() as transaction:
            transaction.set("short", b"\xff", px=40).rpush("list", "x").publish("news", "hello")
            seen = [await transaction.execute(), await popping]
        seen += [(await channel.get_message(timeout=1))["data"], await client.get("short")]
    seen += [await client.blpop("list", 0.1), await client.get("short")]
    async with client.pipeline() as transaction:
        await transaction.watch("count")
        await client.incr("count")
        transaction.multi()
        try:
            await transaction.incr("count").execute()
        except redis.WatchError:
            seen.append("changed")
    async with client.lock("lock", timeout=1):
        seen += [await client.hset("h", mapping={"a": 1}), await client.hgetall("h")]
    try:
        await client.incr("h")
    except redis.ResponseError as error:
        seen.append(str(error))
    await client.aclose()
    return repr(seen)


async def a_lock_lapses(url):
    opts = {"connection": url, "lockDuration": 100, "stalledInterval": 100}
    queue, started = Queue("q", {"connection": url}), asyncio.Event()

    async def hangs(job, token):
        started.set()
        await asyncio.sleep(60)

    await queue.add("fine", {}, {"jobId": "x"})
    first = Worker("q", hangs, opts)
    await started.wait()
    await first.close(force=True)
    second, done = Worker("q", by_name, opts), asyncio.Event()
    second.on("completed", lambda *_: done.set())
    await done.wait()
    await second.close()
    seen = [await ends(queue, "x"), (await Job.fromId(queue, "x")).stalledCounter]
    await queue.close()
    return seen


ALL = [
    policies,
    default_policy,
    children_at_run_time,
    events_and_operators,
    own_redis_calls,
    a_lock_lapses,
]
