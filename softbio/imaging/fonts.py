"""Find installed fonts for the characters that Matplotlib's own font lacks."""

from contextlib import suppress
from functools import lru_cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT_FAMILY = "DejaVu Sans"


def find_font_families(text: str) -> list[str]:
    """Return the default family, then installed ones that cover the rest of ``text``."""
    default_font = font_manager.get_font(font_manager.findfont(_DEFAULT_FAMILY))
    missing = {ord(character) for character in text if character.isprintable()}
    missing -= default_font.get_charmap().keys()
    return [_DEFAULT_FAMILY, *_register_fallback_fonts(frozenset(missing))]


@lru_cache
def _register_fallback_fonts(code_points: frozenset[int]) -> tuple[str, ...]:
    """Return the families of system fonts that have ``code_points``, and register them.

    The files are searched directly, since Matplotlib's font list omits fonts installed after it.
    """
    missing, families = set(code_points), []
    for path in sorted(font_manager.findSystemFonts()) if missing else ():
        with suppress(OSError, RuntimeError):  # An unreadable font, or one without outlines.
            font = FT2Font(path)
            if covered := missing & font.get_charmap().keys():
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= covered
        if not missing:
            break
    return tuple(families)
