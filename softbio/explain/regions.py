"""Named regions of a crop: body parts, face parts and detected items."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from softbio.attributes import PART_BOUNDARIES, Part, Zone
from softbio.explain.comparison import Comparison
from softbio.explain.heatmap_metrics import Mask, create_zone_mask
from softbio.inference.model import Model
from softbio.inference.results import Result

#: The height and width of region masks, which cover the crop.
GRID_SHAPE = (64, 32)

# The minimum height over width of a standing person's crop.
_MIN_UPRIGHT_ASPECT_RATIO = 1.4
_MAX_ITEM_COUNT = 3
# An item's region is where the models' mean heatmap reaches this fraction of its peak.
_ITEM_THRESHOLD = 0.4
_BODY_LABELS = ("head", "upper body", "legs", "feet")
_FACE_LABELS = ("hair and forehead", "eyes", "nose and cheeks", "mouth and chin")
_IMAGE_LABELS = ("top of the picture", "middle of the picture", "bottom of the picture")


class Region(NamedTuple):
    #: A noun phrase that follows "the".
    label: str
    mask: Mask
    #: The body parts that it lies on. Empty if unknown.
    parts: tuple[Part, ...] = ()
    #: Whether it is a detected item, as opposed to a band.
    is_item: bool = False


def is_upright_full_body(result: Result) -> bool:
    """Return whether ``PART_BOUNDARIES`` apply to the crop of ``result``."""
    height, width = result.crop.shape[:2]
    is_truncated = any(
        attribute.hidden == "out of view" for attribute in result.attributes.values()
    )
    return not is_truncated and height >= _MIN_UPRIGHT_ASPECT_RATIO * width


def create_band_regions(models: Sequence[Model], results: Sequence[Result]) -> list[Region]:
    """Split the crop into horizontal bands: face parts, body parts, or thirds if neither fits."""
    frame = models[0].config.face_frame
    if frame and all(model.config.face_frame == frame for model in models):
        eyes, _, nose, mouth, _ = (y / frame.height for _, y in frame.landmarks)
        eye_radius = (nose - eyes) / 2
        return _create_bands(
            _FACE_LABELS, (eyes - 1.5 * eye_radius, eyes + eye_radius, (nose + mouth) / 2)
        )
    if all(not result.of_face and is_upright_full_body(result) for result in results):
        bands = _create_bands(_BODY_LABELS, PART_BOUNDARIES)
        return [band._replace(parts=(part,)) for band, part in zip(bands, Part, strict=True)]
    return _create_bands(_IMAGE_LABELS, (1 / 3, 2 / 3))


def create_item_regions(comparison: Comparison) -> list[Region]:
    """Return the Grad-CAM regions of the largest items that every compared model detects."""
    regions = []
    for name in comparison.list_detected():
        spec = comparison.get_spec(name)
        is_item = spec.slots and spec.described and not spec.colour and spec.parts != tuple(Part)
        if not is_item or not all(comparison.get_predictions(name)):
            continue
        heatmap = np.mean(
            [result.heatmaps.resize_to(name, *GRID_SHAPE) for result in comparison.results], axis=0
        )
        if heatmap.any():
            mask = heatmap >= _ITEM_THRESHOLD * heatmap.max()
            regions.append(Region(spec.label.lower(), mask, spec.parts, is_item=True))
    return sorted(regions, key=lambda region: -region.mask.sum())[:_MAX_ITEM_COUNT]


def _create_bands(labels: Sequence[str], boundaries: Sequence[float]) -> list[Region]:
    return [
        Region(label, create_zone_mask(Zone(top, bottom), *GRID_SHAPE))
        for label, (top, bottom) in zip(labels, pairwise((0, *boundaries, 1)), strict=True)
    ]
