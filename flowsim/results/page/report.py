"""One page that holds a run and a viewer for it. It loads nothing from elsewhere."""

import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from flowsim.results.expectations import Unmet
from flowsim.results.export import replacing
from flowsim.results.history import History
from flowsim.results.page import data
from flowsim.results.why.explanation import Explanation
from flowsim.support.garbage import collecting_rarely
from flowsim.support.markup import printable
from flowsim.support.passwords import without_passwords

_MARK = "<!-- flowsim report -->"
_VIEWER = files(__package__) / "viewer"
_IMPORT = re.compile(r"^import [^;]* from '\./(\w+\.js)';\n", re.MULTILINE)


class Report:
    """The HTML report of a run. It shows itself in a notebook, and `html` is the whole page."""

    def __init__(
        self, history: History, explanation: Explanation, unmet: Sequence[Unmet], title: str
    ) -> None:
        record = history.record
        with collecting_rarely():
            words, tables = data.encode(history, explanation, unmet)
        page = Template(_read("page.html")).substitute(
            title=escape(without_passwords(printable(title))),
            provenance=escape(f"Simulated by flowsim with seed {record.seed} on {record.scripts}"),
            explanation=without_passwords(explanation._repr_html_()),
            words=words,
            tables=tables,
            style=_read("page.css"),
            script=_bundle("main.js", set()),
        )
        self._title = title
        self.html = page + _MARK

    def __repr__(self) -> str:
        return f"<Report {self._title!r}; use save(path)>"

    def _repr_html_(self) -> str:
        look = "width:100%;height:900px;border:1px solid #ccc"
        return (
            f'<iframe title="flowsim report" sandbox="allow-scripts" style="{look}"'
            f' srcdoc="{escape(self.html)}"></iframe>'
        )

    def save(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the page. It replaces an earlier report, and other files only with `overwrite`."""
        path = Path(path)
        is_report = path.is_file() and path.read_bytes().endswith(_MARK.encode())
        with replacing(path, overwrite or is_report) as unfinished:
            unfinished.write_text(self.html, "utf-8")


def _read(name: str) -> str:
    return (_VIEWER / name).read_text("utf-8")


def _bundle(module: str, included: set[str]) -> str:
    """Joins a module and its imports into one script. Their top-level names must all differ."""
    if module in included:
        return ""
    included.add(module)
    source = _read(module)
    imported = [_bundle(name, included) for name in _IMPORT.findall(source)]
    return "".join(imported) + _IMPORT.sub("", source)
