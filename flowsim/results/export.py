"""A run as JSON and as CSV."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import orjson

from flowsim.errors import InputError
from flowsim.record import Record

if TYPE_CHECKING:
    from pandas import DataFrame

_JSON_COLUMNS = ("return_value", "result")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def json_line(record: Record, heading: Mapping[str, str]) -> bytes:
    jobs = record.jobs
    return orjson.dumps(
        {
            **heading,
            "seed": record.seed,
            "scripts": record.scripts,
            "outcome": record.outcome,
            "stopReason": record.stop_reason,
            "endTime": record.end_time,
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
            "faults": [row._asdict() for row in record.faults],
        }
    )


def check_outputs(overwrite: bool, *paths: Path | None) -> None:
    """Before the work, for the files that one command will write."""
    given = [path for path in paths if path is not None]
    if len({path.resolve() for path in given}) < len(given):
        raise InputError("two outputs have the same path. Give each its own.")
    for path in given:
        check_free(path, overwrite)


def check_free(path: Path, overwrite: bool) -> None:
    if file := next(filter(Path.is_file, path.parents), None):
        raise InputError(f"cannot write {path}, since {file} is a file. Choose another place.")
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} exists. Choose another place, or pass --overwrite (overwrite=True)."
        )


@contextmanager
def replacing(path: Path, overwrite: bool) -> Iterator[Path]:
    """A file to write, which takes the place of `path` only once it is whole."""
    check_free(path, overwrite)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".flowsim-") as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another place.") from None


def csv_paths(folder: Path, name: str, tables: Iterable[str], overwrite: bool) -> dict[str, Path]:
    paths = {table: folder / f"{name}.{table}.csv" for table in tables}
    for path in paths.values():
        check_free(path, overwrite)
    return paths


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell


def write_csv(frame: "DataFrame", path: Path) -> None:
    safe = frame.copy()
    for column in frame.select_dtypes(exclude="number"):
        name = str(column)
        if name in _JSON_COLUMNS:
            safe[name] = [None if v is None else orjson.dumps(v).decode() for v in frame[name]]
        else:
            safe[name] = frame[name].astype(object).map(_as_text)
    with replacing(path, overwrite=True) as unfinished:
        # Excel needs the byte order mark to read UTF-8.
        safe.to_csv(unfinished, index=False, encoding="utf-8-sig", lineterminator="\r\n")
