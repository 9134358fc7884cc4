"""Runs a suite of JavaScript tests with one of Node's test runners, and reads what happened.

FLOWSIM_TEST_MODULES may name a node_modules folder with an installed bullmq-flowsim and its
runners, and FLOWSIM_TEST_NODE the Node to use. Python is never on the runner's PATH.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from helpers import ROOT

FILES = Path(__file__).with_name("suites")
INSTALLED = os.environ.get("FLOWSIM_TEST_MODULES")
MODULES = Path(INSTALLED or ROOT / "node_modules")
REGISTER = ["--import", "bullmq-flowsim/register"]
_FIRST_LINES = {
    "mocha": "const [test, beforeAll] = [it, before];",
    "node:test": "const { test, describe, before: beforeAll, afterEach } = require('node:test');",
}


class Suite:
    def __init__(self, folder):
        (folder / "node_modules").symlink_to(MODULES)
        self.folder = folder / "project"
        (self.folder / "node_modules").mkdir(parents=True)
        if not INSTALLED:
            (self.folder / "node_modules/bullmq-flowsim").symlink_to(ROOT)
        (folder / "bin").mkdir()
        self.node = os.environ.get("FLOWSIM_TEST_NODE") or shutil.which("node")
        for program in (self.node, shutil.which("sh"), shutil.which("ps"), shutil.which("rm")):
            (folder / "bin" / Path(program).name).symlink_to(program)
        self.env = {"PATH": str(folder / "bin"), "HOME": str(folder), "NO_COLOR": "1"}
        if not INSTALLED:
            self.env["FLOWSIM_PYTHON"] = sys.executable
        self.output = ""
        self.write("package.json", "{}")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text, "utf-8")

    def add(self, runner, name, *parts):
        """Writes a test file from these files of `suites`, or this code."""
        texts = [
            (FILES / p).read_text() if p.endswith(".js") else p for p in ("prelude.js", *parts)
        ]
        self.write(f"{name}.test.js", "\n".join([_FIRST_LINES.get(runner, ""), *texts]))

    def call(self, *words):
        done = subprocess.run(
            [self.node, *words],
            cwd=self.folder,
            env=self.env,
            text=True,
            timeout=120,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.output = done.stdout
        print(done.stdout)
        return done.returncode

    def run(self, runner, *flags, options=None, config=None, setup_file=None):
        """Returns the name of each test that ran, with its failure's text or with None."""
        run = {"vitest": self._vitest, "jest": self._jest}.get(runner)
        if run is not None:
            run(flags, json.dumps(options or {}), config or {}, setup_file)
            files = json.loads((self.folder / "out.json").read_text())["testResults"]
            assert [f["message"] for f in files if not f["assertionResults"]] == []
            tests = [test for file in files for test in file["assertionResults"]]
            return [(test["title"], next(iter(test["failureMessages"]), None)) for test in tests]
        self.env |= {f"FLOWSIM_{k.upper()}": str(value) for k, value in (options or {}).items()}
        files = sorted(path.name for path in self.folder.glob("*.test.js"))
        if runner == "mocha":
            report = ["--reporter", "xunit", "--reporter-option", "output=out.xml"]
            self.call(*REGISTER, MODULES / "mocha/bin/mocha.js", "-t60000", *report, *flags, *files)
        else:
            report = ["--test-reporter=junit", "--test-reporter-destination=out.xml"]
            self.call(*REGISTER, "--test", *report, *flags, *files)
        cases = ElementTree.parse(self.folder / "out.xml").iter("testcase")
        return [(case.get("name"), case.findtext("failure")) for case in cases]

    def _vitest(self, flags, options, config, setup_file):
        test = {"globals": True, "testTimeout": 60000, "hookTimeout": 60000, **config}
        if setup_file:
            test["setupFiles"] = [setup_file]
        self.write(
            "vitest.config.mjs",
            f"""import flowsim from 'bullmq-flowsim/vitest';
            const plugins = [{"" if setup_file else f"flowsim({options})"}];
            export default {{ plugins, cacheDir: 'cache', test: {json.dumps(test)} }};""",
        )
        report = ["--reporter=json", "--outputFile=out.json"]
        self.call(MODULES / "vitest/vitest.mjs", "run", *report, *flags)

    def _jest(self, flags, options, config, setup_file):
        config = {"transform": {}, "testTimeout": 60000, "cacheDirectory": "cache", **config}
        text = f"require('bullmq-flowsim/jest').withFlowsim({json.dumps(config)}, {options})"
        if setup_file:
            text = json.dumps(config | {"setupFilesAfterEnv": [setup_file]})
        self.write("jest.config.js", f"module.exports = {text};")
        self.call(MODULES / "jest/bin/jest.js", "--json", "--outputFile=out.json", *flags)


def failures(tests):
    """The text of each failure, once it is checked that just the tests named for it failed."""
    assert tests
    wrong = {name: text for name, text in tests if name.startswith("fails: ") != bool(text)}
    assert not wrong, "\n\n".join(f"{name}: {text}" for name, text in wrong.items())
    return {name.removeprefix("fails: "): text for name, text in tests if text}
