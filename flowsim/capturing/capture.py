"""The call, and the scenario that it returns."""

from pathlib import Path
from typing import Any

from flowsim.capturing.reader import Reader
from flowsim.capturing.replay import Replay
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.options import Prefix, QueueName
from flowsim.errors import InputError
from flowsim.markup import clipped
from flowsim.scenario.writing import save_scenario, scenario_text
from flowsim.store.connecting import connect, explained
from flowsim.validation import validate

_REMEDY = "Give its user the ACL +@read on BullMQ's keys, and +select for a database other than 0."


class Capture(dict[str, Any]):
    """A scenario. `assumptions` are what Redis no longer knew, and are in its description too.

    `differing` has the ids of any jobs that the replay leaves in another state than was seen.
    """

    assumptions: list[str]
    differing: list[str]

    def __repr__(self) -> str:
        return f"<Capture: {clipped(self['description'].partition(chr(10))[0], 200)}>"

    def __str__(self) -> str:
        return scenario_text(self, as_json=False)

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """In YAML, or JSON if the name says so."""
        save_scenario(self, Path(path), overwrite)


def capture(
    url: str, queue: str, job: str | int, *, prefix: str = DEFAULT_PREFIX, data: bool = False
) -> Capture:
    """Read the flow that this job is in from a live Redis, as a scenario that replays it.

    Nothing is written to Redis. Jobs' data and return values are left out unless `data` is set.
    """
    queue, prefix = validate(QueueName, queue, "queue"), validate(Prefix, prefix, "prefix")
    client, label = connect(url, _REMEDY)
    try:
        with client, explained(label, _REMEDY):
            jobs = Reader(client, data).flow_of(prefix, queue, str(job), label)
        root = jobs[0]
        title = (
            f"The flow of job {root.id!r} in queue {root.queue.name!r}, with {len(jobs):,} jobs."
        )
        replay = Replay(jobs)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"the flow has a field that BullMQ did not write ({error}).") from None
    captured = Capture(replay.scenario)
    captured.assumptions = replay.assumed.sentences()
    captured.differing = [job.id for job in replay.differing]
    lines = [title, *(f"Assumed: {sentence}." for sentence in captured.assumptions)]
    if captured.differing:
        lines.append(
            f"The replay does not meet its `expect` for {len(captured.differing):,} of the jobs,"
            f" such as {captured.differing[0]!r}. If the flow was moving, capture it again."
        )
    captured["description"] = "\n".join(lines)
    return captured
