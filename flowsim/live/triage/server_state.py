"""Findings about Redis itself: a stale replica, and full memory."""

from collections.abc import Iterator

from flowsim.live.live_server import LiveServer
from flowsim.live.triage.problem import Problem, Status

_NEARLY_FULL = 0.9
# Redis frees a refused client's buffers, so a full server may read as just under its limit.
_FULL = 0.98
_MEGABYTE = 2**20


def stale_replica(server: LiveServer) -> Problem | None:
    """Locks expire on a stale replica while its jobs stand still, so nothing on it is judged."""
    if server.staleness is None:
        return None
    message = f"This is a stale replica: {server.staleness}. Its jobs may have moved on since."
    remedy = "Give the URL of the primary, and mend the replication."
    return Problem("unknown", "stale-replica", None, 0, message, remedy)


def server_problems(server: LiveServer) -> Iterator[Problem]:
    if server.is_replica and not server.info:
        yield Problem(
            *("warning", "stale-replica", None, 0),
            "This is a replica, and whether it is up to date is unknown, since INFO was denied."
            " If it is stale, healthy flows look stuck on it.",
            "Give the URL of the primary, or give this user +info.",
        )
    for node, info in server.info.items():
        limit, policy = info.get("maxmemory"), info.get("maxmemory_policy")
        used = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
        # A replica ignores its limit, and leaves evictions to its primary.
        if not limit or used < _NEARLY_FULL * limit or server.is_replica:
            continue
        refusals, evicted = info.get("errorstat_OOM", {}).get("count"), info.get("evicted_keys")
        is_full = (used >= limit and policy == "noeviction") or (used >= _FULL * limit and refusals)
        status: Status = "stuck" if is_full else "warning"
        message = (
            f"{f'Node {node}' if server.is_cluster else 'Redis'} is"
            f" {'out of' if is_full else 'close to running out of'} memory: it uses"
            f" {used / _MEGABYTE:,.1f} MB of its maxmemory of {limit / _MEGABYTE:,.1f} MB, and its"
            f" maxmemory-policy is {policy}."
        )
        if refusals:
            message += f" Since it started it has refused {refusals:,} commands for lack of memory."
        if evicted:
            message += f" Since it started it has evicted {evicted:,} keys."
        remedy = (
            "Raise maxmemory. If finished jobs fill it, remove them with queue.clean(), and set"
            " removeOnComplete and removeOnFail."
        )
        if policy != "noeviction":
            remedy += " Set maxmemory-policy to noeviction, or BullMQ's keys may be evicted."
        yield Problem(status, "out-of-memory", None, 0, message, remedy)
