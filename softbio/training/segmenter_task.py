"""Training task for person segmentation."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from softbio.data.dataset import Dataset
from softbio.data.masks import SOURCE_GROUP, read_image_and_mask
from softbio.imaging.preprocess import Preprocessing, to_batch, to_device
from softbio.imaging.read import Pixels
from softbio.models.config import SegmenterConfig
from softbio.training import augment
from softbio.training.face_augment import simulate_camera
from softbio.training.image_cache import load_cached_images
from softbio.training.recipe import SegmenterRecipe
from softbio.training.task import (
    VALIDATION_LOSS,
    compute_balancing_weights,
    get_common_config_fields,
    run_in_batches,
    sample_systematically,
)
from softbio.training.warm_start import build_network

# Centre x, centre y and width of a UTKFace-style tight crop, as fractions of a CelebA frame.
_CLOSE_UP = (0.5, 0.61, 0.42)


class SegmenterTask:
    def __init__(self, recipe: SegmenterRecipe, dataset: Dataset, work_directory: Path) -> None:
        self._recipe = recipe
        train = dataset.get_split("train")
        self._weights = compute_balancing_weights(train.groups[SOURCE_GROUP], recipe.source_balance)
        self._is_face = np.char.endswith(train.groups[SOURCE_GROUP], "faces")
        self.config = SegmenterConfig(
            **get_common_config_fields(recipe, dataset), architecture=recipe.architecture
        )
        self.network = build_network(recipe, self.config)
        self._train, self._validation = (
            _load_masked_canvases(split, recipe.preprocessing, work_directory)
            for split in (train, dataset.get_split("validation"))
        )

    def get_frozen_layers(self, epoch: int) -> list[nn.Module]:
        return []

    def sample_rows(self, epoch: int, rng: np.random.Generator) -> np.ndarray:
        return sample_systematically(self._weights, self._recipe.epoch_pictures, rng)

    def build_batch(
        self, rows: np.ndarray, epoch: int, device: torch.device
    ) -> tuple[torch.Tensor, torch.Tensor]:
        recipe, rng = self._recipe, np.random.default_rng(int(torch.randint(2**62, ())))
        canvases = self._train[rows]
        for row in np.flatnonzero(self._is_face[rows] & (rng.random(len(rows)) < recipe.close_up)):
            canvases[row] = _crop_close_up(canvases[row], rng)
        images, masks = to_batch(canvases, device).split(3, 1)
        images = augment.jitter_colour(images, *[recipe.augmentation.colour] * 3)
        stacked = torch.cat([recipe.preprocessing.normalise_batch(images), masks], 1)
        warp = augment.Affine.sample_random(len(rows), recipe.augmentation, recipe.preprocessing)
        images, masks = warp(stacked, *stacked.shape[2:]).split(3, 1)
        return images, masks

    def compute_loss(self, outputs: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        """Return cross-entropy plus a per-image soft IoU loss, which preserves small masks."""
        iou = _compute_iou(outputs.float().sigmoid(), masks)
        return functional.binary_cross_entropy_with_logits(outputs.float(), masks) + 1 - iou

    def run_validation(self, epoch: int, device: torch.device) -> dict[str, float]:
        images, to_input = self._validation, self._recipe.preprocessing.to_input
        outputs = run_in_batches(
            lambda rows: self.network(to_input(images[rows, ..., :3], device)),
            len(images),
            self._recipe.batch_size,
        )
        masks = to_device(device, images[:, None, ..., 3] / np.float32(255))
        iou = _compute_iou((outputs > 0).float(), masks)
        return {VALIDATION_LOSS: float(self.compute_loss(outputs, masks)), "IoU": float(iou)}


def _compute_iou(predictions: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    intersection = (predictions * masks).sum((1, 2, 3))
    return ((intersection + 1) / ((predictions + masks).sum((1, 2, 3)) - intersection + 1)).mean()


def _load_masked_canvases(
    dataset: Dataset, preprocessing: Preprocessing, work_directory: Path
) -> Pixels:
    """Return each image's canvas, with its mask as a fourth channel."""
    mask_preprocessing = preprocessing.model_copy(update={"mean": (0, 0, 0)})

    def read_canvas(row: int) -> Pixels:
        pixels, mask = read_image_and_mask(dataset, row)
        mask_image = np.dstack([mask.astype(np.uint8) * 255] * 3)
        return np.dstack(
            [preprocessing.to_canvas(pixels), mask_preprocessing.to_canvas(mask_image)[..., 0]]
        )

    return load_cached_images(dataset, preprocessing, read_canvas, work_directory)


def _crop_close_up(canvas: Pixels, rng: np.random.Generator) -> Pixels:
    """Crop ``canvas`` like the age model's input: tightly, and often at a simulated distance."""
    height, width = canvas.shape[:2]
    x, y, fraction = _CLOSE_UP + rng.uniform((-0.06, -0.08, -0.04), (0.06, 0.02, 0.2))
    top, left = round((y - fraction / 2) * height), round((x - fraction / 2) * width)
    crop = canvas[top : top + round(fraction * height), left : left + round(fraction * width)]
    close_up = np.asarray(cv2.resize(crop, (width, height)), np.uint8)
    if rng.random() < 0.7:
        close_up[..., :3] = simulate_camera(
            close_up[..., :3], rng.uniform(2, 12), rng.uniform(0, 5), rng
        )
    return close_up
