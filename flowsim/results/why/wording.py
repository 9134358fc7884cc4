"""Small pieces of the sentences that findings are made of."""

import re
from collections.abc import Sequence

from flowsim.record.format import JobRow
from flowsim.support.markup import shortened

_LONGEST_ERROR = 240
_WORD = re.compile(r"[\w-]+")
# Numbers that are part of an error's meaning, unlike ids: HTTP 429, exit code 137, E11000.
_ERROR_CODE = re.compile(
    r"(?i:\b(?:http(?:/[\d.]+)?|status|(?:status_?)?code|error|errno|exit(?:ed)?|signal|returned"
    r"|respon(?:se|ded)|got)(?: with| of)?\W{1,4}\d{1,5}\b)"
    r"|^\W?[45]\d\d\b|\b[45]\d\d(?= [A-Z(])|\b[A-Z]{1,3}-?\d{4,5}(?=:| [a-z])"
)


def quoted(error: str | None) -> str:
    """An error in quotes. A long one loses its middle, since its end often has the reason."""
    one_line = " ".join((error or "").split())
    return f'"{shortened(one_line, _LONGEST_ERROR)}"'


def error_pattern(job: JobRow) -> tuple[str, ...]:
    """What is left of a job's error without the ids and numbers that differ from job to job."""
    error = job.failed_reason or ""
    codes = _ERROR_CODE.findall(error)
    for own in (job.id, job.name):
        if own and not _WORD.fullmatch(own):
            error = error.replace(own, "")
    words = (word for word in _WORD.findall(error) if word != job.id and word != job.name)
    return *codes, *(word for word in words if not any(map(str.isdigit, word)))


def at_place(place: str | None) -> str:
    """The user's file and line, if they are known, to follow the words about a call or a wait."""
    return f" at {shortened(place, 200)}" if place else ""


def listed(words: Sequence[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def sentences(*parts: str) -> str:
    """Joins the parts that are not empty."""
    return " ".join(filter(None, parts))
