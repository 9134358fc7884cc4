"""Real I/O from users' code is refused or allowed, and never silent."""

import asyncio
import contextlib
import http.client
import http.server
import os
import socket
import socketserver
import subprocess
import threading
import time

import psutil
import pytest
import redis
from databases import free_port
from helpers import flowsim_command, times

import flowsim

TWO_JOBS = {
    "flows": [{"name": "j", "queueName": "q", "count": 2}],
    "workers": [{"queueName": "q", "opts": {"concurrency": 2}}],
}


class SlowHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(0.02)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"pong")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def port():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def run_as(kind, act, **options):
    """Call `act()` from one kind of users' code."""

    async def awaits(*_):
        return act()

    if kind == "application":
        return flowsim.run_app(awaits, **options)
    if kind == "thread":
        return flowsim.run_app(lambda: asyncio.to_thread(act), **options)
    if kind == "callback":
        with flowsim.Simulation(**options) as sim:
            sim.at(5, act)
            return sim.run()
    processor = awaits if kind == "async" else lambda job: act()
    return flowsim.run(TWO_JOBS, processors={"q": processor}, **options)


@pytest.mark.parametrize("kind", ["application", "plain", "async", "callback", "thread"])
@pytest.mark.parametrize("way", ["connect", "open", "datagram", "system", "popen"])
def test_real_io_is_refused_even_if_the_error_is_caught(kind, way, tmp_path):
    server = socket.create_server(("127.0.0.1", 0))
    address, file = server.getsockname(), tmp_path / "ran"
    early, datagrams = socket.create_connection(address), socket.socket(type=socket.SOCK_DGRAM)
    network = f"--allow localhost:{address[1]}"
    act, named = {
        "connect": (lambda: socket.create_connection(address), network),
        "open": (lambda: early.sendall(b"charge the card"), network),
        "datagram": (lambda: datagrams.sendto(b"jobs:1|c", address), network),
        "system": (lambda: os.system(f"touch {file}"), "--allow subprocess"),
        "popen": (lambda: subprocess.run(["touch", file], check=True), "--allow subprocess"),
    }[way]

    def quietly():
        with contextlib.suppress(Exception):
            act()

    with server, early, datagrams, server.accept()[0] as peer:
        with pytest.raises(flowsim.InputError, match=named) as refusal:
            run_as(kind, quietly)
        early.close()
        assert (peer.recv(100), file.exists()) == (b"", False)
    assert "test_outside.py:" in str(refusal.value)


@pytest.mark.parametrize("kind", ["application", "plain", "async"])
def test_an_allowed_blocking_call_takes_no_time(kind, port):
    seen = []

    def fetch():
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as client:
            client.request("GET", "/")
            seen.append((client.getresponse().read(), time.monotonic()))

    result = run_as(kind, fetch, allow=[f"127.0.0.1:{port}"])
    assert set(seen) == {(b"pong", 0)}
    assert f"localhost:{port}" in str(result.explain())


def test_the_clock_stands_still_for_an_allowed_asyncio_call(port):
    async def fetch(job):
        await asyncio.sleep(1)
        async with asyncio.timeout(0.001):
            reader, writer = await asyncio.open_connection("localhost", port)
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            reply = await reader.read()
            writer.close()
            await writer.wait_closed()
        await asyncio.sleep(1)
        return reply[-4:].decode()

    result = flowsim.run(TWO_JOBS, processors={"q": fetch}, allow=[f"localhost:{port}"])
    assert list(result.jobs.return_value) == ["pong"] * 2
    assert times(result, "completed") == [2000] * 2
    with pytest.raises(flowsim.InputError, match=f"localhost:{port}"):
        flowsim.run(TWO_JOBS, processors={"q": fetch}, allow=["subprocess"])


def test_an_allowed_subprocess_takes_no_time():
    result = run_as(
        "plain", lambda: subprocess.call(["sleep", "0.02"], timeout=5), allow=["subprocess"]
    )
    assert (list(result.jobs.return_value), result.end_time) == ([0, 0], 0)


def test_allow_sends_no_command_to_a_real_redis(port):
    with pytest.raises(flowsim.InputError, match="no command to a real one"):
        run_as("plain", redis.Redis(port=port).ping, allow=[f"127.0.0.1:{port}"])


@pytest.mark.parametrize("way", ["blocking", "write", "writelines"])
def test_another_client_sends_no_command_to_a_redis_on_an_allowed_host(way):
    command = [b"*1\r\n$8\r\n", b"FLUSHALL\r\n"]

    async def main():
        if way == "blocking":
            with socket.create_connection(server.getsockname()) as client:
                client.sendall(b"".join(command))
        _, writer = await asyncio.open_connection(*server.getsockname())
        writer.write(b"".join(command)) if way == "write" else writer.writelines(command)
        writer.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(flowsim.InputError, match="a real Redis"):
            flowsim.run_app(main, allow=["localhost"])
        with server.accept()[0] as peer:
            assert peer.recv(100) == b""


@pytest.mark.parametrize("options", [[], ["--allow", "localhost"]])
def test_a_file_reaches_no_real_redis_while_it_is_imported(options, redis_url, tmp_path):
    (tmp_path / "eager.py").write_text(
        "import asyncio, bullmq\n"
        "async def main():\n"
        f"    await bullmq.Queue('eager', {{'connection': {redis_url!r}}}).add('a', {{}})\n"
        "asyncio.run(main())\n"
    )
    ran = flowsim_command("run", f"{tmp_path}/eager.py:main", *options)
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, False)
    assert "while it is imported" in ran.stderr
    with redis.Redis.from_url(redis_url) as client:
        assert client.keys("bull:eager:*") == []


def test_a_bad_entry_in_allow_is_named():
    with pytest.raises(flowsim.InputError, match=r"allow\[0\]: .*HOST:PORT"):
        flowsim.Simulation(allow=["https://example.com"])


def test_httpx_can_be_allowed(port):
    """Its first request imports libraries that run a subprocess, which is not the user's I/O."""
    httpx = pytest.importorskip("httpx")

    async def fetch(job):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            return (await client.get(f"http://127.0.0.1:{port}/")).text

    result = flowsim.run(TWO_JOBS, processors={"q": fetch}, allow=[f"localhost:{port}"])
    assert (list(result.jobs.return_value), result.end_time) == (["pong"] * 2, 0)


@pytest.fixture(scope="module")
def pausing_port():
    """A server that answers each line with "a", "b" and a newline, pausing between them."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline():
                for piece in (b"a", b"b", b"\n"):
                    time.sleep(0.02)
                    self.wfile.write(piece)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


class Pieces(asyncio.Protocol):
    def __init__(self):
        self.queue = asyncio.Queue()

    def data_received(self, data):
        self.queue.put_nowait(data)


async def with_a_protocol(port):
    transport, pieces = await asyncio.get_running_loop().create_connection(
        Pieces, "localhost", port
    )
    transport.write(b"\n")
    reply = b""
    while not reply.endswith(b"\n"):
        reply += await pieces.queue.get()
    return reply


async def with_a_reading_task(port):
    reader, writer = await asyncio.open_connection("localhost", port)
    reading = asyncio.create_task(reader.readline())
    with contextlib.closing(writer):
        writer.write(b"\n")
        return await reading


async def with_a_sleep_in_the_reply(port):
    reader, writer = await asyncio.open_connection("localhost", port)
    with contextlib.closing(writer):
        writer.write(b"\n")
        first = await reader.read(1)
        await asyncio.sleep(1)
        return first + await asyncio.wait_for(reader.readline(), 5)


async def with_a_bare_socket(port):
    loop, reply = asyncio.get_running_loop(), b""
    with socket.socket() as sock:
        sock.setblocking(False)
        await loop.sock_connect(sock, ("127.0.0.1", port))
        await loop.sock_sendall(sock, b"\n")
        while not reply.endswith(b"\n"):
            reply += await loop.sock_recv(sock, 9)
    return reply


async def with_a_spin(port):
    asking = asyncio.create_task(with_a_reading_task(port))
    while not asking.done():
        await asyncio.sleep(0)
    return asking.result()


async def with_a_subprocess(_port):
    script = "printf a; sleep 0.02; echo b"
    child = await asyncio.create_subprocess_shell(script, stdout=subprocess.PIPE)
    return (await child.communicate())[0]


async def with_a_polled_subprocess(_port):
    with subprocess.Popen("sleep 0.05; echo ab", shell=True, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            await asyncio.sleep(1)
        return child.stdout.read()


@pytest.mark.parametrize(
    "ask",
    [
        *(with_a_protocol, with_a_reading_task, with_a_sleep_in_the_reply, with_a_bare_socket),
        *(with_a_spin, with_a_subprocess, with_a_polled_subprocess),
    ],
)
def test_real_work_of_any_shape_beats_a_virtual_timeout(ask, pausing_port):
    async def main():
        async with asyncio.timeout(10):
            reply = await ask(pausing_port)
        await asyncio.sleep(86_400)
        return reply

    assert flowsim.run_app(main, allow=["localhost", "subprocess"]).returned == b"ab\n"


def test_a_crash_kills_its_subprocess():
    children = []

    async def process(job):
        children.append(await asyncio.create_subprocess_exec("sleep", "60"))
        await children[0].wait()

    workers = [{**TWO_JOBS["workers"][0], "name": "w"}]
    scenario = {
        **TWO_JOBS,
        "workers": workers,
        "actions": [{"at": 10, "worker": "w", "call": "crash"}],
    }
    flowsim.run(scenario, processors={"q": process}, allow=["subprocess"])
    assert [psutil.pid_exists(child.pid) for child in children] == [False, False]


@pytest.mark.parametrize("server_on", ["the loop", "a thread"])
@pytest.mark.parametrize("client_on", ["the loop", "a thread"])
def test_an_application_serves_itself_in_virtual_time(server_on, client_on):
    """The restart comes in the middle of a request, and the new life listens on the same port."""
    address = "127.0.0.1", free_port()

    async def answer(reader, writer):
        line = await reader.readline()
        await asyncio.sleep(60)
        writer.write(line.upper())
        writer.close()

    class Answer(socketserver.StreamRequestHandler):
        def handle(self):
            line = self.rfile.readline()
            time.sleep(60)
            self.wfile.write(line.upper())

    class Server(socketserver.TCPServer):
        allow_reuse_address = True

    def ask():
        with socket.create_connection(address, timeout=61) as client:
            client.sendall(b"hello\n")
            return client.recv(100)

    async def main():
        if server_on == "the loop":
            await asyncio.start_server(answer, *address)
        else:
            threading.Thread(target=Server(address, Answer).serve_forever, daemon=True).start()
        if client_on == "a thread":
            return await asyncio.to_thread(ask), time.monotonic()
        reader, writer = await asyncio.open_connection(*address)
        with contextlib.closing(writer):
            writer.write(b"hello\n")
            return await reader.readline(), time.monotonic()

    restart = {"at": "30s", "worker": "(application)", "call": "restart"}
    result = flowsim.run_app(main, {"actions": [restart]})
    assert (result.returned, result.record.slowed_by) == ((b"HELLO\n", 90), [])
    socket.create_server(address).close()
