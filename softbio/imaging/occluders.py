"""Synthetic occluders for aligned faces: one set for training, and one held out for tests."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from softbio.imaging.align import FaceFrame
from softbio.imaging.read import Pixels

#: Takes each pixel's x and y, in eye distances from the eyes' midpoint, the skin colour and a
#: random generator. Returns the occlusion mask and the occluder's colours.
type Occluder = Callable[
    [np.ndarray, np.ndarray, np.ndarray, np.random.Generator], tuple[np.ndarray, np.ndarray]
]

_COMMON_MASK_COLOURS = ((160, 200, 225), (235, 235, 235), (25, 25, 28), (130, 190, 180))


def draw_occluder(
    face: Pixels, frame: FaceFrame, occluders: Sequence[Occluder], rng: np.random.Generator
) -> Pixels:
    """Draw a random one of ``occluders`` on ``face``, which is aligned to ``frame``.

    ``face`` may have any size.
    """
    height, width = face.shape[:2]
    left, right = np.array(frame.landmarks[:2]) * (width / frame.width, height / frame.height)
    eye_distance = right[0] - left[0]
    x0, y0 = (left + right) / 2 + rng.uniform(-0.04, 0.04, 2) * eye_distance
    x, y = np.meshgrid(
        (np.arange(width) - x0) / eye_distance, (np.arange(height) - y0) / eye_distance
    )
    skin_colour = np.median(face[(np.abs(x) < 0.6) & (y > 0.2) & (y < 0.6)], axis=0)
    mask, colours = occluders[int(rng.integers(len(occluders)))](x, y, skin_colour, rng)
    alpha = cv2.GaussianBlur(mask.astype(np.float32), (3, 3), 0)[..., None]
    return np.asarray(face + alpha * (colours - face)).clip(0, 255).astype(np.uint8)


def _draw_face_mask(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    top, slope, half_width, chin = rng.uniform((0.15, 0, 0.9, 1.5), (0.45, 0.3, 1.25, 1.9))
    depth = y - top - slope * np.abs(x)
    roundness = rng.uniform(1.5, 5)
    inside = np.abs(x / half_width) ** roundness + np.abs((y - top) / (chin - top)) ** roundness < 1
    straps = (np.abs(depth + 0.35 * (np.abs(x) - half_width)) < 0.025) & (
        np.abs(x) > 0.9 * half_width
    )
    common_colour = np.array(_COMMON_MASK_COLOURS[rng.integers(len(_COMMON_MASK_COLOURS))])
    common_colour = common_colour + rng.uniform(-15, 15, 3)
    colour = common_colour if rng.random() < 0.6 else rng.uniform(0, 255, 3)
    shade = rng.uniform(0, 0.1) * np.sin(depth * rng.uniform(12, 30)) - 0.2 * x**2
    if rng.random() >= 0.65:
        shade = np.zeros_like(shade)
    mask = (depth > 0) & inside
    if rng.random() < 0.5:
        mask |= straps
    return mask, _apply_shading(colour, shade)


def _draw_scarf(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    top, wave, tilt = rng.uniform((0.25, 0, -0.2), (0.85, 0.08, 0.2))
    depth = y - top - wave * np.sin(3 * x + rng.uniform(0, 6)) - tilt * x
    stripes = np.sin((depth + rng.uniform(-1, 1) * x) * rng.uniform(4, 25)) > 0
    first_colour, second_colour = rng.uniform(0, 1, (2, 3)) * rng.uniform(40, 255, (2, 1))
    if rng.random() >= 0.6:
        stripes = np.zeros_like(stripes)
    colours = np.where(stripes[..., None], first_colour, second_colour)
    weave = cv2.resize(rng.normal(size=(rng.integers(4, 48),) * 2), x.shape[::-1])
    return depth > 0, _apply_shading(colours, weave * rng.uniform(0, 0.2))


def _draw_sunglasses(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    half_width, half_height, roundness = rng.uniform((0.36, 0.22, 2), (0.48, 0.4, 4))
    lenses = (
        np.abs((np.abs(x) - 0.52) / half_width) ** roundness + np.abs(y / half_height) ** roundness
        < 1
    )
    arms = np.abs(y + half_height / 2) < rng.uniform(0.02, 0.05)
    tint = rng.uniform(0.5, 1, 3) * rng.uniform(5, 80)
    return lenses | (arms & (np.abs(x) < 1.15)), _apply_shading(tint, y * rng.uniform(0, 2))


def _draw_bandana(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    top, spacing = rng.uniform((0.25, 0.15), (0.45, 0.3))
    dots = np.hypot(x % spacing - spacing / 2, y % spacing - spacing / 2) < spacing / 4
    colours = np.where(dots[..., None], 240, rng.uniform(0, 180, 3))
    return (y > top) & (y < 2.4 - 1.4 * np.abs(x)), colours


def _draw_hand(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    x = x * rng.choice([-1, 1])
    fingers = (y - rng.uniform(0.4, 0.6) - rng.uniform(-0.3, 0.3) * x) / 0.28
    finger_offset = fingers % 1 - 0.5
    mask = (fingers > 0) & (fingers < 4) & (x < 0.8 - finger_offset**2 / 2)
    return mask, _apply_shading(skin_colour, 0.05 - 1.6 * finger_offset**2)


def _draw_bar(
    x: np.ndarray, y: np.ndarray, skin_colour: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    return (np.abs(y) < rng.uniform(0.2, 0.3)) & (np.abs(x) < 1), np.zeros(3)


def _apply_shading(colour: np.ndarray, shade: np.ndarray) -> np.ndarray:
    return colour * (1 + shade[..., None])


TRAINING_OCCLUDERS: tuple[Occluder, ...] = (
    _draw_face_mask,
    _draw_face_mask,
    _draw_scarf,
    _draw_sunglasses,
)
#: A dotted bandana, a hand over the mouth and a bar over the eyes.
HELD_OUT_OCCLUDERS: tuple[Occluder, ...] = (_draw_bandana, _draw_hand, _draw_bar)
