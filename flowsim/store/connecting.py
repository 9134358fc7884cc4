"""Connects to a real Redis server, and explains its errors without showing the password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from flowsim.support.errors import InputError

_SECONDS_TO_CONNECT = 3
_SECONDS_TO_REPLY = 600  # removing a large flow blocks a server for minutes
_SECONDS_TO_READ = 30
_REMEDY = "Use another server."
_CONNECTION_ADVICE = "Check that it is running, and that the URL has rediss:// if it uses TLS."
_CERTIFICATE_ADVICE = (
    "Add ?ssl_ca_certs=FILE to the URL to trust its issuer, and ssl_certfile and ssl_keyfile if it"
    " asks for your certificate."
)
CLIENT_OPTIONS: dict[str, Any] = {"decode_responses": True, "protocol": 2}


@contextmanager
def explained(label: str, remedy: str = _REMEDY) -> Iterator[None]:
    """Turns redis-py's errors into InputErrors, which stop the run instead of failing a job."""
    try:
        yield
    except redis.AuthenticationError:
        raise InputError(f"{label} did not accept the password. Check the URL.") from None
    except (redis.ConnectionError, redis.TimeoutError) as error:
        advice = _CERTIFICATE_ADVICE if "CERTIFICATE" in str(error) else _CONNECTION_ADVICE
        raise InputError(f"cannot reach {label}: {str(error).rstrip('.')}. {advice}") from None
    except (redis.RedisError, RedisClusterException) as error:
        raise InputError(f"{label} refused a command: {error}. {remedy}") from None


def connect(url: str, remedy: str = _REMEDY) -> tuple[redis.Redis, str]:
    """Connects to a single server. Returns the client, and a name for it without the password."""
    label, mode = _greet(url, remedy)
    if mode != "standalone":
        raise InputError(f"{label} runs in {mode} mode. flowsim needs a single server.")
    return redis.Redis.from_url(url, socket_timeout=_SECONDS_TO_REPLY, **_no_retries()), label


def connect_to_read(url: str, remedy: str) -> tuple[redis.Redis | redis.RedisCluster, str]:
    """Like `connect`, but the URL may also name any node of a Redis Cluster."""
    label, mode = _greet(url, remedy)
    if mode == "sentinel":
        raise InputError(f"{label} is a Sentinel. Give the URL of the primary that it watches.")
    options: dict[str, Any] = {
        **CLIENT_OPTIONS,
        "socket_connect_timeout": _SECONDS_TO_CONNECT,
        "socket_timeout": _SECONDS_TO_READ,
        "encoding_errors": "replace",  # other programs' keys and values need not be text
    }
    if mode != "cluster":
        return redis.Redis.from_url(url, **options), label
    with explained(label, remedy):
        return redis.RedisCluster.from_url(url, **options), label


def _no_retries() -> dict[str, Any]:
    """Client options that turn retries off, since a script must never run twice."""
    never = Retry(NoBackoff(), 0)
    return {**CLIENT_OPTIONS, "retry": never, "socket_connect_timeout": _SECONDS_TO_CONNECT}


def _greet(url: str, remedy: str) -> tuple[str, str]:
    """Sends HELLO. Returns the server's name for messages, and the mode that it runs in."""
    try:
        parts = urlsplit(url)
        # With a bare / ? or # in a password, part of it would pass for the host and be printed.
        if "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix":
            raise ValueError
        place = parts.path if parts.scheme == "unix" else f"{parts.hostname}:{parts.port or 6379}"
        if not (parts.path if parts.scheme == "unix" else parts.hostname):
            raise ValueError
        probe = redis.Redis.from_url(url, socket_timeout=_SECONDS_TO_CONNECT, **_no_retries())
        label = f"the Redis at {place}"
        with probe, explained(label, remedy):
            # Any user may send this, even one who may not PING.
            hello: Any = probe.execute_command("HELLO")  # type: ignore[no-untyped-call]
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError(
            "that Redis URL is not valid. Write redis://USER:PASSWORD@HOST:PORT/DB (rediss:// for"
            " TLS) or unix:///PATH, with special characters in the password percent-encoded."
        ) from None
    return label, hello[hello.index("mode") + 1]
