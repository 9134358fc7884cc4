"""Checks that a real client's upsert of a job scheduler took effect. Some versions drop one."""

import ormsgpack

from flowsim.record.format import IgnoredUpsertRow
from flowsim.record.notes import Notes
from flowsim.record.recorder import Recorder
from flowsim.store.raw import to_text


def check_upsert(recorder: Recorder, notes: Notes, now: int, words: list[str]) -> None:
    """Compares the call of `addJobScheduler` that has just run with what Redis now holds."""
    _, packed, raw_id, data, *_ = words[3 + int(words[2]) :]
    queue, scheduler = recorder.queue_of(to_text(words[3])), to_text(raw_id)
    if queue is None:
        return
    options = ormsgpack.unpackb(packed.encode("latin-1"))
    asked = {name: options.get(name) for name in ("every", "pattern", "tz")}
    if data[:1] == "{" and data != "{}":  # the first versions keep no template
        asked["data"] = to_text(data)
    stored = recorder.engine.command("HMGET", f"{queue.base}repeat:{scheduler}", *asked)
    ignored = [
        name
        for (name, value), held in zip(asked.items(), stored, strict=True)
        if value and not _is_same(value, held)
    ]
    place = queue.qualified_name, scheduler
    notes.ignored_upserts.pop(place, None)
    if ignored:
        notes.ignored_upserts[place] = IgnoredUpsertRow(now, *place, ignored)


def _is_same(asked: object, held: str | None) -> bool:
    if isinstance(asked, int | float) and held is not None:
        return abs(asked - float(held)) < 1
    return asked == held
