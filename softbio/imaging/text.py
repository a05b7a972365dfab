"""The font of figures and contact sheets."""

from functools import cache
from importlib.resources import files

from PIL import ImageFont


@cache
def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Load DejaVu Sans, which unlike Pillow's own font has accents, Greek and Cyrillic."""
    return ImageFont.truetype(str(files("matplotlib") / "mpl-data/fonts/ttf/DejaVuSans.ttf"), size)
