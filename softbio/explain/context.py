"""Measure how much a prediction depends on pixels outside its heatmap's hot region."""

from typing import NamedTuple

import cv2
import numpy as np

from softbio.explain.heatmap_metrics import Mask, select_top_pixels
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.occlusion import Baseline, create_baseline
from softbio.models.gradcam import Heatmap

#: The maximum fraction of the crop in a heatmap's hot region.
HOT_REGION_FRACTION = 0.2
#: A blur would retain a large region's colour. ``benchmarks/differences.py`` compares the two.
REGION_BASELINE: Baseline = "mean"


class Context(NamedTuple):
    """An attribute's probability on the full crop, on the hot region alone, and without it."""

    full: float
    region_only: float
    without_region: float


def measure_context(model: Model, crop: Pixels, name: str, heatmap: Heatmap) -> Context:
    """Predict the attribute ``name`` with and without the hot region, in three forward passes.

    ``heatmap`` covers ``crop``, at any resolution.
    """
    image = downscale_for_model(crop, model)
    mask = select_hot_region(heatmap, image)
    occluded = [occlude_region(image, area, model) for area in (~mask, mask)]
    results = model.predict_pixels([crop, *occluded])
    return Context(*(result.attributes[name].probability for result in results))


def select_hot_region(heatmap: Heatmap, image: Pixels) -> Mask:
    """Mask the top positive values of ``heatmap``, up to ``HOT_REGION_FRACTION`` of ``image``."""
    heatmap = np.asarray(cv2.resize(heatmap, (image.shape[1], image.shape[0])), np.float32)
    return select_top_pixels(heatmap, HOT_REGION_FRACTION) & (heatmap > 0)


def occlude_region(
    image: Pixels, mask: Mask, model: Model, baseline: Baseline = REGION_BASELINE
) -> Pixels:
    """Return ``image`` with ``mask``, which covers it at any resolution, set to ``baseline``."""
    mask = cv2.resize(mask.astype(np.float32), (image.shape[1], image.shape[0])) > 0.5
    replacement = create_baseline(image, baseline, model.config.preprocessing)
    return np.where(mask[..., None], replacement, image)


def downscale_for_model(crop: Pixels, model: Model) -> Pixels:
    """Limit ``crop`` to twice the input size of ``model``, so that editing it is cheap."""
    return resize_to_fit(crop, 2 * max(model.config.preprocessing.canvas_shape))
