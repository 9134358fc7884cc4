"""Finds the function definitions with which a Lua script opens.

BullMQ's scripts open with dozens, and making them once instead of at each call saves about 8% of a
whole run. That is safe if they use none of the script's variables, and the script assigns to none
of their names. Patterns only propose the split, and Lua's compiler checks each function. Only
BullMQ's scripts are split, never an application's.
"""

import re
from collections.abc import Callable

# A comment, an alias of redis.call, a function, or a variable that is read from the arguments.
# Each must be followed by the start of a statement, or the next line could be a part of it.
_PIECE = re.compile(
    r"""\s* (?: --\[\[ .*? \]\] | --(?!\[)[^\n]*\n
        | local\ (?P<alias>\w+)\ =\ redis\.call;?\n (?=\s*(?:--|local\b))
        | local\ (?:function\ (?P<name>\w+)|(?P<assigned>\w+)\ =\ function\ ?)
          (?P<body>\( .*? \nend)\n (?=\s*(?:--|local\b|if\b|return\b))
        | (?P<statement>local\ (?P<variable>\w+)
            (?:\ =\ (?:\w+\[\d+\] | [\w.]+\(\w+\[\d+\]\)))? );?\n (?=\s*(?:--|local\b)) )""",
    re.DOTALL | re.VERBOSE,
)
# The names that one statement assigns to, or that `function NAME` defines anew.
_ASSIGNMENT = re.compile(
    r"\b(?P<local>local\s+)?(?:(?P<names>\w+(?:\s*,\s*[\w.]+)*)\s*=(?!=)|function\s+(?P<name>\w+))"
)
_MOST_DEFINITIONS = 55  # a Lua function can use only 60 variables from outside it


def split_definitions(source: str, stands_alone: Callable[[str, str], bool]) -> tuple[str, str]:
    """Splits a script into its opening definitions (none, if in doubt) and the rest.

    Variables that are read from the arguments above a definition go at the start of the rest. All
    else keeps its line number. `stands_alone(variables, body)` says whether a body is one whole
    function that uses none of these variables.
    """
    definitions, statements, end = "", "", 0
    defined, variables = set[str](), list[str]()
    while len(defined) < _MOST_DEFINITIONS and (piece := _PIECE.match(source, end)):
        if piece["statement"]:
            variables.append(piece["variable"])
            statements += f"{piece['statement']}; "
            definitions += piece[0].replace(piece["statement"], "").replace(";", "")
        else:
            name = piece["alias"] or piece["name"] or piece["assigned"]
            used = re.findall(r"\w+", statements)
            if name in used or (piece["alias"] and "redis" in variables):
                break
            if piece["body"] and not stands_alone(", ".join(variables), piece["body"]):
                break
            defined.add(name)
            definitions += piece[0]
        end = piece.end()
    for found in _ASSIGNMENT.finditer(source):
        assigned = re.findall(r"\w+", found["names"] or found["name"])
        if not found["local"] and defined.intersection(assigned):
            return "", source
    return definitions, statements + source[end:]
