"""What the cases are written with."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import bullmq
from helpers import job

import flowsim

CONNECTION = {"host": "redis.invalid", "socket_timeout": None}


class Case(NamedTuple):
    kind: str
    run: Callable
    says: tuple  # words in the finding's sentence
    fixes: dict
    needs: str | None  # what the run itself uses that older versions lack


CASES = []


def shows(kind, *says, needs=None, **fixes):
    return lambda run: CASES.append(Case(kind, run, says, fixes, needs)) or run


def run(*flows, workers=None, processor=None, **scenario):
    scenario = {"flows": list(flows), "workers": workers or [worker()], **scenario}
    return flowsim.run(scenario, processors={"q": processor} if processor else {}, progress=False)


def worker(queue="q", name="w", at=0, **opts):
    return {"queueName": queue, "name": name, "at": at, "opts": opts}


def does(name, **behavior):
    return {"match": {"name": name}, **behavior}


def call(at, method, *args, **target):
    return {"at": at, "call": method, "args": list(args), **target}


def after(name, state, method, **target):
    return {"when": {"job": name, "becomes": state}, "call": method, **target}


def at(time, flow):
    return {**flow, "at": time}


def child_of(parent, name="c", queue=None):
    return job(name, parent={"id": parent.id, "queue": queue or parent.queueQualifiedName})


FAILS_ONCE = [does("c", failAttempts=1, duration=100)]
TAKES_10S = [does("c", duration="10s")]


async def hangs_on_c(job):
    if job.name == "c":
        await asyncio.Event().wait()


def run_app(program):
    """Run `program(flows, queue, redis)` beside a worker, with the official Python client."""

    async def main():
        async def process(job, token):
            await asyncio.sleep(0.1)

        options = {"connection": CONNECTION}
        flows, queue = bullmq.FlowProducer(CONNECTION), bullmq.Queue("q", options)
        bullmq.Worker("q", process, options)
        await program(flows, queue, queue.client)
        await asyncio.sleep(2)

    return flowsim.run_app(main, progress=False)


def steps(move, error):
    """A processor that, on the first start of 'p', makes a move and throws an error."""

    def process(job, token):
        if job.name == "p" and not job.data:
            job.updateData({"step": 2})
            move(job, token)
            if error:
                raise error

    return process
