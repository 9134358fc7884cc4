"""Small pieces of the sentences that findings are made of."""

import re
from collections.abc import Callable, Sequence
from textwrap import fill
from typing import TypeVar

from flowsim.record.format import JobRow
from flowsim.support.markup import html_text, shortened

# Remedies that a run and a live server both give.
ADD_THE_FLOW_AGAIN = "Remove the flow, and add it again."
ADD_THE_CHILD_AGAIN = "Add the child again with the same jobId and parent, or remove the flow."
FREE_THE_PARENT = "To free the parent now, retry or remove the child."
RAISE_THE_LIMIT = "Raise the limit with setGlobalConcurrency."
RESUME_THE_QUEUE = "Call resume() on the queue."

IDEMPOTENT = "A job can always run twice, so also make the processor idempotent."

_Job = TypeVar("_Job")
_WIDTH = 100
_LONGEST_CHAIN = 7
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


def chain(path: Sequence[_Job], link: Callable[[_Job], str]) -> str:
    """The way through some jobs, with each written by `link`. A long one loses its middle."""
    if len(path) <= _LONGEST_CHAIN:
        return " → ".join(map(link, path))
    return " → ".join([*map(link, path[:3]), f"{len(path) - 6:,} more", *map(link, path[-3:])])


def paragraphs_text(paragraphs: Sequence[Sequence[str]], indent: str) -> str:
    """Paragraphs for a terminal. Each has an opening line, and the others are indented."""
    return "\n\n".join(
        "\n".join([_wrapped(first, ""), *(_wrapped(line, indent) for line in rest)])
        for first, *rest in paragraphs
    )


def paragraphs_html(paragraphs: Sequence[Sequence[str]]) -> str:
    return "".join(
        html_text("p", first) + f"<ul>{''.join(html_text('li', line) for line in rest)}</ul>"
        for first, *rest in paragraphs
    )


def _wrapped(text: str, indent: str) -> str:
    """Wraps text, but keeps each id and quoted error on one line so that it can be searched for."""
    glued = re.sub(r'"[^"]*"', lambda error: error[0].replace(" ", "\0"), text)
    lines = fill(
        glued,
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines.replace("\0", " ")
