"""Python's `sqlite3` in a run: its statements are effects, and a crash rolls them back."""

import gc
import re
import sys
from functools import cache, partial
from typing import Any

from flowsim.patching.blocking import sleep
from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.owners import current_owner
from flowsim.support.patches import Patches, unpatched
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_MS_BETWEEN_TRIES = 10
_READ = re.compile(r"\s*(SELECT|PRAGMA|BEGIN|ROLLBACK)\b", re.IGNORECASE)


def _sqlite() -> Any:
    return sys.modules["_sqlite3"]


def _connect(loop: VirtualLoop, *args: Any, **options: Any) -> Any:
    """A crashed worker's connection holds its locks until the garbage collector finds it."""
    owner = current_owner()
    loop.holdings.borrowed(owner, owner, partial(loop.call_soon, gc.collect))
    with unpatched():
        return _sqlite().connect(*args, **options)


def _on_a_cursor(name: str, _loop: VirtualLoop, connection: Any, /, *args: Any) -> Any:
    """A connection's shortcut for a cursor's method. In C it may or may not reach that patch."""
    return getattr(_sqlite().Connection.cursor(connection), name)(*args)


def _leave(_loop: VirtualLoop, leave: Any, connection: Any, /, *exception: Any) -> Any:
    """Ends a `with` block. In C its commit would not reach the patch."""
    if exception[0] is None:
        try:
            _sqlite().Connection.commit(connection)
        except BaseException as error:
            leave(connection, type(error), error, error.__traceback__)
            raise
    return leave(connection, *exception)


def _execute(loop: VirtualLoop, method: Any, target: Any, /, *args: Any) -> Any:
    """Runs a statement or a commit, and reports the moments before and after it."""
    connection = target.connection if isinstance(target, _sqlite().Cursor) else target
    is_read = _READ.match(str(args[0])) if args else not connection.in_transaction
    kind = "read" if is_read and method.__name__ != "executescript" else "write"
    loop.outside.report(BEFORE_WAIT, kind, medium="file")
    result = _once_unlocked(loop, connection, method, target, *args)
    # A connection that outlives its worker here would have died with a real process.
    if connection.in_transaction:
        loop.holdings.borrowed(connection, current_owner(), partial(_roll_back, connection))
    else:
        loop.holdings.returned(connection)
    loop.outside.report(AFTER_WAIT, kind, medium="file")
    return result


def _roll_back(connection: Any) -> None:
    base = _sqlite().Connection
    try:
        base.rollback(connection)
    except _sqlite().ProgrammingError:
        # It is closed, or only the dead thread could use it. Any thread may open it anew, which
        # closes its file.
        base.__init__(connection, ":memory:")
        base.close(connection)


def _once_unlocked(loop: VirtualLoop, connection: Any, method: Any, target: Any, *args: Any) -> Any:
    """Waits for a locked database in virtual time, since a sleeping fiber may hold the lock."""
    work, sqlite = loop.work, _sqlite()
    can_be_repeated = method.__name__ != "executescript"
    if not (can_be_repeated and work.threads.fibers and work.plain_calls.can_wait):
        return method(target, *args)
    if method.__name__ == "executemany":
        args = (*args[:1], *map(list, args[1:]))  # so that a second try has the same rows
    timeout, waited = _busy_timeout(connection), 0
    while True:
        _busy_timeout(connection, "= 0")
        try:
            return method(target, *args)
        except sqlite.OperationalError as error:
            if getattr(error, "sqlite_errorcode", 0) != sqlite.SQLITE_BUSY or waited >= timeout:
                raise
        finally:
            if not _busy_timeout(connection):  # unless the statement has set it
                _busy_timeout(connection, f"= {timeout}")
        sleep(work, _MS_BETWEEN_TRIES / 1000)
        waited += _MS_BETWEEN_TRIES


def _busy_timeout(connection: Any, assignment: str = "") -> int:
    with unpatched():
        cursor = _sqlite().Cursor(connection)
        return int(cursor.execute(f"PRAGMA busy_timeout {assignment}").fetchone()[0])


@cache
def sqlite_patches() -> Patches[VirtualLoop]:
    patches, sqlite = Patches[VirtualLoop](), _sqlite()
    patches.builtin(sqlite.connect, _connect)
    patches.around(sqlite.Connection, "commit", _execute)
    patches.around(sqlite.Connection, "__exit__", _leave)
    for name in ("execute", "executemany", "executescript"):
        patches.attribute(sqlite.Connection, name, partial(_on_a_cursor, name))
        patches.around(sqlite.Cursor, name, _execute)
    return patches
