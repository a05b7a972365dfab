"""Validate a heatmap against its attribute's expected body region."""

import numpy as np

from softbio.attributes import PART_BOUNDARIES, Part, Zone
from softbio.explain import heatmap_metrics
from softbio.explain.regions import is_upright_full_body
from softbio.inference.model import Model
from softbio.inference.results import Result

# The fraction of the crop height added to each side of a body part's band, since poses vary.
_ZONE_MARGIN = 0.07
_GRID_SHAPE = (96, 48)
# Face zones are boxes in CelebA's frame.
_CELEBA_FRAME_SIZE = (178, 218)


def describe_misplaced_peak(model: Model, result: Result, name: str) -> str | None:
    """Describe the peak location of a positive's heatmap ``name``, if it is outside its zone."""
    zone = _get_expected_zone(model, result, name)
    if not zone or not result.attributes[name].present or result.heatmaps.is_negated:
        return None
    heatmap = result.heatmaps.resize_to(name, *_GRID_SHAPE)
    if not heatmap.any() or heatmap_metrics.is_peak_in_zone(heatmap, zone):
        return None
    if model.config.face_frame:
        return "elsewhere on the face"
    peak_y = (heatmap.max(1).argmax() + 0.5) / len(heatmap)
    return f"at the height of the {Part(int(np.digitize(peak_y, PART_BOUNDARIES))).name.lower()}"


def _get_expected_zone(model: Model, result: Result, name: str) -> Zone | None:
    """Return the expected zone of heatmap ``name``. Body bands require a full, upright person."""
    spec = result.attributes[name].spec
    if frame := model.config.face_frame:
        has_zone = (frame.width, frame.height) == _CELEBA_FRAME_SIZE and spec.parts == tuple(Part)
        return spec.zone if has_zone else None
    band = heatmap_metrics.get_part_zone(spec, _ZONE_MARGIN)
    if not band or not is_upright_full_body(result):
        return None
    zone = spec.zone or band
    return Zone(min(band.top, zone.top), max(band.bottom, zone.bottom))
