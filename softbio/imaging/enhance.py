"""Histogram equalisation and background blur, on N x 3 x H x W batches of values in 0..1."""

import torch
from torchvision.transforms.functional import gaussian_blur

# The blur's sigma, as a fraction of the image width.
_BLUR_SIGMA_FRACTION = 0.04


def equalise(batch: torch.Tensor) -> torch.Tensor:
    """Equalise the luma histogram of each image in ``batch``, preserving hue."""
    red, green, blue = (batch * 255).round().unbind(1)
    # Integer arithmetic, so that every device puts a pixel into the same bin.
    levels = ((299 * red + 587 * green + 114 * blue + 500).long() // 1000).flatten(1)
    counts = batch.new_zeros(batch.shape[0], 256).scatter_add(
        1, levels, torch.ones_like(red).flatten(1)
    )
    cumulative = counts.cumsum(1).gather(1, levels)
    min_cumulative = cumulative.amin(1, keepdim=True)
    cumulative_range = levels.shape[1] - min_cumulative
    delta = torch.where(
        cumulative_range > 0,
        (cumulative - min_cumulative) / cumulative_range.clamp_min(1) - levels / 255,
        0,
    )
    return (batch + delta.view_as(red)[:, None]).clamp(0, 1)


def blur_background(batch: torch.Tensor, person_mask: torch.Tensor) -> torch.Tensor:
    """Blur ``batch`` with weight ``1 - person_mask``. ``person_mask`` is N x 1 x H x W."""
    sigma = _BLUR_SIGMA_FRACTION * batch.shape[3]
    kernel_size = 2 * round(2 * sigma) + 1
    blurred = gaussian_blur(
        gaussian_blur(batch, [kernel_size, 1], [sigma]), [1, kernel_size], [sigma]
    )
    return blurred + (batch - blurred) * person_mask
