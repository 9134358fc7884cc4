"""Job schedulers: their options, and the calls that add, advance and read them."""

import re
from datetime import UTC, date, datetime, tzinfo
from typing import Annotated, Any

from pydantic import AfterValidator, PlainValidator
from typing_extensions import TypedDict

from flowsim.client.codec import Json, from_json, from_lua_json, lengthen, pack, shorten
from flowsim.client.connection import QueueLink
from flowsim.client.cron import in_cronsim_syntax, next_time, zone_named
from flowsim.client.javascript import stringify, well_formed
from flowsim.client.job_fields import JobFields
from flowsim.client.leniency import Unused, lenient
from flowsim.client.options import Count, DefaultJobOptions, Name
from flowsim.client.refusals import script_refusal
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.times import MILLISECOND, UNIX_EPOCH, PositiveTime, Time

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?")
_LATEST_DATE = 10**14 - 1  # Lua writes a larger number with an exponent
_NUMBER_FIELDS = {"ic": "iterationCount"} | {
    name: name for name in ("limit", "startDate", "endDate", "every", "offset")
}


def _unix_ms(moment: int | str, zone: tzinfo = UTC) -> int:
    """A date as Unix time in milliseconds. A text that names no time zone is read in `zone`."""
    if not isinstance(moment, str):
        return moment
    parsed = datetime.fromisoformat(moment)
    return (parsed.replace(tzinfo=parsed.tzinfo or zone) - UNIX_EPOCH) // MILLISECOND


def _date(moment: object) -> int | str:
    """Checks a date. A text stays a text, since its meaning can depend on the scheduler's `tz`."""
    if isinstance(moment, date):
        return _unix_ms(moment.isoformat())
    if isinstance(moment, str) and _ISO_DATE.fullmatch(moment):
        _unix_ms(moment)
        return moment
    if isinstance(moment, int | float) and moment is not True and 0 <= moment <= _LATEST_DATE:
        return int(moment)
    raise ValueError(
        "write an ISO date or time, such as 2025-03-30T09:00:00Z, or milliseconds since 1970"
    )


def _pattern(pattern: str) -> str:
    in_cronsim_syntax(pattern)
    return pattern


def _zone(name: str) -> str:
    zone_named(name)
    return name


_Date = Annotated[int | float | str | date, PlainValidator(_date)]


@lenient()
class RepeatOptions(TypedDict, total=False):
    every: PositiveTime
    pattern: Annotated[str, AfterValidator(_pattern)]
    tz: Annotated[str, AfterValidator(_zone)]
    limit: Count
    startDate: _Date
    endDate: _Date
    immediately: bool
    offset: Time
    key: Unused
    jobId: Unused


@lenient()
class SchedulerTemplate(TypedDict, total=False):
    name: Name
    data: Any
    opts: DefaultJobOptions


def check_repeat(repeat: Json, now: int) -> None:
    """Raises what `upsertJobScheduler` raises for these options at this Unix time."""
    if repeat.get("endDate") and _unix_ms(repeat["endDate"]) < now:
        raise BullMQError("End date must be greater than current timestamp")
    if "pattern" in repeat and "every" in repeat:
        raise BullMQError("Both .pattern and .every options are defined for this repeatable job")
    if "pattern" not in repeat and "every" not in repeat:
        raise BullMQError(
            "Either .pattern or .every options must be defined for this repeatable job"
        )
    if repeat.get("immediately") and repeat.get("startDate"):
        raise BullMQError(
            "Both .immediately and .startDate options are defined for this repeatable job"
        )


def refuse_repeat_strategy(repeat: Json, settings: Json) -> None:
    if repeat.get("pattern") and settings.get("repeatStrategy"):
        raise InputError(
            "flowsim does not model settings.repeatStrategy, which decides when a scheduler with a"
            " `pattern` runs. Leave it out, or run the code as an application."
        )


def upsert(link: QueueLink, scheduler: str, repeat: Json, template: Json) -> str | None:
    """Makes or replaces a scheduler. Returns the id of its first job, if it has one."""
    now, opts = link.connection.epoch_ms, template["opts"]
    check_repeat(repeat, now)
    if (job_opts := _next_job_options(scheduler, repeat, opts, now)) is None:
        return None
    settings = {**job_opts["repeat"], "name": well_formed(template["name"])}
    args = (
        *(job_opts.get("prevMillis", ""), pack(settings), scheduler, stringify(template["data"])),
        *(pack(shorten(opts)), pack(shorten(job_opts)), now, link.base, ""),
    )
    reply = link.run("addJobScheduler", args)
    if isinstance(reply, int):
        raise script_refusal(reply, "addJobScheduler")
    return str(reply[0])


def options_after(job: JobFields, now: int) -> Json | None:
    """The options of the job that follows a scheduler's job, or None if this is the last."""
    repeat = job.opts.get("repeat") or {}
    return _next_job_options(job.repeatJobKey or "", repeat, job.opts, now)


def add_next(link: QueueLink, job: JobFields) -> None:
    """Adds the job that follows this one, as a worker does before it runs a scheduler's job."""
    now = link.connection.epoch_ms
    if (opts := options_after(job, now)) is not None:
        due, packed = opts.get("prevMillis", ""), pack(shorten(opts))
        args = due, opts["repeatJobKey"], "{}", packed, now, link.base, job.id
        link.run("updateJobScheduler", args, job.id)


def _next_job_options(scheduler: str, repeat: Json, opts: Json, now: int) -> Json | None:
    """`repeat` and `opts` are those of the job before, or those that the scheduler was given.

    The time of a job with a `pattern` is in `prevMillis`. For `every`, the scripts work it out.
    """
    count = (repeat.get("count") or 0) + 1
    dates = {key: _unix_ms(repeat[key]) for key in ("startDate", "endDate") if repeat.get(key)}
    if count > repeat.get("limit", count) or now > dates.get("endDate", now):
        return None
    kept = {key: value for key, value in repeat.items() if key not in ("immediately", "offset")}
    if repeat.get("every") and repeat.get("offset"):
        kept["offset"] = repeat["offset"]
    following = {key: value for key, value in opts.items() if key != "prevMillis"}
    following |= {"timestamp": now, "repeatJobKey": scheduler}
    following["repeat"] = kept | dates | {"count": count}
    if repeat.get("every"):
        return following
    earliest = max(now, opts.get("prevMillis") or 0)
    due = earliest if repeat.get("immediately") else _due_by_pattern(repeat, earliest)
    return None if due is None else following | {"prevMillis": due}


def _due_by_pattern(repeat: Json, earliest: int) -> int | None:
    if not repeat.get("pattern"):
        return None
    try:
        zone = zone_named(repeat.get("tz") or "UTC")
        # BullMQ reads a date that names no zone in the machine's, and cron-parser reads it in `tz`.
        start = repeat.get("startDate") or 0
        after = max(earliest, _unix_ms(start), _unix_ms(start, zone))
        due = next_time(repeat["pattern"], zone, after)
    except InputError:
        raise
    except ValueError as error:  # an application's own client made this scheduler
        problem = f"a simulated worker cannot follow the pattern {repeat['pattern']!r}"
        raise InputError(f"{problem}: {error}.") from None
    has_ended = due and repeat.get("endDate") and due > _unix_ms(repeat["endDate"], zone)
    return None if has_ended else due


def described(scheduler: str, fields: dict[str, str], score: str) -> Json:
    """A scheduler as the getters give it, from its hash and the time of its latest job."""
    found: Json = {"key": scheduler, "name": fields.get("name"), "next": int(float(score))}
    found |= {name: int(fields[key]) for key, name in _NUMBER_FIELDS.items() if key in fields}
    found |= {name: fields[name] for name in ("tz", "pattern") if name in fields}
    template = {"data": from_json(fields["data"])} if "data" in fields else {}
    if "opts" in fields:
        template["opts"] = lengthen(from_lua_json(fields["opts"]))
    return found | {"template": template} if template else found
