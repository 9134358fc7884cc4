"""Triages a private Redis that has a million jobs, 10,000 of whose 30,000 flows are stuck.

The keys are written directly, in BullMQ's layout, since adding them through BullMQ takes minutes.
Usage: python -m benchmarks.triage
"""

import time

import redis

import flowsim
from flowsim.store.private_server import private_server

# Adds flows FIRST to LAST, each with WIDTH children in QUEUE, which are in STATE. If they are
# completed, the first one has failed instead.
FILL = """
local first, last, width, queue, state = unpack(ARGV)
local now = redis.call('TIME')[1] * 1000
local function store(key, name, ...)
  redis.call('HSET', key, 'name', name, 'data', '{}', 'opts', '{"attempts":0}', 'timestamp', now,
    'delay', 0, 'priority', 0, ...)
end
for _, name in ipairs({'roots', queue}) do
  redis.call('HSET', 'bull:' .. name .. ':meta', 'opts.maxLenEvents', 10000)
end
for n = tonumber(first), tonumber(last) do
  local rootId = redis.sha1hex(n)
  local root = 'bull:roots:' .. rootId
  store(root, 'report')
  redis.call('ZADD', 'bull:roots:waiting-children', now, rootId)
  for c = 1, tonumber(width) do
    local id, base = redis.sha1hex(n .. '-' .. c), 'bull:' .. queue .. ':'
    store(base .. id, 'part', 'parentKey', root, 'parent',
      cjson.encode({id = rootId, queueKey = 'bull:roots'}))
    if state == 'waiting' then
      redis.call('LPUSH', base .. 'wait', id)
      redis.call('SADD', root .. ':dependencies', base .. id)
    elseif c == 1 then
      redis.call('HSET', base .. id, 'failedReason', 'no row ' .. n, 'finishedOn', now, 'atm', 1)
      redis.call('ZADD', base .. 'failed', now, id)
      redis.call('SADD', root .. ':dependencies', base .. id)
    else
      redis.call('ZADD', base .. 'completed', now, id)
      redis.call('HSET', root .. ':processed', base .. id, 'null')
    end
  end
end
"""


def fill(client):
    for first, flows, *shape in (
        (0, 5000, 49, "steps", "completed"),
        (5000, 5000, 49, "unserved", "waiting"),
        (10_000, 20_000, 24, "steps", "waiting"),
    ):
        for start in range(first, first + flows, 1000):
            client.eval(FILL, 0, start, start + 999, *shape)
    # A worker on `steps` is busy with one job, so the flows behind it are healthy.
    busy = client.rpoplpush("bull:steps:wait", "bull:steps:active")
    client.set(f"bull:steps:{busy}:lock", "token")


def server_seconds(client):
    return sum(client.info("cpu")[f"used_cpu_{part}"] for part in ("sys", "user"))


if __name__ == "__main__":
    with (
        private_server("slowlog-log-slower-than 1000", "slowlog-max-len 100000") as url,
        redis.Redis.from_url(url, decode_responses=True, socket_timeout=600) as client,
    ):
        fill(client)
        client.slowlog_reset()
        client.config_resetstat()
        wall, own, server = time.perf_counter(), time.process_time(), server_seconds(client)
        triage = flowsim.explain(url)
        print(triage, end="\n\n")
        print(f"{time.perf_counter() - wall:.1f} s, with {time.process_time() - own:.1f} s of CPU")
        print(f"and {server_seconds(client) - server:.1f} s of the server's.")
        slow = sorted(client.slowlog_get(100_000), key=lambda entry: -entry["duration"])
        commands = client.info("stats")["total_commands_processed"]
        over = sum(entry["duration"] > 10_000 for entry in slow)
        print(f"Of {commands:,} commands, {over} took over 10 ms.")
        for entry in slow[:3]:
            print(f"{entry['duration'] / 1000:.1f} ms: {entry['command'][:60]}")
        for name, stats in client.info("commandstats").items():
            print(f"{name}: {stats['calls']:,} calls, {stats['usec_per_call']:,.0f} µs each")
