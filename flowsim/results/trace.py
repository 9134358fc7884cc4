"""A run in the Trace Event Format, which Perfetto opens.

Each queue is a process, each slot of a worker is a thread in it, and each attempt is a slice.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from flowsim.results.history import READY, History, Stint
from flowsim.results.lanes import slot_numbers
from flowsim.support.passwords import without_passwords

_Event = dict[str, Any]

_NANOSECONDS = 1_000_000  # in a millisecond
_GAP = 10  # nanoseconds between changes of the same millisecond
_INSET = 3  # nanoseconds that an arrow ends inside its slice, so that rounding cannot detach it
_FAULTS_PROCESS = 1


class _Slice(NamedTuple):
    start: int  # in nanoseconds
    end: int
    stint: Stint


def trace_json(history: History) -> bytes:
    events = b",\n".join(map(orjson.dumps, _Trace(history).events()))
    trace = f'{{"displayTimeUnit":"ms","traceEvents":[\n{events.decode()}\n]}}\n'
    return without_passwords(trace).encode()


def _microseconds(nanoseconds: int) -> float:
    return nanoseconds / 1000


def _name(what: str, name: str, pid: int, tid: int = 0) -> _Event:
    return {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}


class _Trace:
    def __init__(self, history: History) -> None:
        self._history = history
        self._record = history.record
        self._keys = [job.queue_key for job in history.jobs]
        keys = dict.fromkeys(self._keys)
        self._pids = {key: pid for pid, key in enumerate(keys, _FAULTS_PROCESS + 1)}
        self._slices = sorted(self._find_slices())
        workers = [(self._keys[each.stint.job], each.stint.worker) for each in self._slices]
        slots = slot_numbers(
            [(*each[:2], worker) for each, worker in zip(self._slices, workers, strict=True)]
        )
        self._threads = [(*worker, slot) for worker, slot in zip(workers, slots, strict=True)]
        # Perfetto takes a thread whose id is that of a process for its main thread.
        first_tid = _FAULTS_PROCESS + len(keys) + 1
        distinct = sorted(set(self._threads))
        self._tids = {thread: tid for tid, thread in enumerate(distinct, first_tid)}

    def _find_slices(self) -> Iterator[_Slice]:
        """A slice for each attempt.

        Changes in one millisecond are spread out, so that no viewer can reorder them. That also
        gives a job that takes no time a slice, with room inside for its arrows.
        """
        history, rows = self._history, self._record.transitions
        instants, earliest = [], 0
        for row in rows:
            instants.append(instant := max(row[0] * _NANOSECONDS, earliest))
            earliest = instant + _GAP
        instants.append(max(self._record.end_time * _NANOSECONDS, earliest))
        for stint in history.stints:
            own = history.positions[stint.job]
            began = own[bisect_right(own, stint.position - 1) - 1]
            start, end = instants[began], instants[stint.position]
            if (crash := history.busy_until(stint)) < stint.end:
                end = max(crash * _NANOSECONDS, start + _GAP)
            yield _Slice(start, end, stint)

    def events(self) -> Iterator[_Event]:
        for key, pid in self._pids.items():
            yield _name("process", key.removeprefix("bull:"), pid)
        has_several = {thread[:2] for thread in self._tids if thread[2] > 1}
        for (key, worker, slot), tid in self._tids.items():
            name = f"{worker} (slot {slot})" if (key, worker) in has_several else worker
            yield _name("thread", name, self._pids[key], tid)
        yield from self._attempts()
        yield from self._links()
        yield from self._backlogs()
        yield from self._faults()

    def _on_track(self, index: int, nanoseconds: int) -> _Event:
        thread = self._threads[index]
        pid, tid = self._pids[thread[0]], self._tids[thread]
        return {"pid": pid, "tid": tid, "ts": _microseconds(nanoseconds)}

    def _attempts(self) -> Iterator[_Event]:
        for index, (start, end, stint) in enumerate(self._slices):
            job = self._history.jobs[stint.job]
            details = {"id": job.id, "attempt": stint.attempt, "became": stint.result}
            if stint.reason is not None:
                details["reason"] = stint.reason
            yield {
                "ph": "X",
                "cat": "job",
                "name": job.name,
                **self._on_track(index, start),
                "dur": _microseconds(end - start),
                "args": details,
            }

    def _links(self) -> Iterator[_Event]:
        """An arrow from each attempt that finished a child to the next attempt of its parent."""
        slices, attempts_of = self._slices, defaultdict(list)
        for index, each in enumerate(slices):
            attempts_of[each.stint.job].append(index)
        for index, (_, end, stint) in enumerate(slices):
            parent = self._history.jobs[stint.job].parent
            if parent is None or stint.result not in ("completed", "failed"):
                continue
            attempts = attempts_of.get(parent, [])
            following = bisect_right(attempts, end, key=lambda attempt: slices[attempt].start)
            if following < len(attempts):
                link = {"cat": "job", "name": "child of", "id": index + 1}
                target = attempts[following]
                yield {"ph": "s", **link, **self._on_track(index, end - _INSET)}
                inside = self._on_track(target, slices[target].start + _INSET)
                yield {"ph": "f", "bp": "e", **link, **inside}

    def _backlogs(self) -> Iterator[_Event]:
        changes: Counter[tuple[int, str]] = Counter()
        for time, job, before, state, *_ in self._record.transitions:
            if state in READY:
                changes[time, self._keys[job]] += 1
            if before in READY:
                changes[time, self._keys[job]] -= 1
        levels: Counter[str] = Counter()
        for (time, key), change in changes.items():
            if change:
                levels[key] += change
                place = {"pid": self._pids[key], "ts": time * 1000}
                yield {"ph": "C", "name": "waiting", **place, "args": {"jobs": levels[key]}}

    def _faults(self) -> Iterator[_Event]:
        if self._record.faults:
            yield _name("process", "faults", _FAULTS_PROCESS)
        for time, target, fault, until, *_ in self._record.faults:
            yield {
                "ph": "i",
                "s": "p",
                "cat": "fault",
                "name": f"{fault} of {target}",
                "pid": _FAULTS_PROCESS,
                "tid": _FAULTS_PROCESS,
                "ts": time * 1000,
                "args": {} if until is None else {"lasts_ms": until - time},
            }
