"""Simulate truncation of upright people by the image border, and derive part visibility."""

from typing import NamedTuple

import numpy as np
import torch

# Each part's vertical range in an upright crop, with a margin above the head and below the feet.
_PART_BANDS = torch.tensor([[0.06, 0.22], [0.22, 0.52], [0.52, 0.82], [0.86, 0.97]])
# Fractions of a part's band. Between the two, its visibility is unknown.
_MIN_VISIBLE_FRACTION = 0.45
_MAX_HIDDEN_FRACTION = 0.1
_HEADLESS_PROBABILITY = 0.12


class Windows(NamedTuple):
    """Horizontally centred crop windows, as fractions of each image's height and width."""

    top: torch.Tensor
    bottom: torch.Tensor
    width: torch.Tensor

    @classmethod
    def sample_random(
        cls, truncation_mask: torch.Tensor, generator: torch.Generator | None = None
    ) -> "Windows":
        """Sample a window where ``truncation_mask`` is true, and the full image elsewhere."""
        headless_draw, start, end, narrowing = torch.rand(
            4, len(truncation_mask), generator=generator
        )
        is_headless = headless_draw < _HEADLESS_PROBABILITY
        top = torch.where(is_headless, 0.22 + 0.4 * start, 0.03 * start)
        bottom = torch.where(is_headless, (top + 0.35 + 0.6 * end).clamp(max=1), 0.22 + 0.64 * end)
        # The margin beside a person grows with their height, so a short view is also narrower.
        width = 1 - 0.55 * narrowing * (1 - (bottom - top))
        return cls(
            top * truncation_mask,
            torch.where(truncation_mask, bottom, 1),
            torch.where(truncation_mask, width, 1),
        )

    def crop_image(self, index: int, pixels: np.ndarray) -> np.ndarray:
        """Return the part of ``pixels`` inside the window at ``index``."""
        top, bottom, width = (float(values[index]) for values in self)
        height, margin = len(pixels), round((1 - width) / 2 * pixels.shape[1])
        return pixels[
            round(top * height) : round(bottom * height), margin : pixels.shape[1] - margin
        ]

    def compute_visibility(self) -> torch.Tensor:
        """Return N x parts: 1 for visible, 0 for truncated, and NaN for ambiguous."""
        top = torch.maximum(self.top[:, None], _PART_BANDS[:, 0])
        bottom = torch.minimum(self.bottom[:, None], _PART_BANDS[:, 1])
        visible_fraction = (bottom - top) / _PART_BANDS.diff().T
        return torch.where(
            visible_fraction >= _MIN_VISIBLE_FRACTION,
            1,
            torch.where(visible_fraction <= _MAX_HIDDEN_FRACTION, 0, torch.nan),
        )


def sample_truncated_views(row_mask: np.ndarray, max_count: int) -> tuple[np.ndarray, Windows]:
    """Return up to ``max_count`` rows of ``row_mask``, and a seeded window for each."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(row_mask))[:max_count]
    generator = torch.Generator().manual_seed(0)
    return rows, Windows.sample_random(torch.ones(len(rows), dtype=torch.bool), generator)
