"""One simulation's link to its engine, and each queue's view of that link."""

from collections import Counter
from collections.abc import Callable, Sequence

from flowsim.client.scripts import KEYS, installed_scripts
from flowsim.client.tracker import Tracker
from flowsim.engine.base import Argument, Engine, RedisError, Reply
from flowsim.errors import BullMQError

DEFAULT_PREFIX = "bull"

# 2010-01-01: far enough back that a timestamp from the real clock can be told apart.
EPOCH = 1_262_304_000_000

_SCRIPTS_PER_PULSE = 1024


class Connection:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.scripts = installed_scripts()
        self.tracker = Tracker(engine)
        self.queues: dict[tuple[str, str], Backend] = {}
        self.generated_ids: Counter[str] = Counter()
        self.scripts_run = 0
        self.pulse: Callable[[], None] | None = None  # called now and then, to show progress
        self.set_time(0)

    def set_time(self, time: int) -> None:
        self.time = time
        self.epoch_ms = EPOCH + time
        self.timestamp = str(self.epoch_ms)
        self.engine.set_time(self.epoch_ms)

    def backend(self, name: str, prefix: str = DEFAULT_PREFIX) -> "Backend":
        if (prefix, name) not in self.queues:
            self.queues[prefix, name] = Backend(self, prefix, name)
        return self.queues[prefix, name]


class Backend:
    """Calls scripts and commands with one queue's keys."""

    def __init__(self, connection: Connection, prefix: str, name: str) -> None:
        self.connection = connection
        self.prefix = prefix
        self.name = name
        self.qualified_name = f"{prefix}:{name}"
        self.base = f"{prefix}:{name}:"
        self.trace = connection.tracker.follow(prefix, name)
        self.limits_changed_at = -1
        self.on_lock_extended: Callable[[str, int], None] | None = None
        self._layouts: dict[tuple[str, str], tuple[list[str], list[tuple[int, str, str]]]] = {}

    def run(self, script: str, args: Sequence[Argument], job: str = "", state: str = "") -> Reply:
        """Run a script. `job` and `state` fill in the keys that `scripts.KEYS` leaves open."""
        keys, job_keys = self._layouts.get((script, state)) or self._lay_out(script, state)
        for index, before, after in job_keys:
            keys[index] = before + job + after
        connection = self.connection
        connection.scripts_run += 1
        if not connection.scripts_run % _SCRIPTS_PER_PULSE and connection.pulse:
            connection.pulse()
        try:
            return connection.engine.run(connection.scripts[script], keys, args)
        except RedisError as error:
            raise BullMQError(f"{error} ({script})") from None
        finally:
            # A script that fails keeps the writes that it has made.
            connection.tracker.absorb(connection.time, script)

    def command(self, name: str, key: str, *args: str | int) -> Reply:
        """Send a command for the key with this name in the queue."""
        return self.connection.engine.command(name, self.base + key, *args)

    def change_limits(self, name: str, key: str, *args: str | int) -> Reply:
        """Send a command that may let jobs start, which workers find out only by polling."""
        self.limits_changed()
        return self.command(name, key, *args)

    def limits_changed(self) -> None:
        self.limits_changed_at = self.connection.time
        self.trace.changed()

    def _lay_out(self, script: str, state: str) -> tuple[list[str], list[tuple[int, str, str]]]:
        names = KEYS[script].format(base="\0", state=state, job="{job}").split()
        keys = [self.base + name.strip("\0") for name in names]
        parts = [(index, *name.partition("{job}")) for index, name in enumerate(names)]
        job_keys = [(index, self.base + head, tail) for index, head, job, tail in parts if job]
        self._layouts[script, state] = keys, job_keys
        return keys, job_keys
