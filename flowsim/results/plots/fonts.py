"""Makes labels show users' text as typed, in any script that an installed font has."""

from collections.abc import Iterable
from functools import cache

from matplotlib import font_manager
from matplotlib.text import Text


def as_typed(texts: Iterable[Text]) -> None:
    """Turn off mathematics between dollar signs, and add the fonts that the characters need."""
    texts = list(texts)
    usual = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    characters = set("".join(text.get_text() for text in texts)) - {"\n"}
    lacking = frozenset(c for c in characters if not usual.get_char_index(ord(c)))
    # The system is asked each time, since matplotlib's cached list misses fonts that were
    # installed after it was built.
    fallbacks = _families(lacking, frozenset(font_manager.findSystemFonts())) if lacking else []
    for text in texts:
        text.set(parse_math=False, usetex=False)
        if not lacking.isdisjoint(text.get_text()):
            text.set_fontfamily([*text.get_fontfamily(), *fallbacks])


@cache
def _families(characters: frozenset[str], paths: frozenset[str]) -> list[str]:
    """The names of fonts that together have as many of the characters as possible."""
    lacking, families = set(characters), []
    for path in sorted(paths, key=lambda path: ("Bold" in path, path)):
        try:
            font = font_manager.get_font(path)
        except (OSError, RuntimeError):  # a damaged file
            continue
        found = {c for c in lacking if font.get_char_index(ord(c))}
        if found and font.scalable:  # matplotlib cannot draw bitmap fonts, such as colour emoji
            if all(known.fname != path for known in font_manager.fontManager.ttflist):
                font_manager.fontManager.addfont(path)
            families.append(font.family_name)
            if not (lacking := lacking - found):
                break
    return families
