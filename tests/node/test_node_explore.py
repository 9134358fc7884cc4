"""`explore` inside a project's own tests."""

import re
import shutil

import pytest
from helpers import ROOT
from runners import FILES, MODULES, Suite, failures

# How each runner's tests start the service. A dynamic import is the runner's own only in vitest.
STARTS = {
    "vitest": "import('./service.mjs')",
    "jest": "require('./service.cjs')",
    "node:test": "import('./service.mjs')",
    "mocha": "require('./service.cjs')",
}
slow = pytest.mark.slow


@pytest.fixture
def suite(npm_bullmq, tmp_path):
    return Suite(tmp_path)


def run(suite, runner, *parts):
    source = (FILES / "service.cjs").read_text()
    suite.write("service.cjs", source)
    suite.write(
        "service.mjs", re.sub(r"const (.*) = require\((.*)\)", r"import \1 from \2", source)
    )
    suite.add(runner, "one", f"const startService = () => {STARTS[runner]};", *parts)
    # jest writes what it has compiled to a cache, which is no effect of the service's.
    config = {"transform": {"service": "babel-jest"}} if runner == "jest" else None
    return failures(suite.run(runner, config=config))


@pytest.mark.parametrize(
    "runner", ["vitest", *(pytest.param(name, marks=slow) for name in list(STARTS)[1:])]
)
def test_a_search_names_the_line_and_replays(suite, runner):
    told = run(suite, runner, "exploring.js")["lost"]

    lines = (FILES / "service.cjs").read_text().splitlines()
    number = next(n for n, line in enumerate(lines, 1) if "queue.add" in line)
    assert "If shop crashes and restarts while it waits for `queue.add`" in told
    assert re.search(rf"at service\..js:{number}, called from service", told)
    assert "await add(); // the order is lost here" in told


@slow
@pytest.mark.parametrize("runner", STARTS)
def test_a_search_beside_a_native_add_on_is_not_exhaustive(suite, runner):
    add_on = next(MODULES.glob("@msgpackr-extract/*/node.napi.glibc.node"))
    shutil.copy(add_on, suite.folder / "driver.node")
    told = run(suite, runner, "exploring.js", "exploring-natively.js")
    assert "any effects of the native add-on driver.node" in told["add-on"]


@slow
def test_child_processes_of_different_runs_are_kept_apart(suite):
    assert list(run(suite, "node:test", "exploring.js", "exploring-with-children.js")) == ["lost"]


@slow
def test_what_else_fails_a_search(suite):
    told = run(suite, "node:test", "exploring.js", "exploring-badly.js")

    assert "Even with no fault: an assertion failed: a second request" in told["assertion"]
    assert "shop exited on an uncaught RangeError: by itself" in told["exit"]
    assert "'maxRuns'" in told["option"]
    assert "No verdict" in told["client"]
    assert "the test threw TypeError: fetch failed" in told["client"]
    assert "two runs of the scenario differed" in told["leak"]
    assert "never reached the point" in told["gone"]
    assert "If 'child' fails: no flow should end stuck" in told["stuck"]
    assert "a Worker is open outside" in told["worker"]
    assert "If shop gets SIGTERM" in told["shutdown"]
    assert "If Redis " in told["data-loss"]
    assert "Even with no fault: shop exited on an uncaught Error: Cannot find" in told["start"]
    assert "`fs.appendFileSync` at sandbox.cjs:1" in told["sandbox"]
    assert "Outcome: completed" in told["after settling"]
    assert "Its worker 'shop' died" in told["after settling"]
    assert "said in each run" not in (suite.folder / "out.xml").read_text() + suite.output


@slow
def test_the_example_shop(suite, postgres_port, listener):
    example = ROOT / "examples/shop"
    shutil.copytree(
        example, suite.folder, ignore=shutil.ignore_patterns("node_modules"), dirs_exist_ok=True
    )
    suite.env |= {"PGHOST": "127.0.0.1", "PGPORT": str(postgres_port), "PGUSER": "postgres"}
    suite.env |= {"REDIS_HOST": "127.0.0.1", "REDIS_PORT": str(listener.port)}
    readme = (ROOT / "README.md").read_text("utf-8")
    shown = dict(re.findall(r"```ts\n(import { explore .*?)```\s+```text\n(.*?)```", readme, re.S))
    assert shown
    for number, test in enumerate(shown):
        suite.write(f"shown-{number}.test.ts", test)

    suite.call(MODULES / "vitest/vitest.mjs", "run")

    assert f"{2 + len(shown)} failed | 1 passed" in suite.output
    for output in shown.values():
        assert output in suite.output
    assert re.search(
        r"If api crashes .* `INSERT INTO shop_orders` at api.ts:9 .*unpaid", suite.output
    )
    assert re.search(r"If worker crashes .* worker.ts:\d.*the number of charges", suite.output)
    assert "Exhaustive: every single fault" in suite.output
    assert listener.received() is None
