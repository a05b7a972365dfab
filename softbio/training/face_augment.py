"""Face augmentation, whose severity increases with distance."""

import cv2
import numpy as np
import torch

from softbio.imaging.align import FaceFrame
from softbio.imaging.distance import Sensor, simulate_face_capture
from softbio.imaging.occluders import TRAINING_OCCLUDERS, draw_occluder
from softbio.imaging.preprocess import Normalisation, Preprocessing, to_batch
from softbio.imaging.read import Pixels
from softbio.training.augment import Affine, degrade_images, jitter_colour
from softbio.training.recipe_sections import Augmentation, FaceAugmentation, Warp

# Per distance range of the paper: its upper bound in metres, and its factor on blur and noise.
_SEVERITY_BY_DISTANCE = ((3.0, 0.3), (6.5, 0.7), (np.inf, 1.0))
# A low-resolution input may have been upscaled with any of these methods.
_UPSCALE_INTERPOLATIONS = (cv2.INTER_CUBIC, cv2.INTER_CUBIC, cv2.INTER_LINEAR, cv2.INTER_LANCZOS4)
# The maximum length of motion blur, as a fraction of the face width.
_MAX_MOTION_FRACTION = 0.05
_DISTANCE_JITTER = 0.07
# The maximum horizontal shift of the face centre under yaw, as a fraction of the face width.
_MAX_YAW_SHIFT = 0.14
# A CutMix patch is aligned to a grid with this many cells per side. Its size is in cells.
_GRID_SIZE = 8
_PATCH_SIZE_RANGE = (3, 7)
_UNNORMALISED = Normalisation(mean=(0, 0, 0), std=(1, 1, 1))


def apply_covering_and_yaw(
    face: Pixels, frame: FaceFrame, settings: FaceAugmentation, rng: np.random.Generator
) -> Pixels:
    """Randomly draw an occluder on the aligned ``face``, and warp it to simulate yaw."""
    if rng.random() < settings.covering:
        face = draw_occluder(face, frame, TRAINING_OCCLUDERS, rng)
    if rng.random() < settings.turn:
        x, y = np.meshgrid(*(np.arange(side, dtype=np.float32) for side in face.shape[1::-1]))
        width = face.shape[1]
        x += rng.uniform(-_MAX_YAW_SHIFT, _MAX_YAW_SHIFT) * 4 * x * (1 - x / width)
        face = np.asarray(cv2.remap(face, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))
    return face


def apply_cutmix(batch: torch.Tensor, probability: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Paste a patch of the previous row into each image with ``probability`` (Yun et al., 2019).

    Return the mixed ``batch`` and the patch masks.
    """
    extent = torch.randint(*_PATCH_SIZE_RANGE, (2, len(batch), 1))
    start = (torch.rand(extent.shape) * (_GRID_SIZE + 1 - extent)).floor()
    rows, columns = (
        (start[axis] <= cells) & (cells < start[axis] + extent[axis])
        for axis, cells in enumerate(torch.arange(n) * _GRID_SIZE // n for n in batch.shape[2:])
    )
    row_mask = torch.rand(len(batch), 1, 1) < probability
    patch_masks = (row_mask & rows[:, :, None] & columns[:, None])[:, None].to(batch)
    return batch.lerp(batch.roll(1, 0), patch_masks), patch_masks


def transplant_faces(
    batch: torch.Tensor, row_mask: torch.Tensor, probabilities: torch.Tensor, frame: FaceFrame
) -> torch.Tensor:
    """Blend the faces of ``row_mask`` into other rows' hair and background, to decorrelate them.

    Backgrounds come mostly from rows with low ``probabilities``, since a tight crop has none.
    """
    (left, eye_y), (right, _), *_ = frame.landmarks
    y = (torch.linspace(0, frame.height, batch.shape[2]) - eye_y) / (right - left)
    x = (torch.linspace(0, frame.width, batch.shape[3]) - (left + right) / 2) / (right - left)
    radius = torch.hypot(x / 1.05, (y[:, None] - 0.55) / 1.25)
    face_mask = ((1.1 - radius) / 0.25).clamp(0, 1)
    background_rows = torch.multinomial((1.01 - probabilities) ** 4, len(batch), replacement=True)
    alpha = torch.where(row_mask[:, None, None, None], face_mask, 1).to(batch)
    return batch[background_rows].lerp(batch, alpha)


def warp_and_jitter_colour(
    faces: Pixels, settings: FaceAugmentation, preprocessing: Preprocessing
) -> Pixels:
    """Warp the N x H x W x 3 ``faces`` and jitter their colours, with the generic transforms."""
    geometry = settings.model_dump(include={"flip", "scale", "shift", "rotation"})
    warp = Affine.sample_random(len(faces), Warp(**geometry, padding="border"), preprocessing)
    batch = warp(to_batch(faces), *faces.shape[1:3])
    batch = jitter_colour(batch, 2 * settings.colour, 0, settings.brightness, settings.colour / 4)
    batch, _ = degrade_images(
        batch, Augmentation(grey=settings.grey, dark=settings.dark), _UNNORMALISED
    )
    return (batch * 255).round().byte().permute(0, 2, 3, 1).contiguous().numpy()


def degrade_face(
    face: Pixels,
    metres: float | None,
    simulate: bool,
    settings: FaceAugmentation,
    rng: np.random.Generator,
) -> Pixels:
    """Randomly occlude ``face`` in place, then apply camera blur and noise for ``metres``.

    If ``metres`` is None, only the occlusion applies. ``simulate`` also lowers the resolution.
    """
    severity = next(
        factor for max_metres, factor in _SEVERITY_BY_DISTANCE if (metres or 0) <= max_metres
    )
    if rng.random() < settings.occlusion:
        _apply_occlusion(face, rng)
    if metres is None:
        return face
    if rng.random() < settings.motion_blur * severity:
        face = _apply_motion_blur(face, rng)
    noise = rng.uniform(0, settings.noise * severity)
    if not simulate:
        return Sensor(blur=0.2, noise=noise, jpeg_quality=95).simulate_capture(face, rng)
    return simulate_camera(face, metres * (1 + rng.uniform(-1, 1) * _DISTANCE_JITTER), noise, rng)


def simulate_camera(face: Pixels, metres: float, noise: float, rng: np.random.Generator) -> Pixels:
    """Capture ``face`` at ``metres`` with a random sensor, and upscale it to its input size."""
    sensor = Sensor(rng.uniform(0.25, 0.75), noise, int(rng.integers(62, 96)))
    interpolation = _UPSCALE_INTERPOLATIONS[rng.integers(len(_UPSCALE_INTERPOLATIONS))]
    downscaled = simulate_face_capture(face, metres, sensor, rng)
    return np.asarray(cv2.resize(downscaled, face.shape[1::-1], interpolation=interpolation))


def _apply_occlusion(face: Pixels, rng: np.random.Generator) -> None:
    size = np.array(face.shape[:2])
    extent = np.rint(size * rng.uniform(0.15, 0.4, 2)).astype(int)
    top, left = rng.integers(size - extent)
    face[top : top + extent[0], left : left + extent[1]] = rng.integers(256, size=3)


def _apply_motion_blur(face: Pixels, rng: np.random.Generator) -> Pixels:
    radius = max(1, round(_MAX_MOTION_FRACTION * face.shape[1] / 2))
    dx, dy = rng.integers(-radius, radius + 1, 2).tolist()
    kernel = np.zeros((2 * radius + 1, 2 * radius + 1), np.float32)
    cv2.line(kernel, (radius - dx, radius - dy), (radius + dx, radius + dy), (1,))
    return np.asarray(cv2.filter2D(face, -1, kernel / kernel.sum()))
