"""`npx flowsim`. Most of this needs the built package, which .ci/npm installs."""

import json
import shutil

import pytest
from helpers import ROOT
from runners import INSTALLED, Suite

built = pytest.mark.skipif(not INSTALLED, reason="needs the built package")


@pytest.fixture
def suite(npm_bullmq, tmp_path):
    suite = Suite(tmp_path)
    for name in ("app.js", "import.flow.yaml", "fail-parent.flow.yaml"):
        shutil.copy(ROOT / "scenarios" / name, suite.folder)
    return suite


def npx(suite, line):
    package = suite.folder.parent if INSTALLED else suite.folder
    status = suite.call(package / "node_modules/bullmq-flowsim/npm/cli.cjs", *line.split())
    assert "Traceback" not in suite.output
    return status


def test_the_status_and_the_version_are_the_engines(suite):
    assert npx(suite, "--version") == 0
    assert f"flowsim {json.loads((ROOT / 'package.json').read_text())['version']} " in suite.output
    assert npx(suite, "run missing.flow.yaml") == 2


def test_a_platform_with_no_engine_is_named(suite):
    shutil.copytree(ROOT / "npm", suite.folder / "bare/npm")
    shutil.copy(ROOT / "package.json", suite.folder / "bare")
    windows = "Object.defineProperty(process, 'platform', { value: 'win32' })"
    assert suite.call("-e", f"{windows}; require('./bare/npm/cli.cjs')") == 2
    assert "no engine for win32" in suite.output
    assert "WSL" in suite.output


@built
def test_an_application_is_explained_and_reported(suite):
    npx(suite, "explain app.js")
    assert "has no failure policy" in suite.output
    npx(suite, "report app.js --output app.html")
    assert "charge-card" in (suite.folder / "app.html").read_text()


@built
def test_two_runs_are_compared(suite):
    for seed in (1, 2):
        assert npx(suite, f"run import.flow.yaml --seed {seed} --save {seed}.result.json") == 0
    npx(suite, "diff 1.result.json 2.result.json")
    assert "1.result.json" in suite.output


@built
def test_a_search_gives_the_same_in_several_processes(suite):
    def search(processes):
        npx(suite, f"explore import.flow.yaml --max-runs 12 --processes {processes} --no-progress")
        assert "12 runs" in suite.output
        return suite.output

    assert search(2) == search(1)
    npx(suite, "explore app.js --max-runs 4 --processes 2")
    assert "stuck" in suite.output


@built
def test_a_real_redis_is_used_and_explained(suite, redis_url):
    assert npx(suite, f"run fail-parent.flow.yaml --engine {redis_url}") == 0
    assert npx(suite, f"explain {redis_url} --json") == 0
    assert json.loads(suite.output)["findings"] == []


@built
def test_what_is_left_out_says_how_to_get_it(suite):
    assert npx(suite, "report import.flow.yaml --output plot.png") == 2
    assert "pip install" in suite.output


@built
def test_licences_are_carried(suite):
    folder = suite.folder.parent / "node_modules/bullmq-flowsim/engine"
    names = {path.stem for path in folder.glob("*/licences/*.txt")}
    assert {"python", "bullmq", "lupa", "pydantic_core", "pyinstaller"} <= names
