"""`flowsim node-setup`: a suite that needs Redis runs under vitest and jest with none."""

import json
import subprocess

import pytest
from helpers import ROOT
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app

SUITE = """
    const { FlowProducer, Queue, QueueEvents, Worker } = require('bullmq5');
    const connection = { host: 'redis.invalid' };
    const sleep = (time) => new Promise((resolve) => setTimeout(resolve, time));
    const fake = typeof vi === 'undefined' ? jest : vi;
    let queue, events, workers;
    function work(processor) {
      workers.push(new Worker('q', processor, { connection }));
      return workers.at(-1);
    }

    beforeAll(async () => {
      queue = new Queue('q', { connection }).on('error', () => {});
      expect(await queue.getJobCountByTypes('completed', 'waiting')).toBe(0);
    });
    beforeEach(async () => {
      workers = [];
      events = new QueueEvents('q', { connection }).on('error', () => {});
      await events.waitUntilReady();
    });
    afterEach(() => Promise.all([events, ...workers].map((each) => each.close(true))));
    afterAll(async () => {
      await queue.add('left', {});
      await queue.close();
    });

    test('a week passes', async () => {
      const start = Date.now();
      work(async () => 'done');
      const job = await queue.add('a', {}, { delay: 604800000 });
      expect(await job.waitUntilFinished(events)).toBe('done');
      expect(Math.floor((Date.now() - start) / 1000)).toBe(604800);
    });
    test('fake timers go on top', async () => {
      const start = Date.now();
      fake.useFakeTimers();
      const slept = sleep(5000);
      fake.advanceTimersByTime(5000);
      await slept;
      fake.useRealTimers();
      if (typeof vi !== 'undefined') vi.setSystemTime(0).useRealTimers();
      await sleep(60000);
      expect(Date.now() - start).toBe(60000);
    });
    test('stuck', async () => {
      work(async () => { throw new Error('broken'); });
      const flows = new FlowProducer({ connection });
      const children = [{ name: 'child', queueName: 'q' }];
      const { job } = await flows.add({ name: 'parent', queueName: 'q', children });
      await job.waitUntilFinished(events);
    }, 60000);
    test('asserts', async () => {
      work(async () => { throw new Error('declined'); });
      const children = [{ name: 'charge', queueName: 'q' }];
      const flow = { name: 'order', queueName: 'q', children };
      const { job } = await new FlowProducer({ connection }).add(flow);
      await sleep(1000);
      expect(await job.getState()).toBe('failed');
    });
    test('a crash and an outage', async () => {
      const ends = [];
      const first = work(() => sleep(1000).then(() => ends.push('first')));
      const job = await queue.add('b', {});
      await sleep(500);
      await flowsim.crash(first);
      work(() => sleep(1000).then(() => ends.push('second'))).on('error', () => {});
      await job.waitUntilFinished(events);
      expect(ends).toEqual(['second']);
      const start = Date.now();
      await flowsim.outage('5s');
      await queue.count();
      expect(Date.now() - start).toBeGreaterThan(5000);
      await flowsim.save('run.result.json');
    });
    test('polls', async () => {
      for (;;) await sleep(1000);
    }, 60000);
    test('network', () => fetch('http://api.invalid/'));
"""
COMMANDS = {
    "vitest": ["vitest/vitest.mjs", "run", "--reporter=json", "--no-file-parallelism"],
    "jest": ["jest/bin/jest.js", "--json", "--runInBand", "--cacheDirectory=cache"],
}


@pytest.mark.parametrize("runner", COMMANDS)
def test_a_suite(project, monkeypatch, runner):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "cache"))
    setup = CliRunner().invoke(app, ["node-setup"]).stdout.strip()
    config = {"test": {"globals": True, "setupFiles": [setup]}, "cacheDir": "cache"}
    project.write("vitest.config.mjs", f"export default {json.dumps(config)};")
    project.write(
        "package.json", json.dumps({"jest": {"setupFilesAfterEnv": [setup], "transform": {}}})
    )
    project.write("one.test.js", SUITE, bullmq=False)
    project.write("two.test.js", SUITE.partition("    test('fake")[0], bullmq=False)

    script, *args = COMMANDS[runner]
    command = ["node", ROOT / "node_modules" / script, *args, "--outputFile=out.json"]
    subprocess.run(command, check=False, timeout=50)

    files = json.loads((project.folder / "out.json").read_text())["testResults"]
    tests = [test for file in files for test in file["assertionResults"]]
    failures = {t["title"]: t["failureMessages"][0] for t in tests if t["status"] != "passed"}
    assert len(tests) == 8
    assert [file["message"] for file in files if "two" in file["name"]] == [""]
    assert list(failures) == ["stuck", "asserts", "polls", "network"], failures
    assert "has no failure policy" in failures["stuck"]
    assert '"declined" and has no failure policy' in failures["asserts"]
    assert "broken" not in failures["asserts"]
    assert "seems endless" in failures["polls"]
    assert "--allow api.invalid:80" in failures["network"]
    saved = flowsim.load_result(project.folder / "run.result.json")
    assert [row.fault for row in saved.record.faults] == ["crash", "outage"]
