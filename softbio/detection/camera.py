"""Detect scene cuts, and estimate the camera's motion between consecutive frames."""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from softbio.detection.optical_flow import track_points
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels

# A scene cut changes the thumbnail by this many grey levels on average, and by this multiple of the
# largest difference in the last _HISTORY_LENGTH frames.
_MIN_CUT_DIFFERENCE = 12
_MIN_CUT_RATIO = 2.5
_HISTORY_LENGTH = 8
# The points that are tracked, as fractions of the frame. Corners would cluster on people.
_GRID = np.mgrid[0.04:0.96:14j, 0.04:0.96:10j].reshape(2, -1).T
# The camera counts as static unless this fraction of the points agree on one motion.
_MIN_INLIER_FRACTION = 0.25
_MAX_INLIER_ERROR = 1.5


class CameraMotion(NamedTuple):
    """A similarity transform of the image, which maps the point z = x + iy to scale * z + shift.

    The argument of the complex ``scale`` is the rotation. Both fields may be arrays.
    """

    scale: complex | np.ndarray = 1
    shift: complex | np.ndarray = 0

    def apply_to_points(self, points: np.ndarray) -> np.ndarray:
        """Transform ``points``, whose last axis is x and y."""
        moved = self.scale * (points[..., 0] + 1j * points[..., 1]) + self.shift
        return np.stack([moved.real, moved.imag], -1)

    def invert(self) -> "CameraMotion":
        return CameraMotion(1 / self.scale, -self.shift / self.scale)

    def select_rows(self, rows: int | np.ndarray) -> "CameraMotion":
        return CameraMotion(*(np.asarray(values)[rows] for values in self))

    @classmethod
    def compose_steps(cls, steps: np.ndarray) -> "CameraMotion":
        """Compose the N x 2 complex ``steps`` into the N + 1 transforms from the first frame."""
        scales = np.cumprod([1, *steps[:, 0]])
        return cls(scales, scales * np.cumsum([0, *(steps[:, 1] / scales[1:])]))


STATIC_CAMERA = CameraMotion()


def estimate_camera_motion(source: np.ndarray, target: np.ndarray, frame: Box) -> CameraMotion:
    """Return the background's motion between two greyscale images, in pixels of ``frame``."""
    points = _GRID * source.shape[::-1]
    moved_points, inlier_mask = track_points(source, target, points)
    min_count = _MIN_INLIER_FRACTION * len(points)
    if inlier_mask.sum() < min_count:
        return STATIC_CAMERA
    matrix, consensus_mask = cv2.estimateAffinePartial2D(
        points[inlier_mask], moved_points[inlier_mask], ransacReprojThreshold=_MAX_INLIER_ERROR
    )
    if consensus_mask.sum() < min_count:
        return STATIC_CAMERA
    shift = complex(*matrix[:, 2]) * frame.height / len(source)
    return CameraMotion(complex(*matrix[:, 0]), shift)


class SceneCutDetector:
    """Detects scene cuts from a thumbnail of every frame."""

    def __init__(self) -> None:
        self._last_thumbnail: np.ndarray | None = None
        self._differences: deque[float] = deque(maxlen=_HISTORY_LENGTH)

    def is_cut(self, thumbnail: Pixels) -> bool:
        previous, self._last_thumbnail = self._last_thumbnail, thumbnail.astype(np.float32)
        if previous is None:
            return False
        difference = float(np.abs(self._last_thumbnail - previous).mean())
        is_cut = bool(self._differences) and difference > max(
            _MIN_CUT_DIFFERENCE, _MIN_CUT_RATIO * max(self._differences)
        )
        self._differences.append(difference)
        return is_cut
