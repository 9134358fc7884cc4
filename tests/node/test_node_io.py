"""What a Node application can reach. Every real server here is one that the test has started."""

import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest
from helpers import ROOT
from node_helpers import START

import flowsim


@pytest.fixture
def slow_http():
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "4")
            self.end_headers()
            for part in (b"ab", b"cd"):
                time.sleep(0.05)
                self.wfile.write(part)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_redis_client_reaches_a_real_server(project, listener):
    port = listener.port
    code = f"""
        const [host, port, password] = ['127.0.0.1', {port}, 'secret'];
        (async () => {{
          for (const Redis of [require('ioredis5'), require('ioredis')]) {{
            for (const tls of [undefined, {{}}]) {{
              const client = new Redis({{ host, port, password, tls }});
              say(await client.incr('n'));
              await client.quit();
            }}
          }}
          for (const scheme of ['redis', 'rediss']) {{
            const url = `${{scheme}}://user:${{password}}@${{host}}:${{port}}`;
            const client = require('redis').createClient({{ url }});
            await client.connect();
            say(await client.incr('n'));
            await client.close();
          }}
        }})();
    """
    result = project.run(code, bullmq=False, allow=[f"127.0.0.1:{port}"])
    assert project.said() == [[n] for n in range(1, 7)]
    assert result.record.calls[0].result == 0
    assert listener.received() is None


def test_a_bundled_application(project, listener):
    code = f"""
        const {{ Queue, Worker }} = require('bullmq5');
        const connection = {{ host: '127.0.0.1', port: {listener.port} }};
        new Worker('q', async () => {{ throw new Error('no'); }}, {{ connection }});
        new Queue('q', {{ connection }}).add('a', {{}}, {{ attempts: 2, backoff: 604800000 }});
    """
    project.write("source.js", code, bullmq=False)
    esbuild = [ROOT / "node_modules/.bin/esbuild", "--bundle", "--minify", "--platform=node"]
    subprocess.run([*esbuild, "source.js", "--outfile=bundle.js", "--log-level=error"], check=True)
    result = flowsim.run("bundle.js", progress=False)
    assert (result.outcome, result.end_time // 1000) == ("failed", 604_800)
    assert len(result.errors) == 2
    assert result.record.scripts.startswith("bullmq 5.")
    assert listener.received() is None


@pytest.mark.parametrize(
    "code",
    [
        "fetch('http://127.0.0.1:PORT').catch(() => {});",
        "require('node:https').get('https://127.0.0.1:PORT').on('error', () => {});",
        "require('node:net').connect(PORT, '127.0.0.1');",
        "require('node:dgram').createSocket('udp4').send('x', PORT, '127.0.0.1');",
    ],
    ids=["fetch", "https", "waits for a greeting", "datagram"],
)
def test_other_network_io_is_refused(project, listener, code):
    port = listener.port
    with pytest.raises(flowsim.InputError, match=f"--allow 127.0.0.1:{port}"):
        project.run(code.replace("PORT", str(port)), bullmq=False)
    assert listener.received() is None


def test_an_unknown_redis_client_on_an_allowed_host_gets_the_simulated_redis(project, listener):
    code = rf"""
        const socket = require('node:net').connect({listener.port}, '127.0.0.1');
        socket.on('data', (reply) => say(String(reply)) || socket.end());
        socket.write('*1\r\n$4\r\nPING\r\n');
    """
    project.run(code, bullmq=False, allow=["127.0.0.1"])
    assert project.said() == [["+PONG\r\n"]]
    assert not listener.received()


def test_a_process_outside_the_run_reaches_no_redis(project, listener):
    port = listener.port
    project.write("child.js", f"new (require('ioredis'))({port}, '127.0.0.1');", bullmq=False)
    with pytest.raises(flowsim.InputError, match=f"Redis at 127.0.0.1:{port}"):
        project.run("require('node:child_process').exec('node child.js', () => {});", bullmq=False)
    assert listener.received() is None


def test_time_stands_still_for_an_allowed_call(project, slow_http):
    code = f"""
        const ticking = setInterval(() => {{}}, 1);
        const http = require('node:http');
        const get = () => new Promise((done) => http.get('http://{slow_http}', done));
        (async () => {{
          for (const _ of [1, 2]) {{
            say(await (await fetch('http://{slow_http}')).text(), Date.now() - START);
            say((await (await get()).toArray()).join(''), Date.now() - START);
          }}
          process.exit();
        }})();
    """
    result = project.run(code, bullmq=False, allow=[slow_http], start=START)
    assert project.said() == [["abcd", 0]] * 4
    assert result.record.outside == [slow_http.replace("127.0.0.1", "localhost")]


def test_one_process_can_call_the_server_of_another(project, listener):
    port = listener.port  # taken, so the server cannot be a real one
    api = f"""
        require('node:http').createServer((request, response) => {{
          setTimeout(() => response.end(request.url), 60000);
        }}).listen({port});
    """
    client = f"""
        fetch('http://127.0.0.1:{port}/x')
          .then((response) => response.text())
          .then((text) => say(text, Date.now() - START));
    """
    commands = [
        project.write("api.js", api, bullmq=False),
        project.write("c.js", client, bullmq=False),
    ]
    flowsim.run({}, node=commands, start=START, progress=False)
    assert project.said() == [["/x", 60_001]]


def test_no_process_outlives_a_killed_flowsim(project):
    code = """
        require('node:child_process').spawn('sleep', ['100'], { detached: true });
        say('spinning');
        for (;;);
    """
    command = [sys.executable, "-m", "flowsim", "run", project.write("app.js", code, bullmq=False)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as flowsim_process:
        first_line = flowsim_process.stdout.readline()
        descendants = psutil.Process(flowsim_process.pid).children(recursive=True)
        programs = {process.cmdline()[0] for process in descendants}
        flowsim_process.kill()
    assert b"spinning" in first_line
    assert {"node", "sleep"} <= programs
    _, left = psutil.wait_procs(descendants, timeout=2)
    assert [p for p in left if p.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    "arguments",
    [
        "Redis.Cluster([{ host: 'a.invalid' }])",
        "Redis({ sentinels: [{ host: 'a.invalid' }], name: 'm' })",
    ],
    ids=["cluster", "sentinel"],
)
def test_several_servers_are_refused(project, arguments):
    with pytest.raises(flowsim.InputError, match="Cluster or Sentinel"):
        project.run(f"const Redis = require('ioredis'); new {arguments};", bullmq=False)


def test_a_socket_that_reads_into_its_own_buffer(project):
    code = """
        const net = require('node:net');
        net.createServer((socket) => socket.end('hello')).listen(3000).unref();
        const callback = (size, buffer) => say(buffer.toString('utf8', 0, size));
        net.connect({ port: 3000, onread: { buffer: Buffer.alloc(3), callback } });
    """
    project.run(code, bullmq=False)
    assert project.said() == [["hel"], ["lo"]]
