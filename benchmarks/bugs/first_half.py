"""The programs that the search was developed with.

Each function returns the arguments for `explore`. Its variables stand for a database.
"""

import flowsim
from benchmarks.bugs.common import call, has_completed, job, scenario

CRITICAL = {"attempts": 3, "failParentOnFailure": True}


def double_charge(mended):
    charges = []

    async def charge(job):
        await call()
        if not (mended and job.id in charges):  # the provider honours an idempotency key
            charges.append(job.id)
        await job.updateProgress(100)

    flow = job("order", "orders", job("charge", "cards", **CRITICAL))
    return {
        "scenario": scenario(flow, orders=1, cards=1),
        "processors": {"cards": charge},
        "check": lambda result: len(charges) <= 1,
    }


def lost_write(mended):
    debits, credits = set(), set()

    async def transfer(job):
        if job.id in (credits if mended else debits):
            return
        await call()
        debits.add(job.id)
        await call()
        credits.add(job.id)

    flow = job("payout", "payouts", job("transfer", "bank", **CRITICAL))
    return {
        "scenario": scenario(flow, payouts=1, bank=1),
        "processors": {"bank": transfer},
        "check": lambda result: debits == credits or not has_completed(result, "transfer"),
    }


def saga_skips_a_failed_step(mended):
    held, cancelled = set(), []

    async def reserve(job):
        await call()
        held.add(job.name)
        await call()
        return job.name

    async def book(job):
        if await job.getIgnoredChildrenFailures():
            done = (await job.getChildrenValues()).values()
            held.difference_update(["flight", "hotel"] if mended else done)
            cancelled.append(job.id)

    steps = [job(name, "steps", ignoreDependencyOnFailure=True) for name in ("flight", "hotel")]
    return {
        "scenario": scenario(job("trip", "trips", *steps), trips=1, steps=1),
        "processors": {"trips": book, "steps": reserve},
        "check": lambda result: not (cancelled and held),
    }


def children_added_twice(mended):
    async def split(job, token):
        if not job.data.get("isSplit"):
            parent = {"id": job.id, "queue": job.queueQualifiedName}
            for part in ("a", "b"):
                opts = {"parent": parent, "failParentOnFailure": True}
                opts |= {"jobId": f"{job.id}-{part}"} if mended else {}
                await job.flow_producer.add({"name": "part", "queueName": "parts", "opts": opts})
            await job.updateData({"isSplit": True})
        if await job.moveToWaitingChildren(token):
            raise flowsim.WaitingChildrenError

    return {
        "scenario": scenario(job("video", "videos"), videos=1, parts=1),
        "processors": {"videos": split},
        "check": lambda result: len(result.record.jobs) <= 3,
    }


def marker_before_the_work(mended):
    sent = []

    async def mail(job):
        if job.data.get("isSent"):
            return
        if not mended:
            await job.updateData({"isSent": True})
        await call()
        sent.append(job.id)
        if mended:
            await job.updateData({"isSent": True})

    return {
        "scenario": scenario(job("welcome", "mail", attempts=3), mail=1),
        "processors": {"mail": mail},
        "check": lambda result: bool(sent) or not has_completed(result, "welcome"),
    }


def two_workers_on_one_job(mended):
    invoices = []

    async def invoice(job):
        await call()
        if job.id in invoices:
            return
        await call()
        if not (mended and job.id in invoices):  # a unique index refuses the second
            invoices.append(job.id)

    return {
        "scenario": scenario(job("march", "invoices", attempts=3), invoices=2),
        "processors": {"invoices": invoice},
        "check": lambda result: len(invoices) <= 1,
    }


PROGRAMS = [
    double_charge,
    lost_write,
    saga_skips_a_failed_step,
    children_added_twice,
    marker_before_the_work,
    two_workers_on_one_job,
]
