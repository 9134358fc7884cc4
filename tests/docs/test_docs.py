"""The examples in the README and the manual run, and their links lead somewhere."""

import doctest
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import flowsim

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(pattern.findall(page.read_text("utf-8")))
        if "-m venv" not in block
    ]


@pytest.fixture
def _in_a_copy(tmp_path, monkeypatch, request):
    (example,) = request.node.callspec.params.values()
    text = example if isinstance(example, str) else example.read_text("utf-8")
    if "scenarios/app.js" in text or "node_modules/" in text:
        request.getfixturevalue("project")  # which puts the npm packages here
    shutil.copytree(ROOT / "scenarios", tmp_path / "scenarios")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.mark.usefixtures("_in_a_copy")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text("utf-8")], ids=lambda page: page.stem
)
def test_python_examples(page):
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed == 0


@pytest.mark.slow
@pytest.mark.usefixtures("_in_a_copy")
@pytest.mark.parametrize("commands", blocks("sh"))
def test_commands(commands):
    assert subprocess.run(["sh", "-ec", commands], check=False).returncode == 0


@pytest.mark.parametrize("code", blocks("python"))
def test_tests(code, pytester):
    pytester.makepyfile(code)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("text", blocks("yaml"))
def test_scenarios(text, tmp_path):
    (tmp_path / "s.yaml").write_text(text, "utf-8")
    assert flowsim.run(tmp_path / "s.yaml").unmet_expectations == []


def test_the_readmes_node_application_prints_what_it_shows(project, monkeypatch):
    text = PAGES[0].read_text("utf-8")
    pattern = r"```js\n(.*?)```\s+```console\n\$ flowsim run app.js\n(.*?)```"
    code, shown = re.search(pattern, text, re.DOTALL).groups()
    Path("app.js").write_text(code, "utf-8")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("REDIS_URL", f"redis://127.0.0.1:{server.getsockname()[1]}")
        (start,) = re.findall(r"The clock started at (\S+)\.", shown) or [None]
        assert f"app.js\n\n{flowsim.run('app.js', start=start or '2010-01-01')}\n" == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"^python3 -m venv .*pytest.*", PAGES[0].read_text("utf-8"), re.M)
    assert command in (ROOT / ".ci" / "run").read_text()


def test_the_public_names_exist():
    assert all(getattr(flowsim, name).__name__.endswith(name) for name in flowsim.__all__)
