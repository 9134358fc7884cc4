"""A suite that needs Redis runs with none, in each test runner."""

import json
import re
import subprocess

import pytest
import redis
from databases import free_port
from helpers import ROOT
from runners import INSTALLED, MODULES, Suite, failures
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app

RUNNERS = ["vitest", "jest", "mocha", "node:test"]
ONE_PROCESS = {"vitest": ["--no-file-parallelism"], "jest": ["--runInBand"]}
START = {"start": "2031-05-01"}
slow = pytest.mark.slow


@pytest.fixture
def suite(npm_bullmq, tmp_path):
    return Suite(tmp_path)


def check_basics(tests):
    assert len(tests) == 8
    assert "can never happen" in failures(tests)["waits in vain"]


@pytest.mark.parametrize("runner", RUNNERS)
def test_failures_are_explained(suite, runner):
    extra = {"vitest": ["fake-timers.js", "polling.js"], "jest": ["fake-timers.js"]}
    suite.add(runner, "one", "failures.js", *extra.get(runner, []))

    told = failures(suite.run(runner, *ONE_PROCESS.get(runner, [])))

    assert list(told) == ["stuck", "asserts", "polls", "network", "bad argument"]
    assert "has no failure policy" in told["stuck"]
    assert '"declined" and has no failure policy' in told["asserts"]
    assert "broken" not in told["asserts"]
    assert "seems endless" in told["polls"]
    assert "`allow`: api.invalid:80" in told["network"]
    assert "sim.advance: " in told["bad argument"]
    assert "callsBadly" in told["bad argument"]
    saved = flowsim.load_result(suite.folder / "run.result.json")
    assert [row.fault for row in saved.record.faults] == ["crash", "outage"]


@pytest.mark.parametrize(
    ("runner", "flags"),
    [
        ("vitest", "--no-isolate --no-file-parallelism"),
        ("jest", "--runInBand"),
        pytest.param("vitest", "--pool=forks", marks=slow),
        pytest.param("vitest", "--pool=threads", marks=slow),
        pytest.param("vitest", "--pool=threads --no-isolate --maxWorkers=1", marks=slow),
        pytest.param("vitest", "--pool=vmForks --maxWorkers=1", marks=slow),
        pytest.param("vitest", "--pool=vmThreads --maxWorkers=1", marks=slow),
        pytest.param("jest", "--maxWorkers=2 --no-cache", marks=slow),
        pytest.param("jest", "--maxWorkers=2 --no-cache --workerThreads", marks=slow),
        pytest.param("mocha", "", marks=slow),
        pytest.param("mocha", "--parallel --jobs=2", marks=slow),
        pytest.param("mocha", "--node-option=no-warnings", marks=slow),
        pytest.param("node:test", "", marks=slow),
        pytest.param("node:test", "--experimental-test-isolation=none", marks=slow),
    ],
)
def test_two_files(suite, runner, flags):
    if "test-isolation" in flags and suite.call(flags, "-e", ""):
        pytest.skip("this Node runs each file in a process of its own")
    for name in ("one", "two"):
        suite.add(runner, name, "describe('all', () => {", "basics.js", "});")
    check_basics(suite.run(runner, *flags.split(), options=START))


@pytest.mark.skipif(bool(INSTALLED), reason="the npm package has no need of it")
@pytest.mark.parametrize("runner", ["vitest", "jest"])
def test_node_setup(suite, runner, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(suite.folder / "cache"))
    setup = CliRunner().invoke(app, ["node-setup", "--start", START["start"]]).stdout.strip()
    for name in ("one", "two"):
        suite.add(runner, name, "basics.js")
    check_basics(suite.run(runner, *ONE_PROCESS[runner], setup_file=setup))


def test_a_library_may_put_back_the_process_emit_that_it_found(suite):
    """signal-exit does, each time that jest writes to its cache."""
    suite.write("early.cjs", "const { emit } = process; global.undo = () => process.emit = emit;")
    suite.write("late.js", "undo(); setTimeout(console.log, 86400000, 'a day later');")
    suite.call("-r", "./early.cjs", "--import", "bullmq-flowsim/register", "late.js")
    assert suite.output == "a day later\n"


def test_node_setup_says_what_it_cannot_cover(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    project.write("vitest.config.mjs", "export default { test: { setupFiles: [] } };")
    assert CliRunner().invoke(app, ["node-setup"]).stderr == ""
    project.write("vitest.config.mjs", "export default { test: { globalSetup: 'a.js' } };")
    assert "has globalSetup" in CliRunner().invoke(app, ["node-setup"]).stderr


@slow
def test_the_manuals_test_passes(suite):
    page = (ROOT / "docs/suites.md").read_text("utf-8")
    suite.write("one.test.ts", re.search(r"```ts\n(.*?)```", page, re.DOTALL)[1])
    suite.env["REDIS_HOST"] = "redis.invalid"
    assert failures(suite.run("vitest")) == {}


def test_the_methods_of_sim(suite):
    suite.add("node:test", "one", "settling.js", "redis-faults.js")
    assert failures(suite.run("node:test")) == {}


@pytest.mark.parametrize(
    "runner", [*(pytest.param(r, marks=slow) for r in RUNNERS[:3]), "node:test"]
)
def test_real_servers(suite, runner, postgres_port):
    suite.env["PG_PORT"] = str(postgres_port)
    suite.add(runner, "one", "services.js")
    assert failures(suite.run(runner)) == {}


@pytest.fixture
def real_redis(redis_program):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            with redis.Redis("127.0.0.1", port) as client:
                yield port, client
        finally:
            server.terminate()


@pytest.mark.parametrize("runner", ["vitest", pytest.param("jest", marks=slow)])
def test_global_setup_fills_each_files_redis_and_leaves_the_real_one(suite, runner, real_redis):
    port, client = real_redis
    client.set("precious", 1)
    clients = f"""
        const there = {{ host: '127.0.0.1', port: {port} }};
        const redis = new (require('ioredis'))(there);
        const jobs = new (require('bullmq').Queue)('q', {{ connection: there }});"""
    suite.write(
        "global.cjs",
        f"""module.exports = async () => {{ {clients}
          await redis.flushdb();
          await redis.blpop('nothing', 0.01);
          await redis.incr('runs');
          await jobs.add('seeded', {{}});
          await Promise.all([redis.quit(), jobs.close()]);
        }};""",
    )
    test = f"""test('sees the data', async () => {{ {clients}
          assert.strictEqual(await redis.incr('runs'), 2);
          const worker = new Worker('q', async () => {{}}, {{ connection: there }});
          await sim.settle();
          assert.strictEqual((await jobs.getCompleted())[0].name, 'seeded');
          await Promise.all([redis.quit(), jobs.close(), worker.close()]);
        }});"""
    for name in ("one", "two"):
        suite.add(runner, name, test)
    # The project inside has no plugin of its own.
    inner = {"projects": [{"test": {"globals": True, "testTimeout": 60000}}]}
    more = inner if runner == "vitest" else {"globalTeardown": "./global.cjs"}

    tests = suite.run(runner, *ONE_PROCESS[runner], config={"globalSetup": "./global.cjs", **more})

    assert tests == [("sees the data", None)] * 2
    assert client.keys() == [b"precious"]


@slow
def test_the_global_setup_of_node_test_needs_require(suite):
    suite.write(
        "global.cjs",
        """exports.globalSetup = async () => {
          if (!process.env.FLOWSIM_RUNNER_PID) return;
          const redis = new (require('ioredis'))({ host: 'redis.invalid' });
          await redis.set('seeded', 1).then(() => redis.quit());
        };""",
    )
    option = "--test-global-setup=./global.cjs"
    if suite.call(option, "-e", ""):
        pytest.skip("this Node has no global set-up")
    test = """test('sees the data', async () => {
          assert.strictEqual(await new (require('ioredis'))(connection).get('seeded'), '1');
        });"""
    suite.add("node:test", "one", test)
    assert suite.call("--require", "bullmq-flowsim/register", "--test", option) == 0
    assert suite.call("--import", "bullmq-flowsim/register", "--test", option) == 1
    assert "Use --require" in suite.output


def test_the_seed_decides_chance(suite):
    suite.write("say.js", "console.log(Math.random());")

    def draw(seed):
        suite.env["FLOWSIM_SEED"] = seed
        suite.call("--import", "bullmq-flowsim/register", "say.js")
        return suite.output

    assert float(draw("1")) == float(draw("1")) != float(draw("2"))
    assert "flowsim: seed" in draw("many")
    assert "Traceback" not in suite.output


def test_mistakes_in_the_set_up_are_named(suite):
    suite.call("-e", "require('bullmq-flowsim/jest').withFlowsim({}, { sed: 1 })")
    assert 'no option "sed"' in suite.output
    suite.call("-e", "require('bullmq-flowsim').sim.settle()")
    assert "does not run under flowsim" in suite.output


@slow
@pytest.mark.parametrize(("module", "resolution"), [("node16", "node16"), ("commonjs", "node10")])
def test_the_declarations_are_strict(suite, module, resolution):
    code = """
        import { Worker } from 'bullmq';
        import { sim, type Options } from 'bullmq-flowsim';
        import { withFlowsim } from 'bullmq-flowsim/jest';
        import flowsim from 'bullmq-flowsim/vitest';
        import 'bullmq-flowsim/register';
        const options: Options = { allow: ['db:5432'], seed: 1, start: '2030-01-01' };
        export const plugin: { name: string } = flowsim(options);
        export const preset: string = withFlowsim({ preset: 'ts-jest' }, options).preset;
        export const text: Promise<string> = sim.crash(new Worker('q')).then(sim.explain);
        // @ts-expect-error
        sim.advance();
        // @ts-expect-error
        flowsim({ sed: 1 });"""
    files = ["use.mts", "use.cts"] if module == "node16" else ["use.ts"]
    for name in files:
        suite.write(name, code)
    options = {"strict": True, "noEmit": True, "esModuleInterop": True, "target": "es2022"}
    options |= {"module": module, "moduleResolution": resolution, "types": ["node"]}
    suite.write("tsconfig.json", json.dumps({"compilerOptions": options, "files": files}))
    suite.call(MODULES / "typescript/bin/tsc")
    # Other packages' declarations are checked too, and their faults are not flowsim's.
    errors = [line for line in suite.output.splitlines() if "error TS" in line]
    assert [e for e in errors if "node_modules/" not in e or "flowsim/npm/" in e] == []
