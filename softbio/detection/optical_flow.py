"""Carry boxes through consecutive frames by median flow (Kalal et al., 2010)."""

from collections.abc import Sequence
from itertools import pairwise, product

import cv2
import numpy as np

from softbio.imaging.boxes import Box

# The sampled points, as fractions of a box. They cover the torso, since limbs swing.
_GRID = np.array(list(product(np.linspace(0.3, 0.7, 4), np.linspace(0.12, 0.6, 6))))
_WINDOW_SIZE = (9, 9)
# A point is an inlier if the reverse flow returns it to within this many pixels.
_MAX_ROUND_TRIP_ERROR = 1.0
# A box with fewer inliers is lost.
_MIN_INLIER_COUNT = 5


def compute_box_flow(images: Sequence[np.ndarray], boxes: Sequence[Box], frame: Box) -> np.ndarray:
    """Return boxes x steps x 2: each box's displacement from each of ``images`` to the next.

    ``images`` are greyscale, at any resolution, and ``boxes`` are in the first. Coordinates are in
    pixels of ``frame``. A box's displacements are NaN from the step at which it is lost.
    """
    flow = np.full((len(boxes), len(images) - 1, 2), np.nan)
    scale = np.divide(images[0].shape[::-1], frame[2:])
    corners = np.reshape(boxes, (-1, 2, 1, 2)) * scale
    points = corners[:, 0] + _GRID * (corners[:, 1] - corners[:, 0])
    rows = np.arange(len(boxes))
    for step, (source, target) in enumerate(pairwise(images)):
        if not len(rows):
            break
        moved_points, inlier_mask = track_points(source, target, points)
        keep_mask = inlier_mask.sum(1) >= _MIN_INLIER_COUNT
        vectors = np.where(inlier_mask[..., None], moved_points - points, np.nan)[keep_mask]
        displacements = np.nanmedian(vectors, 1) if keep_mask.any() else np.empty((0, 2))
        rows, points = rows[keep_mask], points[keep_mask] + displacements[:, None]
        flow[rows, step] = displacements / scale
    return flow


def track_points(
    source: np.ndarray, target: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of ``points`` in ``target``, and the mask of the reliable ones."""
    moved_points = _run_lucas_kanade(source, target, points)
    errors = np.linalg.norm(_run_lucas_kanade(target, source, moved_points) - points, axis=-1)
    return moved_points, errors < _MAX_ROUND_TRIP_ERROR


def _run_lucas_kanade(source: np.ndarray, target: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the positions of ``points`` in ``target``, or -inf on failure."""
    inputs = np.nan_to_num(points, neginf=-1e4).reshape(-1, 2).astype(np.float32)
    outputs, status, _ = cv2.calcOpticalFlowPyrLK(
        source, target, inputs, inputs.copy(), winSize=_WINDOW_SIZE
    )
    return np.where(status, outputs, -np.inf).reshape(points.shape)
