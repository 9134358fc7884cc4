"""Writes a run as JSON and as CSV, and replaces any output file only once it is complete."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import orjson

from flowsim.record.format import EPOCH, Record
from flowsim.support.errors import InputError
from flowsim.support.passwords import file_path, without_passwords
from flowsim.support.signals import holding_stop_signals
from flowsim.support.times import start_text

if TYPE_CHECKING:
    from pandas import DataFrame

_JSON_COLUMNS = ("return_value", "result")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def json_line(record: Record, heading: Mapping[str, str]) -> bytes:
    jobs = record.jobs
    line = orjson.dumps(
        {
            **heading,
            "seed": record.seed,
            "scripts": record.scripts,
            "outcome": record.outcome,
            "stopReason": record.stop_reason,
            "endTime": record.end_time,
            **_unrepeatable(record),
            "jobs": [
                {
                    "id": job.id,
                    "name": job.name,
                    "queueName": job.queue,
                    "state": job.state,
                    "attemptsMade": job.attempts_made,
                    "failedReason": job.failed_reason,
                    "returnValue": orjson.Fragment(job.return_json or "null"),
                }
                for job in jobs
            ],
            "timeline": [
                {"time": time, "queueName": jobs[i].queue, "jobId": jobs[i].id, "from": a, "to": b}
                for time, i, a, b, *_ in record.transitions
            ],
            "events": [
                {"time": time, "queueName": jobs[i].queue, "jobId": jobs[i].id, "event": event}
                for time, i, event in record.events
            ],
            "calls": [
                {"time": row.time, "target": row.target, "call": row.call}
                | ({"result": row.result} if row.error is None else {"error": row.error})
                for row in record.calls
            ],
            "faults": [
                {"time": row.time, "target": row.target, "fault": row.fault, "until": row.until}
                for row in record.faults
            ],
        }
    )
    return without_passwords(line.decode()).encode()


def _unrepeatable(record: Record) -> dict[str, object]:
    """The keys that a run has only if its seed is not enough to repeat it."""
    keys = {
        "start": None if record.start == EPOCH else start_text(record.start),
        "outside": record.outside,
        "slowedBy": record.slowed_by,
        "raced": record.raced,
    }
    return {key: value for key, value in keys.items() if value}


def check_outputs(overwrite: bool, *paths: Path | None) -> None:
    """Refuses a command's output paths if they cannot be used. Call it before the work begins."""
    given = [file_path(path) for path in paths if path is not None]
    if len({os.path.realpath(path) for path in given}) < len(given):
        raise InputError("two outputs have the same path. Give each its own.")
    for path in given:
        check_free(path, overwrite)


def _is_stream(path: Path) -> bool:
    """Whether it is a named pipe, a terminal or /dev/null, which is written to, not replaced."""
    return path.is_fifo() or path.is_char_device()


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place.") from None


def check_free(path: Path, overwrite: bool) -> None:
    with _writing(file_path(path)):
        if file := next(filter(Path.is_file, path.parents), None):
            raise InputError(f"cannot write {path}, since {file} is a file. Choose another place.")
        if path.is_dir():
            raise InputError(f"cannot write {path}, since it is a folder. Name a file.")
        if path.exists() and not overwrite and not _is_stream(path):
            raise InputError(
                f"{path} exists. Choose another place, or pass --overwrite (overwrite=True)."
            )


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a temporary file to write, which then takes the place of `path`."""
    with _replacing_all([path], overwrite) as (unfinished,), _writing(path):
        yield unfinished


@contextmanager
def _replacing_all(paths: Sequence[Path], overwrite: bool) -> Iterator[list[Path]]:
    """Yields temporary files to write. An error or a signal leaves all old files or all new."""
    for path in paths:
        check_free(path, overwrite)
    # A symbolic link stays, and the file that it points to is replaced.
    targets = [None if _is_stream(path) else Path(os.path.realpath(path)) for path in paths]
    with holding_stop_signals(interrupt=True), ExitStack() as folders:
        drafts = []
        for path, target in zip(paths, targets, strict=True):
            with _writing(path):
                if target:
                    target.parent.mkdir(parents=True, exist_ok=True)
                folder = TemporaryDirectory(dir=target and target.parent, prefix=".flowsim-")
                drafts.append(Path(folders.enter_context(folder), path.name))
        yield drafts
        with holding_stop_signals():
            for path, draft, target in zip(paths, drafts, targets, strict=True):
                if target:
                    with _writing(path):
                        _copy_permissions(target, draft)
                        draft.replace(target)
        # A pipe may wait for its reader, so Ctrl-C has to work here.
        for path, draft, target in zip(paths, drafts, targets, strict=True):
            if not target:
                with _writing(path), draft.open("rb") as source, path.open("wb") as stream:
                    shutil.copyfileobj(source, stream)


def _copy_permissions(old: Path, new: Path) -> None:
    with suppress(FileNotFoundError):
        status = old.stat()
        if hasattr(os, "chown"):
            with suppress(PermissionError):  # only root may give a file to another user
                os.chown(new, -1, status.st_gid)
                os.chown(new, status.st_uid, -1)
        shutil.copymode(old, new)


def csv_paths(folder: Path, name: str, tables: Iterable[str], overwrite: bool) -> dict[str, Path]:
    paths = {table: folder / f"{name}.{table}.csv" for table in tables}
    for path in paths.values():
        check_free(path, overwrite)
    return paths


def _as_text(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    if not isinstance(cell, str):
        return cell
    text = without_passwords(cell)
    return f"'{text}" if cell.startswith(_FORMULA_STARTS) else text


def _as_json(cell: Any) -> str | None:
    return None if cell is None else without_passwords(orjson.dumps(cell).decode())


def write_csv(frame: "DataFrame", path: Path) -> None:
    write_csvs({path: frame})


def write_csvs(frames: Mapping[Path, "DataFrame"]) -> None:
    """Writes the tables of one run, replacing those of an earlier run all at once."""
    with _replacing_all(list(frames), overwrite=True) as drafts:
        for draft, (path, frame) in zip(drafts, frames.items(), strict=True):
            safe = frame.copy()
            for name in map(str, frame.select_dtypes(exclude="number")):
                if name in _JSON_COLUMNS:
                    safe[name] = list(map(_as_json, frame[name]))
                else:
                    safe[name] = frame[name].astype(object).map(_as_text)
            with _writing(path):
                # Excel needs the byte order mark to read UTF-8.
                safe.to_csv(draft, index=False, encoding="utf-8-sig", lineterminator="\r\n")
