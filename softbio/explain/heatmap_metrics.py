"""Heatmap metrics and occlusion masks."""

import numpy as np
from numpy.typing import NDArray

from softbio.attributes import PART_BOUNDARIES, AttributeSpec, Part, Zone
from softbio.imaging.preprocess import Normalisation
from softbio.imaging.read import Pixels
from softbio.models.gradcam import Heatmap

type Mask = NDArray[np.bool_]


def get_part_zone(spec: AttributeSpec, margin: float = 0) -> Zone | None:
    """Return the band of ``spec.parts``, widened by ``margin``. None if the parts are unknown."""
    if spec.parts == tuple(Part):
        return None
    edges = (0, *PART_BOUNDARIES, 1)
    return Zone(edges[spec.parts[0]] - margin, edges[spec.parts[-1] + 1] + margin)


def create_zone_mask(zone: Zone, height: int, width: int) -> Mask:
    """Return a ``height`` x ``width`` mask of the pixels whose centres are inside ``zone``."""
    y, x = (np.arange(height)[:, None] + 0.5) / height, (np.arange(width) + 0.5) / width
    return (zone.top <= y) & (y <= zone.bottom) & (zone.left <= x) & (x <= zone.right)


def is_peak_in_zone(heatmap: Heatmap, zone: Zone) -> bool:
    """Return whether the maximum of ``heatmap`` is inside ``zone``; False if it is all zero."""
    return bool(heatmap.max() > 0 and create_zone_mask(zone, *heatmap.shape).flat[heatmap.argmax()])


def compute_active_area(heatmap: Heatmap) -> float:
    """Return the fraction of ``heatmap`` pixels above half of its maximum."""
    return float((heatmap > heatmap.max() / 2).mean())


def compute_outside_fraction(heatmap: Heatmap, zone: Zone) -> float:
    """Return the fraction of the sum of ``heatmap`` that lies outside ``zone``."""
    return float(heatmap[~create_zone_mask(zone, *heatmap.shape)].sum() / (heatmap.sum() or 1))


def select_top_pixels(heatmap: np.ndarray, fraction: float) -> Mask:
    """Return a mask of the highest-valued ``fraction`` of ``heatmap`` pixels."""
    mask = np.zeros(heatmap.shape, bool)
    if pixel_count := round(fraction * heatmap.size):
        mask.flat[np.argpartition(heatmap, -pixel_count, axis=None)[-pixel_count:]] = True
    return mask


def apply_occlusion(crop: Pixels, mask: Mask, normalisation: Normalisation) -> Pixels:
    """Return a copy of ``crop`` with ``mask`` set to the mean colour, which normalises to zero."""
    occluded = crop.copy()
    occluded[mask] = np.rint(np.array(normalisation.mean) * 255)
    return occluded
