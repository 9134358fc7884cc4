"""Finds the function definitions with which a Lua script opens.

BullMQ's scripts open with dozens, and making those afresh is a tenth of a call's time. They hold
no state unless the script assigns to one of their names, so they can be made once.
"""

import re
from collections.abc import Callable

# What follows a definition must begin a statement, or it could continue the definition's.
_PIECE = re.compile(
    r"""\s* (?: --\[\[ .*? \]\] | --(?!\[)[^\n]*\n
        | local\ (?P<alias>\w+)\ =\ redis\.call;?\n (?=\s*(?:--|local\b))
        | local\ (?:function\ (?P<name>\w+)|(?P<variable>\w+)\ =\ function\ ?)
          (?P<body>\( .*? \nend)\n (?=\s*(?:--|local\b|if\b|return\b)) )""",
    re.DOTALL | re.VERBOSE,
)
# The names that one statement assigns to, or that `function NAME` defines anew.
_ASSIGNMENT = re.compile(
    r"\b(?P<local>local\s+)?(?:(?P<names>\w+(?:\s*,\s*[\w.]+)*)\s*=(?!=)|function\s+(?P<name>\w+))"
)


def split_definitions(source: str, compiles: Callable[[str], bool]) -> tuple[str, str]:
    """The opening definitions and the rest. The first is empty if in doubt."""
    end, defined = 0, set()
    while piece := _PIECE.match(source, end):
        # It compiles inside brackets only if it is one function and nothing more.
        if piece["body"] and not compiles(f"_ = {{function{piece['body']}}}"):
            break
        defined.add(piece["alias"] or piece["name"] or piece["variable"])
        end = piece.end()
    for found in _ASSIGNMENT.finditer(source):
        assigned = re.findall(r"\w+", found["names"] or found["name"])
        if not found["local"] and defined.intersection(assigned):
            return "", source
    return source[:end], source[end:]
