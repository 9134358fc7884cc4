"""The server's timers and its control of connections, in virtual time beside an application."""

import asyncio
import time

import bullmq
import pytest
import redis.asyncio as redis

import flowsim

CONNECTION = {"host": "redis.invalid", "socket_timeout": None}


def client():
    return redis.Redis(**CONNECTION, decode_responses=True)


def test_a_key_that_expires_wakes_its_listener_and_an_idle_worker_still_lets_the_run_end():
    async def main():
        bullmq.Worker("q", asyncio.sleep, {"connection": CONNECTION})
        admin = client()
        await admin.config_set("notify-keyspace-events", "Kx")
        listener = admin.pubsub(ignore_subscribe_messages=True)
        await listener.subscribe("__keyspace@0__:cart")
        await admin.set("cart", 1, ex=86_400)
        start = time.time()
        message = await anext(listener.listen())
        return message["data"], round(time.time() - start, 3)

    assert flowsim.run_app(main).returned == ("expired", 86_400)


def test_a_pause_that_outlasts_a_lock_makes_the_job_run_again():
    async def main():
        starts, done = [], asyncio.Event()

        async def process(job, token):
            starts.append(job.id)
            await asyncio.sleep(3600 if len(starts) == 1 else 0)
            done.set()

        bullmq.Worker("q", process, {"connection": CONNECTION, "concurrency": 2})
        await bullmq.Queue("q", {"connection": CONNECTION}).add("long", {})
        await asyncio.sleep(600)  # by when the renewals are being skipped
        await client().client_pause(60_000)
        await done.wait()
        return starts

    assert flowsim.run_app(main).returned == ["1", "1"]


def test_a_killed_client_loses_its_connection():
    async def main():
        victim = redis.Redis(**CONNECTION, retry=None)
        read = asyncio.create_task(victim.blpop("list"))
        await asyncio.sleep(1)
        killed = await client().client_kill_filter(_type="normal")
        with pytest.raises(redis.ConnectionError):
            await read
        return killed

    assert flowsim.run_app(main).returned == 1


def test_a_pause_is_refused_beside_simulated_workers():
    async def main():
        with pytest.raises(redis.ResponseError) as refusal:
            await client().client_pause(1000)
        return str(refusal.value)

    result = flowsim.run_app(main, {"workers": [{"queueName": "q"}]})
    assert "CLIENT PAUSE beside simulated workers" in result.returned
