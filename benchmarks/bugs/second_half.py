"""The programs that were written once the search was finished. It has not been tuned to them."""

import asyncio
from contextlib import suppress

import bullmq
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

import flowsim
from benchmarks.bugs.common import call, has_completed, job, scenario

OPTS = {"connection": "redis://redis.invalid"}
LONG_ENOUGH = 900  # seconds


def parent_reads_too_early(mended):
    reports = []

    async def fetch(job):
        await asyncio.sleep(1 if job.name == "prices" else 0.1)
        return job.name

    async def report(job, token):
        if mended and await job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError
        reports.append(list((await job.getChildrenValues()).values()))

    def has_every_result(result):
        done = [name for name in ("prices", "stock") if has_completed(result, name)]
        return not has_completed(result, "report") or sorted(reports[-1]) == done

    sources = [
        job("prices", "sources", continueParentOnFailure=True),
        job("stock", "sources", ignoreDependencyOnFailure=True),
    ]
    return {
        "scenario": scenario(job("report", "reports", *sources), reports=1, sources=2),
        "processors": {"reports": report, "sources": fetch},
        "check": has_every_result,
    }


def producer_dies_between_adds(mended):
    async def main():
        async def process(job, token):
            await call()

        bullmq.Worker("steps", process, OPTS)
        queue = bullmq.Queue("steps", OPTS)
        if mended or await queue.getJobState("bill") == "unknown":
            for name in ("bill", "ship"):
                await queue.add(name, {}, {"jobId": name})
        await asyncio.sleep(LONG_ENOUGH)

    return {"scenario": main, "check": lambda result: len(result.record.jobs) == 2}


def lock_left_behind(mended):
    locks, synced = {}, set()

    async def sync(job):
        await call()
        if "account" in locks and not (mended and locks["account"] == job.id):
            return  # another job is said to be at it
        locks["account"] = job.id
        try:
            await call()
            synced.add("account")
        finally:
            locks.pop("account", None)

    return {
        "scenario": scenario(job("sync", "accounts", attempts=3), accounts=1),
        "processors": {"accounts": sync},
        "check": lambda result: bool(synced) or not has_completed(result, "sync"),
    }


def resumes_one_page_late(mended):
    pages = set()

    async def load(job):
        page = job.data["next"] + (not mended) if "next" in job.data else 0
        while page < 6:
            await call()
            pages.add(page)
            page += 1
            if page % 3 == 0:
                await job.updateData({"next": page})

    return {
        "scenario": scenario(job("import", "imports", attempts=3), imports=1),
        "processors": {"imports": load},
        "check": lambda result: len(pages) == 6 or not has_completed(result, "import"),
    }


def swallowed_redis_error(mended):
    async def main():
        store = redis.asyncio.Redis(host="redis.invalid", retry=Retry(NoBackoff(), 1))

        async def process(job, token):
            await call()
            with suppress(*([] if mended else [redis.ConnectionError])):
                await store.set("receipt", job.id)

        bullmq.Worker("receipts", process, OPTS)
        queue = bullmq.Queue("receipts", OPTS)
        await queue.add("receipt", {}, {"jobId": "r1", "attempts": 3})
        await asyncio.sleep(LONG_ENOUGH)
        is_done = await queue.getJobState("r1") == "completed"
        assert not is_done or await store.get("receipt"), "the receipt was lost"

    return {"scenario": main}


def refunded_twice(mended):
    refunds = []

    async def settle(job):
        if await job.getIgnoredChildrenFailures():
            await call()
            if not (mended and job.id in refunds):
                refunds.append(job.id)
            await job.log("refunded")

    flow = job("order", "orders", job("ship", "parcels", ignoreDependencyOnFailure=True))
    return {
        "scenario": scenario(flow, orders=1, parcels=1),
        "processors": {"orders": settle},
        "check": lambda result: len(refunds) <= 1,
    }


PROGRAMS = [
    parent_reads_too_early,
    producer_dies_between_adds,
    lock_left_behind,
    resumes_one_page_late,
    swallowed_redis_error,
    refunded_twice,
]
