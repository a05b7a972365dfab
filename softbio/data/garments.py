"""Garment regions of an image, from a pixel mask or from boxes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from softbio.imaging.boxes import Box


@dataclass(frozen=True)
class GarmentMask:
    """An image file whose pixels are indices into ``classes``."""

    path: Path
    classes: Sequence[str]
    is_exact = True

    def get_mask(self, names: Collection[str], height: int, width: int) -> NDArray[np.bool_]:
        """Return the ``height`` x ``width`` mask of the garments in ``names``."""
        with Image.open(self.path) as image:
            indices = np.asarray(image.resize((width, height), Image.Resampling.NEAREST))
        return np.array([name in names for name in self.classes])[indices]


@dataclass(frozen=True)
class GarmentBoxes:
    """Each garment's name and box."""

    boxes: Sequence[tuple[str, Box]]
    is_exact = False

    def get_mask(self, names: Collection[str], height: int, width: int) -> NDArray[np.bool_]:
        """Return the ``height`` x ``width`` mask of the boxes of the garments in ``names``."""
        mask = np.zeros((height, width), bool)
        for name, box in self.boxes:
            mask[box.y0 : box.y1, box.x0 : box.x1] |= name in names
        return mask


type Garments = GarmentMask | GarmentBoxes
