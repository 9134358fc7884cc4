"""Errors from users' processors, as the record and the user get them."""

import traceback
from types import CodeType, TracebackType

from flowsim.client.javascript import well_formed
from flowsim.hosts.attempts import Thrown
from flowsim.support.frames import awaiting, is_users, line_of, module_of

_MOST_FORMATTED = 256
_formatted: dict[tuple[tuple[str, CodeType, int], ...], str] = {}


class Error(Exception):
    """What an injected failure raises, named like Node's in a job's stacktrace."""


def thrown(error: BaseException, message: str, stack: str | None) -> Thrown:
    """A Python error as `Attempts.end` takes it."""
    return Thrown(tuple(kind.__name__ for kind in type(error).__mro__), message, stack)


def waiting_place(coroutine: object) -> str | None:
    """The innermost FILE:LINE of the user's at which a coroutine or a generator is waiting."""
    frames = [frame for _, frame in awaiting(coroutine) if is_users(frame)]
    return line_of(frames[-1]) if frames else None


def stopping_the_run(error: BaseException, time: int, job_id: str) -> BaseException:
    """Add a note to an error that ends the run, saying when and in which job it was raised."""
    error.add_note(f"It stopped the run at {time} ms, in job {job_id!r}.")
    return error


def users_traceback(error: BaseException) -> str:
    """The traceback, without the frames that called the processor."""
    users_frames = error.__traceback__ and error.__traceback__.tb_next
    while users_frames and module_of(users_frames.tb_frame) == "flowsim.hosts.watching":
        users_frames = users_frames.tb_next
    has_causes = error.__cause__ is not None or error.__context__ is not None
    # The last line of a NameError has a hint that comes from its frames.
    if has_causes or users_frames is None or isinstance(error, BaseExceptionGroup | NameError):
        return well_formed("".join(traceback.format_exception(None, error, users_frames)))
    message = "".join(traceback.format_exception_only(error))
    return well_formed(f"Traceback (most recent call last):\n{_frames_text(users_frames)}{message}")


def _frames_text(first: TracebackType) -> str:
    """Formats frames once for each path through the code, since that costs more than a job."""
    path: list[tuple[str, CodeType, int]] = []
    entry: TracebackType | None = first
    while entry is not None:
        path.append((entry.tb_frame.f_code.co_filename, entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    if (key := tuple(path)) not in _formatted:
        if len(_formatted) >= _MOST_FORMATTED:
            _formatted.clear()
        _formatted[key] = "".join(traceback.format_tb(first))
    return _formatted[key]
