"""Searches of Python processors that call a real HTTP server, whose replies come in pieces."""

import asyncio
import http.server
import threading
import time
import urllib.request

import aiohttp
import httpx
import pytest
from helpers import job

import flowsim

BODY = b"paid"


class Provider(http.server.ThreadingHTTPServer):
    charges = 0
    marker = None  # a file, since a search resets variables between its runs

    def handle_error(self, *_request):
        """A crashed client hangs up in the middle of a reply."""


class Charge(http.server.BaseHTTPRequestHandler):
    """Takes `/charge`, or `/charge-once` which is safe to repeat. Every other reply is split."""

    disable_nagle_algorithm = True

    def do_GET(self):
        provider = self.server
        is_split = not provider.marker.exists()
        provider.marker.touch() if is_split else provider.marker.unlink()
        provider.charges = 1 if self.path == "/charge-once" else provider.charges + 1
        pieces = [b"HTTP/1.0 200 OK\r\n", b"Content-Length: 4\r\n\r\n", BODY[:2], BODY[2:]]
        for piece in pieces if is_split else [b"".join(pieces)]:
            self.wfile.write(piece)
            time.sleep(0.005)


@pytest.fixture
def provider(tmp_path):
    with Provider(("127.0.0.1", 0), Charge) as server:
        server.marker = tmp_path / "split"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def processor(client, port, path):
    url = f"http://127.0.0.1:{port}{path}"

    def with_urllib(job):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            assert reply.read() == BODY

    async def with_aiohttp(job):
        async with aiohttp.ClientSession() as session, session.get(url) as reply:
            assert await reply.read() == BODY

    async def with_httpx(job):
        async with httpx.AsyncClient(trust_env=False, verify=False) as session:
            assert (await session.get(url)).content == BODY

    async def with_streams(job):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        await reader.readuntil(BODY)
        writer.close()

    return locals()[f"with_{client}"]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a victim never closes its client
@pytest.mark.parametrize("path", ["/charge", "/charge-once"])
@pytest.mark.parametrize("client", ["urllib", "aiohttp", "httpx", "streams"])
@pytest.mark.slow
def test_the_pieces_of_a_reply_do_not_change_the_verdict(provider, client, path):
    def charged_once(_result):
        charges, provider.charges = provider.charges, 0
        return charges == 1

    found = flowsim.explore(
        {"flows": [job("t")], "workers": [{"queueName": "q"}]},
        charged_once,
        processors={"q": processor(client, provider.server_port, path)},
        allow=[f"127.0.0.1:{provider.server_port}"],
        vary=["crashes"],
        max_faults=1,
    )
    assert (bool(found), found.errors) == (path == "/charge", [])
