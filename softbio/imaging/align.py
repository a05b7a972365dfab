"""Warp a face from an image to the framing that a model was trained on."""

import cv2
import numpy as np
from pydantic import PositiveInt

from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import Pixels
from softbio.settings import Settings

Point = tuple[float, float]


class FaceFrame(Settings):
    """The size of a data set's aligned faces, and where their landmarks lie."""

    width: PositiveInt
    height: PositiveInt
    #: x and y of the left eye, right eye, nose, and left and right mouth corner.
    landmarks: tuple[Point, Point, Point, Point, Point]


def fit_similarity_transform(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Fit the 2 x 3 similarity transform from the N x 2 points ``source`` to ``target``."""
    # With every point an inlier, this is the least-squares fit.
    return np.asarray(cv2.estimateAffinePartial2D(source, target, ransacReprojThreshold=1e9)[0])


def align_face(pixels: Pixels, landmarks: np.ndarray, frame: FaceFrame) -> Pixels:
    """Warp ``pixels`` so that the five ``landmarks`` match ``frame``. Borders are replicated."""
    template = np.array(frame.landmarks)
    scale = float(np.hypot(*fit_similarity_transform(landmarks, template)[0, :2]))
    if scale < 0.7:  # warpAffine does not low-pass filter, so a large face would alias.
        radius = np.hypot(frame.width, frame.height) / scale
        region = Box.clip(
            [*(landmarks[2] - radius), *(landmarks[2] + radius)], *pixels.shape[1::-1]
        )
        pixels, landmarks = region.crop_image(pixels), landmarks - region[:2]
        size = np.array(pixels.shape[1::-1])
        scaled_size = np.maximum(1, np.rint(size * scale)).astype(int)
        pixels = resize(pixels, int(scaled_size[0]), int(scaled_size[1]))
        landmarks = (landmarks + 0.5) * scaled_size / size - 0.5
    warped = cv2.warpAffine(
        pixels,
        fit_similarity_transform(landmarks, template),
        (frame.width, frame.height),
        flags=cv2.INTER_CUBIC,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return np.asarray(warped, np.uint8)
