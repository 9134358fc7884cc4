"""`flowsim.capture`, which turns a live Redis into a scenario."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.options import Prefix, QueueName
from flowsim.live.fitting.window import When, Window, read_bound, window_at
from flowsim.live.health import Health, confirm_all
from flowsim.live.live_queues import LiveQueues
from flowsim.live.live_server import LiveServer, reading
from flowsim.live.reader import FlowReader, LiveJob, by_queue
from flowsim.live.replay import FlowReplay
from flowsim.live.translation import Assumptions
from flowsim.scenario.writing import save_scenario, scenario_text
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped, html_block, html_text
from flowsim.support.times import Time
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from pandas import DataFrame


class Capture(dict[str, Any]):
    """A scenario that was read from a live Redis.

    `assumptions` lists what had to be assumed because Redis no longer knew it. For one flow,
    `differing` has the ids of any jobs that the replay leaves in another state than was seen. For a
    model, `check` has the observed and simulated latencies of each kind of flow, and `busy_slots`
    the observed and simulated slots in use in each queue.
    """

    assumptions: list[str]
    differing: list[str]
    mismatch: str | None = None  # says in words that the replay leaves those jobs in another state
    check: "DataFrame | None" = None
    busy_slots: "DataFrame | None" = None

    def __repr__(self) -> str:
        return f"<Capture: {clipped(self['description'].partition(chr(10))[0], 200)}>"

    def __str__(self) -> str:
        return scenario_text(self, as_json=False)

    def _repr_html_(self) -> str:
        return html_block(html_text("pre", self["description"]))

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the scenario as YAML, or as JSON if the path ends in `.json`."""
        save_scenario(self, Path(path), overwrite)


def capture(
    url: str,
    queue: str | None = None,
    job: str | int | None = None,
    *,
    prefix: str | None = None,
    data: bool = False,
    since: When | None = None,
    until: When | None = None,
    watch: Time | None = None,
    progress: bool = True,
) -> Capture:
    """Read a live Redis as a scenario. Nothing is written to it.

    With `queue` and `job`, the scenario replays the flow that this job is in. Jobs' data and return
    values are left out unless `data` is set.

    Without them, it is a model of the whole workload, or of the queues with one `prefix`. It is
    fitted to the history from `since` to `until`, each a time ago or a date and time, and to what
    happens during a `watch` from now on.
    """
    prefix = None if prefix is None else validate(Prefix, prefix, "prefix")
    if queue is None and job is None:
        if data:
            raise InputError(
                "a model holds no job data. Leave out `data`, or name a queue and job."
            )
        if watch is not None and until is not None:
            raise InputError("a `watch` comes after a window that has an `until`. Leave one out.")
        bounds = read_bound(since, "since"), read_bound(until, "until")
        span = 0 if watch is None else validate(Time, watch, "watch")
        with reading(url, progress) as server:
            return _capture_model(server, prefix, window_at(server.now(), *bounds), span)
    if queue is None or job is None:
        raise InputError("name both a queue and a job for one flow, or neither for a model of all.")
    if (since, until, watch) != (None, None, None):
        raise InputError(
            "`since`, `until` and `watch` are for a model. Leave out the queue and job."
        )
    queue = validate(QueueName, queue, "queue")
    with reading(url, progress) as server:
        jobs, replay = read_replay(server, prefix or DEFAULT_PREFIX, queue, str(job), data=data)
    root = jobs[0]
    title = f"The flow of job {root.id!r} in queue {root.queue.name!r}, with {len(jobs):,} jobs."
    captured = _described(replay.scenario, title, replay.assumed)
    captured.differing = [job.id for job in replay.differing]
    if captured.differing:
        captured.mismatch = (
            f"The replay does not meet its `expect` for {len(captured.differing):,} of the jobs,"
            f" such as {captured.differing[0]!r}. If the flow was moving, capture it again."
        )
        captured["description"] += f"\n{captured.mismatch}"
    return captured


def _capture_model(server: LiveServer, prefix: str | None, window: Window, watch: int) -> Capture:
    # Imported here, since they load NumPy and pandas, which a replay or a triage does not need.
    import pandas as pd

    from flowsim.live.fitting.self_check import SelfCheck
    from flowsim.live.fitting.workload import read_model

    model = read_model(server, prefix, window, watch)
    _note_staleness(server, model.assumed)
    check = SelfCheck(model)
    captured = _described(model.lengthened(), model.title(), model.assumed)
    captured["description"] += f"\n{check}"
    if check.misfit:
        captured["caveats"] = [check.misfit]
    captured.check = pd.DataFrame(check.rows)
    captured.busy_slots = pd.DataFrame(check.slots, columns=["queue_name", "observed", "simulated"])
    return captured


def _note_staleness(server: LiveServer, assumed: Assumptions) -> None:
    if server.staleness:
        assumed.note(f"This replica is up to date, though {server.staleness}")


def _described(scenario: Json, title: str, assumed: Assumptions) -> Capture:
    captured = Capture(scenario)
    captured.assumptions, captured.differing = assumed.sentences(), []
    lines = [title, *(f"Assumed: {sentence}." for sentence in captured.assumptions)]
    captured["description"] = "\n".join(lines)
    return captured


def read_replay(
    server: LiveServer, prefix: str, queue: str, job: str, *, data: bool = False, ages: bool = True
) -> tuple[list[LiveJob], FlowReplay]:
    """Reads the flow that a job is in. Returns its jobs from the root down, and their replay.

    With `ages`, each active job runs in the replay for as long as it really has.
    """
    reader = FlowReader(server, LiveQueues(server), data)
    jobs = reader.flow_of(prefix, queue, job)
    now = server.now()
    health = {each: Health(each) for each in by_queue(jobs)}
    confirm_all(health.values())
    replay = FlowReplay(jobs, health, now if ages else None)
    for sentence in reader.left_out:
        replay.assumed.note(sentence)
    _note_staleness(server, replay.assumed)
    return jobs, replay
