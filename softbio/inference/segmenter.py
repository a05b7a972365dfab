"""The inference wrapper for a person segmentation model."""

from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from softbio.errors import ModelError
from softbio.imaging.read import ImageLike, read_image
from softbio.models.autocast import disable_autocast
from softbio.models.config import SegmenterConfig
from softbio.models.report import SegmenterReport
from softbio.models.segmenter import SegmenterNetwork


@dataclass(frozen=True, eq=False)
class Segmenter:
    """A network that classifies each pixel as person or background.

    Attributes:
        name: The model's name.
        config: The parsed ``config.json``.
        network: The torch module.
        report: The test scores from ``metrics.json``.

    Example::

        person = softbio.load("person-deeplabv3plus").predict("crop.jpg") > 0.5
    """

    name: str
    config: SegmenterConfig = field(repr=False)
    network: SegmenterNetwork = field(repr=False)
    report: SegmenterReport | None = field(default=None, repr=False)

    def require_attributes(self) -> NoReturn:
        """Raise ``ModelError``, since a segmenter has no attribute outputs."""
        raise ModelError(
            f"{self.name} is a segmenter: it outputs a person mask and predicts nothing else. "
            "Choose another model; `softbio models` lists them."
        )

    def preprocess(self, crop: ImageLike) -> torch.Tensor:
        """Return the 3 x H x W input tensor for ``crop``."""
        return self.config.preprocessing(read_image(crop))

    @disable_autocast()
    def predict(self, crop: ImageLike) -> NDArray[np.float32]:
        """Predict the person mask of ``crop``.

        Args:
            crop: A path, a PIL image or a uint8 RGB array.

        Returns:
            Each pixel's probability of belonging to a person, as height x width.

        Raises:
            PictureError: ``crop`` is unreadable or outside the size limits.
        """
        pixels = read_image(crop)
        batch = self.preprocess(pixels)[None].to(next(self.network.parameters()).device)
        with torch.no_grad():
            probabilities = self.network(batch)[0, 0].sigmoid().cpu().numpy()
        return self.config.preprocessing.map_to_crop(
            probabilities, pixels.shape[0], pixels.shape[1]
        )
