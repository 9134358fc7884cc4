"""Connects to a real Redis server, and explains its errors without showing the password."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from flowsim.errors import InputError

_SECONDS_TO_CONNECT = 3
_SECONDS_TO_REPLY = 600  # removing a large flow blocks a server for minutes
_REMEDY = "Use another server."
CLIENT_OPTIONS: dict[str, Any] = {"decode_responses": True, "protocol": 2}


@contextmanager
def explained(label: str, remedy: str = _REMEDY) -> Iterator[None]:
    """A server's trouble is not the simulated job's, so it stops the run."""
    try:
        yield
    except redis.AuthenticationError:
        raise InputError(f"{label} did not accept the password. Check the URL.") from None
    except (redis.ConnectionError, redis.TimeoutError) as error:
        raise InputError(f"cannot reach {label}: {error} Check that it is running.") from None
    except redis.RedisError as error:
        raise InputError(f"{label} refused a command: {error}. {remedy}") from None


def connect(url: str, remedy: str = _REMEDY) -> tuple[redis.Redis, str]:
    """A client of a single server that has answered, and a name for it without the password."""
    try:
        parts = urlsplit(url)
        # With a bare / ? or # in a password, part of it would pass for the host and be printed.
        if "@" in parts.path + parts.query + parts.fragment and parts.scheme != "unix":
            raise ValueError
        place = parts.path if parts.scheme == "unix" else f"{parts.hostname}:{parts.port or 6379}"
        if not (parts.path if parts.scheme == "unix" else parts.hostname):
            raise ValueError
        # A script must never run twice, so there are no retries.
        options = {**CLIENT_OPTIONS, "retry": Retry(NoBackoff(), 0)}
        options["socket_connect_timeout"] = _SECONDS_TO_CONNECT
        probe = redis.Redis.from_url(url, socket_timeout=_SECONDS_TO_CONNECT, **options)
        label = f"the Redis at {place}"
        with probe, explained(label, remedy):
            # Any user may send this, even one who may not PING.
            hello: Any = probe.execute_command("HELLO")  # type: ignore[no-untyped-call]
    except InputError:
        raise
    except (ValueError, TypeError):
        raise InputError(
            "that Redis URL is not valid. Write redis://USER:PASSWORD@HOST:PORT/DB or"
            " unix:///PATH, with special characters in the password percent-encoded."
        ) from None
    if (mode := hello[hello.index("mode") + 1]) != "standalone":
        raise InputError(f"{label} runs in {mode} mode. flowsim needs a single server.")
    return redis.Redis.from_url(url, socket_timeout=_SECONDS_TO_REPLY, **options), label
