"""Converts between text and the store's own strings.

Redis and Lua hold bytes. Inside the store each byte is one character of a `str` (Latin-1), which
compares as Redis does and crosses into Lua quickly. Such a string is called raw.
"""


def to_raw(text: str) -> str:
    return text if text.isascii() else text.encode().decode("latin-1")


def to_text(raw: str) -> str:
    return raw if raw.isascii() else raw.encode("latin-1").decode(errors="replace")
