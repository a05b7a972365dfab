"""Batched image augmentation, on the batch's device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional
from torchvision.transforms.v2.functional import rgb_to_grayscale

from softbio.attributes import PART_BOUNDARIES, Part
from softbio.data.truncation import Windows
from softbio.imaging.preprocess import Normalisation, Preprocessing, to_device
from softbio.training.recipe_sections import Augmentation, Warp

_BOUNDARY_JITTER = 0.03
# The fractions of an upright crop's height and width that are background at its top corners.
_CORNER_FRACTIONS = (0.18, 0.22)


def jitter_colour(
    batch: torch.Tensor, saturation: float, contrast: float, brightness: float, tint: float = 0
) -> torch.Tensor:
    """Jitter ``batch``, which is N x 3 x H x W in 0..1.

    ``saturation``, ``contrast``, ``brightness`` and ``tint`` are maximum relative changes.
    """

    def sample_factor(limit: float, channels: int = 1) -> torch.Tensor:
        return 1 + _sample_uniform(batch, limit, channels).T[..., None, None]

    grey = batch.mean(1, keepdim=True)
    batch = torch.lerp(grey, batch, sample_factor(saturation))
    batch = torch.lerp(grey.mean((2, 3), keepdim=True), batch, sample_factor(contrast))
    return (batch * (sample_factor(brightness) * sample_factor(tint, 3))).clamp(0, 1)


class Splice(NamedTuple):
    """Replaces the image below a body part boundary with that of another person in the batch.

    An attribute such as a hat is then predictable only from its part, which localises its heatmap.
    """

    #: Parts x N: the row that each part is taken from.
    source_rows: torch.Tensor
    #: Boundaries x N: the top of each part below the head, as a fraction of the height.
    boundaries: torch.Tensor

    @classmethod
    def sample_random(cls, is_upright: torch.Tensor, probabilities: Sequence[float]) -> "Splice":
        """Sample splices among the ``is_upright`` rows, with per-boundary ``probabilities``."""
        rows = is_upright.nonzero()[:, 0]
        source_rows = torch.arange(len(is_upright)).repeat(len(Part), 1)
        for part_index, probability in enumerate(probabilities if len(rows) > 1 else (), 1):
            is_spliced = torch.rand(len(rows)) < probability
            donor_indices = (
                torch.arange(len(rows)) + torch.randint(1, len(rows), rows.shape)
            ) % len(rows)
            source_rows[part_index:, rows[is_spliced]] = rows[donor_indices[is_spliced]]
        jitter = _BOUNDARY_JITTER * (torch.rand(len(PART_BOUNDARIES), len(is_upright)) * 2 - 1)
        return cls(source_rows, torch.tensor(PART_BOUNDARIES)[:, None] + jitter)

    def apply_to_images(self, batch: torch.Tensor) -> torch.Tensor:
        """Splice ``batch``: N x C x H x W images or masks, at any resolution."""
        y_indices = torch.arange(batch.shape[2])
        parts = ((y_indices + 0.5) / len(y_indices) >= self.boundaries[..., None]).sum(0)
        source_rows = to_device(batch.device, self.source_rows.T.gather(1, parts))
        return batch.gather(0, source_rows[:, None, :, None].expand_as(batch))

    def apply_to_labels(
        self, labels: torch.Tensor, parts: Sequence[Sequence[Part]]
    ) -> torch.Tensor:
        """Take ``labels`` from the source row of their ``parts``, or NaN if there are several."""
        first_parts, last_parts = (
            [int(label_parts[end]) for label_parts in parts] for end in (0, -1)
        )
        segment_ids = (self.source_rows.diff(dim=0, prepend=self.source_rows[:1]) != 0).cumsum(0)
        is_single_source = (segment_ids[first_parts] == segment_ids[last_parts]).T
        return torch.where(
            is_single_source, labels.gather(0, self.source_rows[first_parts].T), torch.nan
        )


def paste_rectangles(batch: torch.Tensor, row_mask: torch.Tensor) -> torch.Tensor:
    """In the images of ``row_mask``, replace a random rectangle by that of the previous image."""
    inside = to_device(batch.device, row_mask)[:, None, None, None]
    for axis, min_fraction in ((2, 0.15), (3, 0.5)):
        centre, fraction = torch.rand(2, len(batch), 1, 1, 1, device=batch.device)
        coordinates = torch.linspace(0, 1, batch.shape[axis], device=batch.device)
        distances = (coordinates.view(-1, *[1] * (3 - axis)) - centre).abs()
        inside = inside & (distances < min_fraction * (0.5 + fraction))
    return torch.where(inside, batch.roll(1, 0), batch)


def mask_sides(batch: torch.Tensor, max_fraction: float) -> torch.Tensor:
    """Zero up to ``max_fraction`` of the width of a normalised ``batch``, at both sides.

    This keeps the amount of padding from identifying the camera.
    """
    keep_fraction = 1 - _sample_uniform(batch, max_fraction, 1).abs().view(-1, 1, 1, 1)
    return batch * (
        torch.linspace(-1, 1, batch.shape[3], device=batch.device).abs() <= keep_fraction
    )


class Affine(NamedTuple):
    """A per-canvas flip, scale, rotation and shift, which crops the network's input."""

    matrices: torch.Tensor
    padding: str

    @classmethod
    def sample_random(
        cls,
        count: int,
        settings: Warp,
        preprocessing: Preprocessing,
        windows: Windows | None = None,
    ) -> "Affine":
        """Sample ``count`` transforms, each relative to its entry in ``windows`` if given."""
        zoom, aspect, rotation, shift_x, shift_y, flip = torch.rand(6, count) * 2 - 1
        top, bottom, width = windows or (0.0, 1.0, 1.0)
        scale = (1 + zoom * settings.scale) * preprocessing.crop
        scale_x, scale_y = scale * (1 + aspect * settings.aspect) * width, scale * (bottom - top)
        if settings.flip:
            scale_x = torch.where(flip < 0, -scale_x, scale_x)
        angle = rotation * math.radians(settings.rotation)
        # Grid coordinates span -1 to 1 on both axes, regardless of the aspect ratio.
        max_shift = 2 * settings.shift + 1 - preprocessing.crop
        aspect_ratio = preprocessing.height / preprocessing.width
        centre_y = top + bottom - 1 + shift_y * max_shift * (bottom - top)
        entries = [
            *(scale_x * angle.cos(), -scale_y * angle.sin() * aspect_ratio, shift_x * max_shift),
            *(scale_x * angle.sin() / aspect_ratio, scale_y * angle.cos(), centre_y),
        ]
        return cls(torch.stack(entries, dim=1).view(-1, 2, 3), settings.padding)

    def __call__(
        self, batch: torch.Tensor, height: int, width: int, padding: str = ""
    ) -> torch.Tensor:
        shape = [*batch.shape[:2], height, width]
        grid = functional.affine_grid(
            to_device(batch.device, self.matrices), shape, align_corners=False
        )
        return functional.grid_sample(
            batch, grid, padding_mode=padding or self.padding, align_corners=False
        )


def enlarge_corners(batch: torch.Tensor, row_mask: torch.Tensor) -> torch.Tensor:
    """Replace the upright images of ``row_mask`` with their upscaled top-left corner.

    The corner is background above a shoulder, and may be as small as one pixel.
    """
    for row in row_mask.nonzero()[:, 0].tolist():
        fraction = float(torch.rand(())) * 1.2 - 0.2
        height, width = (
            max(1, round(fraction * corner_fraction * size))
            for corner_fraction, size in zip(_CORNER_FRACTIONS, batch.shape[2:], strict=True)
        )
        corner = batch[row : row + 1, :, :height, :width]
        batch[row] = functional.interpolate(corner, batch.shape[2:], mode="bilinear")[0]
    return batch


def degrade_images(
    batch: torch.Tensor, settings: Augmentation, normalisation: Normalisation
) -> tuple[torch.Tensor, torch.Tensor]:
    """Randomly blur, desaturate or darken images of a normalised ``batch``.

    Return the batch and a mask of the rows whose colour information is lost.
    """
    probabilities = torch.tensor([settings.blur, settings.grey, settings.dark])
    is_blurred, is_grey, is_dark = torch.rand(3, len(batch)) < probabilities[:, None]
    if is_blurred.any():
        rows = to_device(batch.device, is_blurred.nonzero()[:, 0])
        scale = 0.25 + 0.4 * float(torch.rand(()))
        size = [max(4, round(side * scale)) for side in batch.shape[2:]]
        downscaled = functional.interpolate(batch[rows], size, mode="bilinear", antialias=True)
        batch[rows] = functional.interpolate(downscaled, batch.shape[2:], mode="bilinear")
    if is_dark.any():
        rows = to_device(batch.device, is_dark.nonzero()[:, 0])
        images = normalisation.denormalise_batch(batch[rows])
        gain, noise = torch.rand(2, len(rows), 1, 1, 1, device=batch.device)
        images = images * (0.12 + 0.35 * gain) + 0.02 * noise * torch.randn_like(images)
        batch[rows] = normalisation.normalise_batch(images.clamp(0, 1))
        is_grey |= is_dark & (torch.rand(len(batch)) < 0.4)
    if is_grey.any():
        rows = to_device(batch.device, is_grey.nonzero()[:, 0])
        images = rgb_to_grayscale(normalisation.denormalise_batch(batch[rows]), 3)
        batch[rows] = normalisation.normalise_batch(images)
    return batch, is_grey | is_dark


def _sample_uniform(batch: torch.Tensor, limit: float, count: int) -> torch.Tensor:
    """Sample ``count`` values between ``-limit`` and ``limit`` for each image of ``batch``."""
    return (torch.rand(count, len(batch), device=batch.device) * 2 - 1) * limit
