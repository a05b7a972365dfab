"""The person boxes in a label file, in the column layouts of common annotation tools."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from softbio.data.sheet import Sheet, is_missing_value, parse_number
from softbio.errors import DataError
from softbio.imaging.read import read_image_size
from softbio.known_attributes import normalise_name

BOX_HINT = "If they are a box, name them x0, y0, x1, y1 or x, y, width, height."

#: Two corners, the top left corner and a size, or the centre and a size.
type Layout = Literal["xyxy", "xywh", "cxcywh"]

# MOTChallenge counts pixels from 1.
_MOT_KEYS = "bbleft bbtop bbwidth bbheight"
_LAYOUT_BY_KEYS: dict[str, Layout] = {
    "x0 y0 x1 y1": "xyxy",
    "x1 y1 x2 y2": "xyxy",
    "xmin ymin xmax ymax": "xyxy",
    "left top right bottom": "xyxy",
    "xtl ytl xbr ybr": "xyxy",
    _MOT_KEYS: "xywh",
    "bboxx bboxy bboxwidth bboxheight": "xywh",
    "bboxx bboxy bboxw bboxh": "xywh",
    **{
        f"{position} {size}": "xywh"
        for position in ("x y", "left top", "xmin ymin")
        for size in ("w h", "width height")
    },
    **{
        f"{position} {size}": "cxcywh"
        for position in ("xcenter ycenter", "xcentre ycentre", "centerx centery", "cx cy", "xc yc")
        for size in ("w h", "width height")
    },
    # COCO's list of four numbers in one cell.
    "bbox": "xywh",
}
_UNIT_PATTERN = re.compile(r"(px|pixels|percent|pct)$")
# Boxes within 100 x 100 are suspected to be percentages in images larger than this, in pixels.
_MIN_SUSPECT_SIDE = 150
# An exporter's rounding or an annotator's overshoot may exceed the image by this factor.
_EDGE_TOLERANCE = 1.05
# A box is outside its image if less than this fraction of it, or this many pixels, is inside.
_MIN_VISIBLE_FRACTION = 0.2
_MIN_VISIBLE_SIDE = 4
# The assumed size of a missing or unreadable image, whose rows are reported and not scored.
_FALLBACK_SIZE = (1000, 1000)


class BoxColumns(NamedTuple):
    #: The column names, as written in the file.
    names: list[str]
    #: The entry of ``_LAYOUT_BY_KEYS`` that they match.
    keys: str


class SheetBoxes(NamedTuple):
    columns: list[str]
    #: N x 4 corners in pixels, or NaN for a row without a box.
    corners: np.ndarray
    #: The rows whose box is mostly outside its image.
    outside_mask: np.ndarray
    notes: list[str]


def find_box_columns(sheet: Sheet) -> BoxColumns | None:
    """Return the box columns of ``sheet``. Their names may end with a unit."""
    name_by_key = {_UNIT_PATTERN.sub("", normalise_name(name)): name for name in sheet.columns}
    for keys in _LAYOUT_BY_KEYS:
        if all(key in name_by_key for key in keys.split()):
            return BoxColumns([name_by_key[key] for key in keys.split()], keys)
    return None


def read_boxes(sheet: Sheet, paths: Sequence[Path | None]) -> SheetBoxes:
    """Read each row's box in pixels of its image in ``paths``.

    Raises:
        DataError: A box is malformed, the unit is ambiguous, or every box is outside its image.
    """
    if not (columns := find_box_columns(sheet)):
        return SheetBoxes([], np.full((len(paths), 4), np.nan), np.zeros(len(paths), bool), [])
    corners = _parse_corners(sheet, columns)
    box_mask, read_size = np.isfinite(corners).all(1), cache(read_image_size)
    header_sizes = [
        read_size(path) if path and has_box else None
        for path, has_box in zip(paths, box_mask, strict=True)
    ]
    readable_mask = np.array([size is not None for size in header_sizes])
    sizes = np.array([size or _FALLBACK_SIZE for size in header_sizes])
    notes = []
    if columns.keys == "bbox" and box_mask.any():
        notes.append(f"The column {columns.names[0]} is read as COCO's x, y, width, height.")
    if full_scale := _estimate_full_scale(sheet, columns, corners[box_mask], sizes[readable_mask]):
        corners *= np.tile(sizes, 2) / full_scale
    elif columns.keys == _MOT_KEYS:
        corners -= 1
    visible_sizes = (np.minimum(corners[:, 2:], sizes) - corners[:, :2].clip(0)).clip(0)
    areas = (corners[:, 2:] - corners[:, :2]).prod(1)
    outside_mask = readable_mask & (
        (visible_sizes.prod(1) < _MIN_VISIBLE_FRACTION * areas)
        | (visible_sizes.min(1) < _MIN_VISIBLE_SIDE)
    )
    if outside_mask.any():
        row = int(outside_mask.argmax())
        example = (
            f"row {sheet.row_numbers[row]}, which has {visible_sizes[row, 0]:.0f} x "
            f"{visible_sizes[row, 1]:.0f} pixels inside a {sizes[row, 0]} x {sizes[row, 1]} image"
        )
        if outside_mask.sum() == len(paths):
            raise DataError(
                f"Every box of {sheet.path} is too small or mostly outside its image, such as "
                f"{example}. Give pixels of the upright image."
            )
        notes.append(
            "Boxes that are too small or mostly outside their image are not scored: "
            f"{outside_mask.sum():,}, such as {example}."
        )
    return SheetBoxes(columns.names, corners, outside_mask, notes)


def _parse_corners(sheet: Sheet, columns: BoxColumns) -> np.ndarray:
    """Return N x 4 corners in the file's own unit."""
    hint = "Give four numbers for a box with a positive size, or no box at all."
    if columns.keys == "bbox":
        corners = np.array(sheet.parse_column(columns.names[0], _parse_number_list, hint))
    else:
        corners = np.column_stack(
            [sheet.parse_optional_column(name, _parse_coordinate, hint) for name in columns.names]
        )
    empty_mask, layout = np.isnan(corners).all(1), _LAYOUT_BY_KEYS[columns.keys]
    if layout == "cxcywh":
        corners[:, :2] -= corners[:, 2:] / 2
    if layout != "xyxy":
        corners[:, 2:] += corners[:, :2]
    if (invalid_mask := ~empty_mask & ~(corners[:, 2:] > corners[:, :2]).all(1)).any():
        location = sheet.format_location(int(invalid_mask.argmax()), columns.names[0])
        raise DataError(f"{location} starts no box of {' '.join(columns.names)}. {hint}")
    return corners


def _parse_coordinate(text: str) -> float:
    return parse_number(text, "px|%")


def _parse_number_list(cell: str) -> list[float]:
    if is_missing_value(text := cell.strip("[]() \n")):
        return [np.nan] * 4
    x, y, width, height = map(_parse_coordinate, re.split(r"[,;\s]+", text))
    return [x, y, width, height]


def _estimate_full_scale(
    sheet: Sheet, columns: BoxColumns, corners: np.ndarray, sizes: np.ndarray
) -> int | None:
    """Return the coordinate of an image's far edge: 1 or 100, or None if the unit is pixels."""
    name = columns.names[0]
    unit_text = " ".join([name, *sheet.columns[name]]).casefold()
    if re.search("%|percent|pct", unit_text):
        return 100
    if re.search("px|pixels", unit_text):
        return None
    if not corners.size or corners.max() > 100 * _EDGE_TOLERANCE:
        return None
    if corners.max() <= _EDGE_TOLERANCE:
        return 1
    # Integers are likely pixels in a narrow image, such as a person crop.
    sides = sizes.max(1) if (corners % 0.5).any() else sizes.min(1)
    if len(sides) and np.median(sides) > _MIN_SUSPECT_SIDE:
        raise DataError(
            f"The boxes in {sheet.path} look like percentages: all lie within about 100 x 100, "
            f"and the images are larger. State the unit: rename the column {name!r} to "
            f"'{name}_percent' or '{name}_px'."
        )
    return None
