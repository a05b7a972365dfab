"""Fit a crop to a network's input, and map a heatmap back. Training and serving share this."""

from typing import Literal

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from softbio.imaging.read import Pixels
from softbio.settings import Settings

_HALVING_THRESHOLD = 3_000_000


def resize(pixels: np.ndarray, width: int, height: int) -> Pixels:
    """Resize ``pixels``, with area averaging to downscale and bicubic interpolation to upscale."""
    # Halving is many times faster than any other factor, so a large image is halved first.
    while (
        pixels.size > _HALVING_THRESHOLD
        and min(pixels.shape[1] / width, pixels.shape[0] / height) >= 3
    ):
        even = pixels[: pixels.shape[0] // 2 * 2, : pixels.shape[1] // 2 * 2]
        pixels = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    is_downscale = width * height < pixels.shape[0] * pixels.shape[1]
    method = cv2.INTER_AREA if is_downscale else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, (width, height), interpolation=method))


def resize_to_fit(pixels: Pixels, max_side: int) -> Pixels:
    """Downscale ``pixels``, if necessary, so that no side exceeds ``max_side``."""
    height, width = pixels.shape[:2]
    scale = max_side / max(height, width)
    if scale >= 1:
        return pixels
    return resize(pixels, max(1, round(width * scale)), max(1, round(height * scale)))


class Normalisation(Settings):
    mean: tuple[float, float, float] = (0.485, 0.456, 0.406)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.229, 0.224, 0.225)

    def normalise_batch(self, batch: torch.Tensor) -> torch.Tensor:
        """Standardise ``batch``, which is N x 3 x H x W with values in 0..1."""
        mean, std = to_device(batch.device, torch.tensor([self.mean, self.std], dtype=batch.dtype))
        return (batch - mean[:, None, None]) / std[:, None, None]

    def denormalise_batch(self, batch: torch.Tensor) -> torch.Tensor:
        """Invert ``normalise_batch``."""
        mean, std = to_device(batch.device, torch.tensor([self.mean, self.std], dtype=batch.dtype))
        return batch * std[:, None, None] + mean[:, None, None]


def to_device(device: torch.device, array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """Copy ``array`` to ``device``, without waiting for its queued operations if it is CUDA.

    MPS may read an asynchronous copy's source after it is freed (PyTorch issue 139550).
    """
    return torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")


def to_batch(images: Pixels, device: torch.device | None = None) -> torch.Tensor:
    """Convert N x H x W x 3 uint8 ``images`` to N x 3 x H x W values in 0..1."""
    return to_device(device or torch.device("cpu"), torch.tensor(images)).permute(0, 3, 1, 2) / 255


class Preprocessing(Normalisation):
    """A crop is placed on a canvas, whose centre is normalised and becomes the input."""

    height: int = Field(ge=16, le=2048)
    width: int = Field(ge=16, le=2048)
    #: "pad" keeps the aspect ratio and fills the rest with the mean colour.
    fit: Literal["pad", "stretch"] = "pad"
    #: The input's fraction of each side of the canvas: 0.875 crops 224 out of 256.
    crop: float = Field(default=1.0, ge=0.5, le=1.0)

    @property
    def canvas_shape(self) -> tuple[int, int]:
        return round(self.height / self.crop), round(self.width / self.crop)

    def __call__(self, pixels: Pixels) -> torch.Tensor:
        """Convert the crop ``pixels`` to the network's 3 x H x W input."""
        return self.to_input(self.to_canvas(pixels)[None])[0]

    def to_canvas(self, pixels: Pixels) -> Pixels:
        rows, columns = self._get_content_slices(*pixels.shape[:2])
        canvas = np.empty((*self.canvas_shape, 3), np.uint8)
        canvas[:] = np.rint(np.array(self.mean) * 255)
        canvas[rows, columns] = resize(pixels, columns.stop - columns.start, rows.stop - rows.start)
        return canvas

    def to_input(self, canvases: Pixels, device: torch.device | None = None) -> torch.Tensor:
        """Convert N x H x W x 3 ``canvases`` to a normalised batch."""
        return self.normalise_batch(self.crop_centres(canvases, device))

    def crop_centres(self, canvases: Pixels, device: torch.device | None = None) -> torch.Tensor:
        """Centre-crop N x H x W x 3 ``canvases`` to the input size, as values in 0..1."""
        rows, columns = self._get_centred_slices(self.height, self.width)
        return to_batch(canvases[:, rows, columns], device)

    def map_to_crop(
        self, heatmap: NDArray[np.float32], height: int, width: int
    ) -> NDArray[np.float32]:
        """Map ``heatmap`` from the input's coordinates to the ``height`` x ``width`` crop."""
        canvas = np.zeros(self.canvas_shape, np.float32)
        canvas[self._get_centred_slices(self.height, self.width)] = heatmap
        content = canvas[self._get_content_slices(height, width)]
        return np.asarray(cv2.resize(content, (width, height)), np.float32)

    def _get_content_slices(self, height: int, width: int) -> tuple[slice, slice]:
        canvas_height, canvas_width = self.canvas_shape
        if self.fit == "stretch":
            return self._get_centred_slices(canvas_height, canvas_width)
        scale = min(canvas_height / height, canvas_width / width)
        return self._get_centred_slices(max(1, round(height * scale)), max(1, round(width * scale)))

    def _get_centred_slices(self, height: int, width: int) -> tuple[slice, slice]:
        canvas_height, canvas_width = self.canvas_shape
        top, left = (canvas_height - height) // 2, (canvas_width - width) // 2
        return slice(top, top + height), slice(left, left + width)
