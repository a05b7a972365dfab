"""Occlusion sensitivity (Zeiler and Fergus, 2014) for every output, from one sweep."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np
import torch

from softbio.imaging.preprocess import Normalisation, resize
from softbio.imaging.read import Pixels
from softbio.models.autocast import disable_autocast
from softbio.models.device import has_fast_bfloat16
from softbio.models.gradcam import Heatmap

if TYPE_CHECKING:
    from softbio.inference.model import Model

type Baseline = Literal["blur", "mean"]

_BATCH_SIZE = 12
# The blur's sigma is this fraction of the image's geometric mean side.
_BLUR_SIGMA_FRACTION = 0.1
_BLUR_SIGMA_PIXELS = 4


@dataclass(frozen=True)
class OcclusionSettings:
    """The sweep's geometry and baseline. ``benchmarks/occlusion.py settings`` compares them."""

    #: The input is divided into about this many square cells. The stride is one cell.
    cell_count: int = 72
    #: The side of the window, in cells.
    window_size: int = 2
    baseline: Baseline = "blur"

    def get_grid_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the rows and columns of cells for a ``height`` x ``width`` input.

        >>> OcclusionSettings(cell_count=32).get_grid_shape(256, 128)
        (8, 4)
        """
        side = math.sqrt(height * width / self.cell_count)
        return max(1, round(height / side)), max(1, round(width / side))

    def list_windows(self, rows: int, columns: int) -> list[tuple[slice, slice]]:
        """Return each window's slices of a ``rows`` x ``columns`` grid."""
        size = self.window_size
        row_slices, column_slices = (
            [slice(start, min(start + size, count)) for start in range(max(1, count - size + 1))]
            for count in (rows, columns)
        )
        return list(product(row_slices, column_slices))


DEFAULT_SETTINGS = OcclusionSettings()


def create_baseline(pixels: Pixels, baseline: Baseline, normalisation: Normalisation) -> Pixels:
    """Return the image that replaces occluded ``pixels``: their blur, or the mean colour."""
    if baseline == "mean":
        return np.full_like(pixels, np.rint(np.array(normalisation.mean) * 255))
    height, width = pixels.shape[:2]
    # Blurring a downscaled copy makes the cost independent of sigma.
    scale = _BLUR_SIGMA_PIXELS / (_BLUR_SIGMA_FRACTION * math.sqrt(height * width))
    downscaled = resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))
    return resize(cv2.GaussianBlur(downscaled, (0, 0), _BLUR_SIGMA_PIXELS), width, height)


@disable_autocast()
def compute_occlusion_maps(
    model: "Model",
    crop: Pixels,
    settings: OcclusionSettings = DEFAULT_SETTINGS,
    on_progress: Callable[[float], object] = lambda fraction: None,
) -> Heatmap:
    """Return outputs x rows x columns: each cell's mean logit drop over the windows that cover it.

    Windows are replaced in the resized crop, so an age model's preprocessing stages run on each.
    """
    preprocessing = model.config.preprocessing
    baseline_crop = create_baseline(crop, settings.baseline, preprocessing)
    image, baseline = model.resize_crops([crop, baseline_crop])
    rows, columns = settings.get_grid_shape(preprocessing.height, preprocessing.width)
    windows = settings.list_windows(rows, columns)
    # Mask 0 is empty, and gives the reference logits.
    masks = torch.zeros(1 + len(windows), 1, rows, columns)
    for mask, window in zip(masks[1:, 0], windows, strict=True):
        mask[window] = 1
    logit_batches = []
    mask_batches = masks.tensor_split(math.ceil(len(masks) / _BATCH_SIZE))
    for index, mask_batch in enumerate(mask_batches):
        on_progress(index / len(mask_batches))
        pixel_masks = torch.nn.functional.interpolate(
            mask_batch.to(model.device), image.shape[1:], mode="nearest-exact"
        )
        logit_batches.append(_compute_logits(model, baseline.where(pixel_masks > 0, image)))
    on_progress(1)
    logits = torch.cat(logit_batches).cpu()
    total_drops = torch.einsum("nk,nhw->khw", logits[0] - logits, masks[:, 0])
    return (total_drops / masks.sum(0)).numpy()


def _compute_logits(model: "Model", images: torch.Tensor) -> torch.Tensor:
    """Run ``images``, in 0..1. The backbone runs in bfloat16 on a CPU that supports it natively."""
    network = model.runner.network
    batch = model.config.prepare_input(
        network, images.contiguous(memory_format=torch.channels_last)
    )
    if not network.has_pooled_head or torch.cuda.is_available() or not has_fast_bfloat16():
        return model.runner(batch)[0].float()
    with torch.no_grad():
        with torch.autocast("cpu", torch.bfloat16):
            features = network.forward_features(batch)
        return network.forward_head(features.float().mean((2, 3)))
