"""Lists the ways in which a simulated result differs from a real one. Both are `--json` data."""

import json
from collections import defaultdict


def _without_order(value):
    """Redis promises no order for the members of a set."""
    if isinstance(value, list):
        return sorted((_without_order(item) for item in value), key=json.dumps)
    if isinstance(value, dict):
        return {key: _without_order(value[key]) for key in sorted(value)}
    return value


def _answer(call, only_getters):
    if "error" in call:
        return "an error"
    is_getter = call["call"].startswith(("get", "is"))
    return _without_order(call.get("result")) if is_getter or not only_getters else "no error"


def _observations(result, only_getters):
    seen = defaultdict(list)
    for job in result["jobs"]:
        fields = ["state", "attemptsMade", "failedReason", "returnValue"]
        for field in fields[:1] if job["state"] == "removed" else fields:
            seen[f"{field} of {job['queueName']}/{job['id']}"] = job[field]
    for event in result["events"]:
        seen[f"events of {event['queueName']}/{event['jobId']}"].append(event["event"])
    for call in result["calls"]:
        seen[f"{call['target']}.{call['call']}()"].append(_answer(call, only_getters))
    return seen


def _times(result):
    times = defaultdict(list)
    for event in result["events"]:
        times[event["queueName"], event["jobId"], event["event"]].append(event.get("time"))
    return times


def differences(real, simulated, slack, only_getters=False):
    """`slack(time)` is how many milliseconds a real event may be off.

    With `only_getters`, other calls are compared just for whether they failed.
    """
    want, got = _observations(real, only_getters), _observations(simulated, only_getters)
    found = [
        f"{what}: real {want.get(what)!r}, simulated {got.get(what)!r}"
        for what in sorted(want.keys() | got.keys())
        if want.get(what) != got.get(what)
    ]
    simulated_times = _times(simulated)
    for key, times in _times(real).items():
        for time, made in zip(times, simulated_times[key], strict=False):
            if time is not None and abs(time - made) > slack(time):
                found.append(f"{key[1]} became {key[2]} at {time} ms, simulated {made} ms")
    return found
