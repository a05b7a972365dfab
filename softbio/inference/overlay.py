"""Draw a result's heatmaps over its crop."""

from typing import TYPE_CHECKING

from softbio.imaging.overlay import draw_difference, draw_heatmap
from softbio.imaging.preprocess import resize
from softbio.imaging.read import Pixels
from softbio.models.gradcam import Heatmap

if TYPE_CHECKING:
    from softbio.inference.results import Result


def resize_crop(result: "Result", max_side: int = 480) -> Pixels:
    """Resize ``result.crop`` so that its longer side is ``max_side`` pixels."""
    height, width = result.crop.shape[:2]
    scale = max_side / max(height, width)
    return resize(result.crop, max(1, round(width * scale)), max(1, round(height * scale)))


def compute_opacity(result: "Result", name: str) -> float:
    """Return the opacity of heatmap ``name``, which reflects the probability.

    Each heatmap is normalised to its maximum, so its values do not show weak evidence.
    """
    if (attribute := result.attributes.get(name)) is None:
        return 1.0
    probability = 1 - attribute.probability if result.heatmaps.is_negated else attribute.probability
    return probability**0.5 if attribute.visible else 0.0


def draw_overlay(
    result: "Result", name: str, max_side: int = 480, opacity: float | None = None
) -> Pixels:
    """Draw heatmap ``name`` over the crop, faded at low activation or low probability."""
    image = resize_crop(result, max_side)
    return draw_heatmap(
        image, _resize_heatmap(result, name, image), opacity or compute_opacity(result, name)
    )


def draw_overlay_difference(
    first: "Result", second: "Result", name: str, max_side: int = 480, opacity: float | None = None
) -> Pixels:
    """Draw the signed difference between the overlays of ``first`` and ``second``."""
    image = resize_crop(first, max_side)
    first_heatmap, second_heatmap = (
        _resize_heatmap(result, name, image) * (opacity or compute_opacity(result, name))
        for result in (first, second)
    )
    return draw_difference(image, first_heatmap - second_heatmap)


def _resize_heatmap(result: "Result", name: str, image: Pixels) -> Heatmap:
    return result.heatmaps.resize_to(name, image.shape[0], image.shape[1]).clip(0, 1)
