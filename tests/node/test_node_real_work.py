"""Threads, programs and other real work beside the virtual clock, in Node."""

import socket
import threading
import time
from contextlib import closing

from helpers import job

ONE_JOB = {"flows": [job("a")]}
THREAD = """
    const thread = new (require('node:worker_threads').Worker)(`
      const { parentPort } = require('node:worker_threads');
      parentPort.on('message', (delay) => setTimeout(() => parentPort.postMessage(42), delay));
    `, { eval: true });
    const ask = (delay) => new Promise((done) => thread.once('message', done).postMessage(delay));
"""


def test_work_that_no_list_names_beats_a_virtual_timer(project):
    code = """
        const { promisify } = require('node:util');
        const [crypto, fs, zlib] = ['crypto', 'fs', 'zlib'].map((name) => require(name));
        const data = Buffer.alloc(2e6, 'abc');
        const kinds = {
          gzip: () => promisify(zlib.gzip)(data),
          brotli: () => promisify(zlib.brotliCompress)(data.subarray(0, 2e5)),
          stream: () => new Response(new Blob([data]).stream()
            .pipeThrough(new CompressionStream('gzip'))).arrayBuffer(),
          scrypt: () => promisify(crypto.scrypt)('a', 'b', 8),
          blob: async () => (await fs.openAsBlob(__filename)).text(),
          wasm: () => WebAssembly.compile(Buffer.from('0061736d01000000', 'hex')),
          dns: () => require('node:dns').promises.lookup('localhost'),
          output: () => require('node:child_process').spawn('echo').stdout.toArray(),
        };
        (async () => {
          for (const [name, work] of Object.entries(kinds)) {
            say(await Promise.race([work().then(() => 'done'), sleep(30000, name)]));
          }
          say(performance.now());
        })();
    """
    project.run(code)
    assert project.said() == [["done"]] * 8 + [[0]]


def test_a_thread_that_waits_holds_the_clock_to_real_time(project):
    code = """
        new Worker('q', async () => {
          let ticks = 0;
          const ticking = setInterval(() => ticks++, 100);
          const began = require('node:os').uptime();
          say(await ask(1200), ticks > 0, ticks / 10 <= require('node:os').uptime() - began + 1);
          clearInterval(ticking);
          await thread.terminate();
        }, { connection });
    """
    result = project.run(THREAD + code, ONE_JOB)
    assert (project.said(), result.outcome) == ([[42, True, True]], "completed")
    assert "slowed to real time by a worker thread, so it may not repeat" in str(result)


def test_no_job_is_called_stuck_while_a_quiet_thread_may_still_act(project):
    result = project.run(THREAD + "ask(0);", ONE_JOB)
    assert result.outcome == "unfinished"
    assert "a worker thread may still act" in result.stop_reason


def test_a_job_is_called_stuck_beside_a_thread_that_the_application_does_not_wait_for(project):
    assert project.run(THREAD + "ask(0).then(() => thread.unref());", ONE_JOB).outcome == "stuck"


def test_an_atomic_wait_times_out_on_the_virtual_clock(project):
    code = """
        new Worker('q', async () => {
          const shared = new Int32Array(new SharedArrayBuffer(4));
          say(await Atomics.waitAsync(shared, 0, 0, 3600000).value);
        }, { connection });
    """
    result = project.run(code, ONE_JOB)
    assert (project.said(), result.end_time // 1000) == ([["timed-out"]], 3600)


def test_a_file_watcher_does_not_hold_the_clock_for_ever(project):
    code = """
        const watcher = require('node:fs').watch('.');
        sleep(604800000).then(() => watcher.close());
    """
    result = project.run(code)
    assert [(row.time, row.result) for row in result.record.calls] == [(604_800_000, 0)]


def test_real_work_that_overlaps_is_said_to_race(project):
    code = """
        const run = require('node:util').promisify(require('node:child_process').execFile);
        run('true').then(() => run('true')).then(() => process.env.BOTH && [run('ls'), run('pwd')]);
    """
    assert project.run(code, bullmq=False).record.raced == []
    result = project.run(f"process.env.BOTH = 1; {code}", bullmq=False)
    assert result.record.raced == ["the program ls", "the program pwd"]


def test_a_reply_in_an_unknown_protocol_may_pause(project):
    def serve():
        with server.accept()[0] as connection:
            connection.recv(10)
            connection.sendall(b"half")
            time.sleep(0.8)
            connection.sendall(b" and half")

    with closing(socket.create_server(("127.0.0.1", 0))) as server:
        threading.Thread(target=serve).start()
        code = f"""
            new Worker('q', async () => {{
              const socket = require('node:net').connect({server.getsockname()[1]}, '127.0.0.1');
              socket.write('go');
              say(String(await Promise.race([socket.toArray(), sleep(30000, 'timed out')])));
            }}, {{ connection }});
        """
        result = project.run(code, ONE_JOB, allow=["127.0.0.1"])
    assert (project.said(), result.outcome) == ([["half, and half"]], "completed")


def test_all_clocks_agree(project):
    code = """
        const year = new Intl.DateTimeFormat('en', { year: 'numeric', timeZone: 'UTC' });
        const { randomUUIDv7 } = require('node:crypto');
        performance.mark('a');
        setTimeout(() => {
          say(year.format(), year.formatToParts()[0].value);
          say(performance.mark('b').startTime, performance.measure('since', 'a').duration);
          say(performance.timeOrigin + performance.now() - Date.now());
          say((globalThis.Temporal?.Now.instant().epochMilliseconds ?? Date.now()) - Date.now());
          const id = randomUUIDv7?.().replace('-', '').slice(0, 12);
          say(id ? parseInt(id, 16) - Date.now() : 0);
        }, 5000);
    """
    project.run(code, bullmq=False, start="2019-12-31T23:59:58")
    assert project.said() == [["2020", "2020"], [5000, 5000], [0], [0], [0]]


def test_reading_the_clock_for_each_of_many_rows_keeps_the_lock(project):
    code = """
        new Worker('q', async () => {
          for (let row = 0; row < 2e7; row++) Date.now();
        }, { connection, lockDuration: 5000 });
    """
    result = project.run(code, ONE_JOB)
    assert (result.outcome, len(result.errors)) == ("completed", 0)


def test_nothing_of_a_crashed_attempt_runs_whatever_it_waited_for(project):
    code = """
        const bell = new (require('node:events'))();
        const shared = sleep(10000).then(() => bell.emit('ring'));
        const builder = { then: (...handlers) => shared.then(...handlers) };
        new Worker('q', async (job) => {
          if (job.attemptsStarted > 1) return say('second attempt');
          bell.on('ring', () => say('listener'));
          setInterval(() => say('interval'), 6000);
          shared.then(() => say('then'));
          shared.finally(() => say('finally'));
          (async () => say('builder', await builder))();
          sleep(1); // the crash is here
          say('await', await shared);
        }, { connection });
    """
    crash = {"when": {"job": "a", "becomes": "before-wait"}, "job": "a", "call": "crashAttempt"}
    result = project.run(code, {**ONE_JOB, "actions": [crash]})
    assert (project.said(), result.outcome) == ([["second attempt"]], "completed")
