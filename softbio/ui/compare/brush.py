"""The brush: mask a crop with the strokes from ``brush.js``, and predict again."""

import zlib
from collections.abc import Sequence
from html import escape

import cv2
import numpy as np

from softbio.explain.comparison import Comparison
from softbio.imaging.encode import render_image_tag
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.overlay import resize_crop
from softbio.inference.predictions import Attribute, format_probability
from softbio.inference.results import Result
from softbio.ui.compare.titles import create_titles
from softbio.ui.markup import NETWORK_CLASSES

#: N x 2 points as (x, y), in fractions of the crop's width and height.
type Stroke = np.ndarray

#: ImageNet's mean colour, which normalises to zero.
PAINT_COLOUR = (124, 116, 104)
#: The stroke width, as a fraction of the crop's longer side.
STROKE_WIDTH = 0.085

_CANVAS_SIZE = 480
_MAX_POINT_COUNT = 20_000
_MAX_OTHER_ATTRIBUTES = 3
_MIN_PROBABILITY_CHANGE = 0.05


def compute_crop_id(crop: Pixels) -> str:
    """Return a checksum of ``crop``, which associates strokes with the crop they were drawn on."""
    return f"{zlib.crc32(crop.tobytes()):08x}"


def parse_strokes(paint: object, crop: Pixels) -> list[Stroke]:
    """Parse the state key ``paint``. Return no strokes if it is invalid or for another crop."""
    if not isinstance(paint, dict) or paint.get("crop_id") != compute_crop_id(crop):
        return []
    try:
        strokes = [np.array(points, float).reshape(-1, 2) for points in paint["strokes"]]
    except (KeyError, TypeError, ValueError, OverflowError):
        return []
    if sum(map(len, strokes)) > _MAX_POINT_COUNT:
        return []
    return [stroke.clip(-1, 2) for stroke in strokes if len(stroke) and np.isfinite(stroke).all()]


def draw_strokes(crop: Pixels, strokes: Sequence[Stroke]) -> Pixels:
    """Return a copy of ``crop`` with ``strokes`` drawn in ``PAINT_COLOUR``."""
    height, width = crop.shape[:2]
    canvas_size = np.maximum(1, np.array([width, height]) * _CANVAS_SIZE // max(height, width))
    mask = np.zeros(canvas_size[::-1], np.uint8)
    # The first point is repeated, since OpenCV draws nothing for a single point.
    polylines = [
        np.rint(np.vstack([stroke[:1], stroke]) * canvas_size).astype(np.int32)
        for stroke in strokes
    ]
    cv2.polylines(mask, polylines, False, (255,), round(STROKE_WIDTH * _CANVAS_SIZE))
    alpha = cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA)[..., None] / 255
    return np.rint(crop * (1 - alpha) + np.array(PAINT_COLOUR) * alpha).astype(np.uint8)


def render_canvas(result: Result) -> str:
    """Render the crop of ``result`` under an empty canvas. The browser draws the strokes."""
    pixels = resize_crop(result, _CANVAS_SIZE)
    height, width = pixels.shape[:2]
    return f"""
<p class="brush-title"><b>Paint over anything</b></p>
<div class="brush-surface" style="--aspect-ratio:{width / height:.4f}">
{render_image_tag(pixels, "The picture to paint on")}
<canvas width="{width}" height="{height}" data-crop-id="{compute_crop_id(result.crop)}"
 data-colour="rgb{PAINT_COLOUR}" data-stroke-width="{STROKE_WIDTH * _CANVAS_SIZE:.0f}"></canvas>
</div>"""


def render_painted_predictions(
    comparison: Comparison,
    models: Sequence[Model],
    name: str,
    strokes: Sequence[Stroke],
) -> str:
    """Predict with ``strokes`` applied. Render the change in ``name``, then the largest others."""
    disabled = "" if strokes else " disabled"
    buttons = (
        f'<p class="brush-buttons"><button data-brush="undo"{disabled}>Undo</button>'
        f'<button data-brush="clear"{disabled}>Clear</button></p>'
    )
    if not strokes:
        return (
            f'{buttons}<p class="hint">Drag across the picture to hide a part of it. '
            "Both networks then answer again.</p>"
        )
    painted_results = [
        model.predict(draw_strokes(result.crop, strokes))
        for model, result in zip(models, comparison.results, strict=True)
    ]

    def get_prediction_pairs(attribute_name: str) -> list[tuple[Attribute, Attribute]]:
        return [
            (result.attributes[attribute_name], painted.attributes[attribute_name])
            for result, painted in zip(comparison.results, painted_results, strict=True)
        ]

    changes = {
        other: max(
            abs(after.probability - before.probability)
            for before, after in get_prediction_pairs(other)
        )
        for other in comparison.get_default_names()
        if other != name
    }
    changed_names = sorted(
        (other for other in changes if changes[other] >= _MIN_PROBABILITY_CHANGE),
        key=changes.__getitem__,
        reverse=True,
    )
    header = "".join(
        f'<th><span class="key {css_class}">{escape(title.role)}</span></th>'
        for title, css_class in zip(create_titles(models), NETWORK_CLASSES, strict=True)
    )
    selected_row, *other_rows = (
        f'<tbody data-attribute="{escape(row_name)}"><tr><th colspan="2">'
        f"{escape(comparison.format_label(row_name))}</th></tr><tr>"
        + "".join(_render_change(*pair) for pair in get_prediction_pairs(row_name))
        + "</tr></tbody>"
        for row_name in [name, *changed_names[:_MAX_OTHER_ATTRIBUTES]]
    )
    return (
        f'{buttons}<table class="changes" data-stroke-count="{len(strokes)}">'
        f"<thead><tr>{header}</tr></thead>{selected_row}{''.join(other_rows)}</table>"
    )


def _render_change(before: Attribute, after: Attribute) -> str:
    before_text, after_text = (
        escape(format_probability(prediction.probability)) for prediction in (before, after)
    )
    return f"<td>{before_text} → <b>{after_text}</b></td>"
