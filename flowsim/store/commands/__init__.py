"""The Redis commands that BullMQ sends, in the forms that it uses, and a few that fakeredis lacks.

A function in capitals is the command of that name. Its arguments are raw strings, and its reply
has the shape that RESP2 gives it. Any other command or form in the catalog runs on fakeredis.
"""

from collections.abc import Callable
from typing import Any

from flowsim.store.catalog import CATALOG
from flowsim.store.commands import (
    floats,
    geo,
    hashes,
    keys,
    lists,
    scans,
    sets,
    sorted_sets,
    streams,
)

COMMANDS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (floats, geo, hashes, keys, lists, scans, sets, sorted_sets, streams)
    for name, function in vars(module).items()
    if name in CATALOG
}
