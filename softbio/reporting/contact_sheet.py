"""Draw a contact sheet for the manual review of pseudo-labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from softbio.imaging.read import read_image
from softbio.imaging.text import load_font

_COLUMN_COUNT = 12
_THUMBNAIL_WIDTH = 116
_THUMBNAIL_HEIGHT = 180
_GAP = 8
_CAPTION_HEIGHT = 36
_HEADING_HEIGHT = 36


def select_review_rows(probabilities: np.ndarray) -> dict[str, list[int]]:
    """Return row indices into ``probabilities``, in three disjoint groups.

    The groups are the most confident positives, the rows nearest 0.5 among the remainder, and the
    most confident negatives.
    """
    order, count = np.argsort(-probabilities).tolist(), min(_COLUMN_COUNT, len(probabilities) // 4)
    positives = [row for row in order[:count] if probabilities[row] >= 0.5]
    negatives = [row for row in order[::-1][:count] if probabilities[row] < 0.5]
    remaining = sorted(
        set(order) - {*positives, *negatives}, key=lambda row: abs(probabilities[row] - 0.5)
    )
    uncertain = sorted(remaining[: 2 * _COLUMN_COUNT], key=order.index)
    return {"Surest yes": positives, "Least sure": uncertain, "Surest no": negatives}


def draw_contact_sheet(title: str, files: Sequence[Path], probabilities: np.ndarray) -> Image.Image:
    """Draw a selection of ``files``, captioned with CSV row number, probability and file name."""
    sections = {name: rows for name, rows in select_review_rows(probabilities).items() if rows}
    column_stride, row_stride = _THUMBNAIL_WIDTH + _GAP, _THUMBNAIL_HEIGHT + _CAPTION_HEIGHT + _GAP
    heights = [
        _HEADING_HEIGHT + -(-len(rows) // _COLUMN_COUNT) * row_stride for rows in sections.values()
    ]
    sheet = Image.new(
        "RGB", (_COLUMN_COUNT * column_stride + _GAP, 2 * _HEADING_HEIGHT + sum(heights)), "white"
    )
    draw, top = ImageDraw.Draw(sheet), 2 * _HEADING_HEIGHT
    draw.text((_GAP, _GAP), title, "#111", load_font(22))
    instructions = "These are model-labelled. Write 1 or 0 in the row of any that is wrong."
    draw.text((_GAP, _HEADING_HEIGHT + _GAP), instructions, "#555", load_font(14))
    for (name, rows), height in zip(sections.items(), heights, strict=True):
        draw.text((_GAP, top + _GAP), name, "#111", load_font(17))
        for index, row in enumerate(rows):
            x, y = (
                _GAP + index % _COLUMN_COUNT * column_stride,
                top + _HEADING_HEIGHT + index // _COLUMN_COUNT * row_stride,
            )
            image = Image.fromarray(read_image(files[row]))
            sheet.paste(
                ImageOps.pad(image, (_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT), color="#eee"), (x, y)
            )
            # The header is row 1.
            caption = f"row {row + 2}: {probabilities[row]:.2f}\n{files[row].name[-16:]}"
            draw.text((x, y + _THUMBNAIL_HEIGHT + 3), caption, "#333", load_font(12))
        top += height
    return sheet
