"""Detect images that are too monochrome or too dark for colour attributes."""

import cv2
import numpy as np

from softbio.imaging.read import Pixels

_SAMPLED_SIDE = 96
# An image is too dark if nearly all pixels are under this luma, of 255.
_DARK_LUMA = 60
# An image is monochrome if nearly all chroma is this close to a cubic fit on luma.
_MAX_CHROMA_RESIDUAL = 3.0


def is_monochrome(pixels: Pixels) -> bool:
    """Return whether ``pixels`` is greyscale or has one tint, such as sepia or night vision."""
    luma, *chroma = _sample_ycrcb(pixels).T
    luma_powers = np.vander(luma / 255, 4)
    chroma_columns = np.stack(chroma, 1)
    residual = chroma_columns - luma_powers @ np.linalg.lstsq(luma_powers, chroma_columns)[0]
    return bool(np.quantile(np.hypot(*residual.T), 0.995) < _MAX_CHROMA_RESIDUAL)


def is_dark(pixels: Pixels) -> bool:
    """Return whether ``pixels`` is too dark to distinguish colours."""
    return bool(np.quantile(_sample_ycrcb(pixels)[:, 0], 0.98) < _DARK_LUMA)


def _sample_ycrcb(pixels: Pixels) -> np.ndarray:
    row_step, column_step = (-(-side // _SAMPLED_SIDE) for side in pixels.shape[:2])
    sample = np.ascontiguousarray(pixels[::row_step, ::column_step])
    return cv2.cvtColor(sample, cv2.COLOR_RGB2YCrCb).reshape(-1, 3).astype(float)
