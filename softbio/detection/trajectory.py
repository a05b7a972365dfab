"""Fit a smooth path to the detections and the optical flow of a finished track."""

from array import array
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from softbio.detection.camera import CameraMotion
from softbio.imaging.boxes import Box

# Standard deviations, in box heights: of a detection's coordinate, of the velocity per second that
# optical flow measures, and of the change within a second of the centre's and the size's velocity.
_DETECTION_STD = 0.03
_FLOW_STD = 0.1
_CENTRE_ACCELERATION_STD = 0.3
_SIZE_ACCELERATION_STD = 0.02
_REWEIGHTING_ITERATIONS = 3
# Flow does not extend a trajectory to a box with less than this fraction inside the frame.
_MIN_VISIBLE_FRACTION = 0.6


@dataclass(eq=False)
class Trajectory:
    """One person's measurements. An index refers to the clip's list of sampled frames."""

    boxes: dict[int, Box] = field(default_factory=dict)
    #: Flattened rows of (index, dx, dy): the optical flow from that frame to the next, in pixels.
    flow: "array[float]" = field(default_factory=lambda: array("d"))

    def add_flow(self, start_index: int, displacements: np.ndarray) -> None:
        """Record the finite rows of ``displacements``, of which the first is at ``start_index``."""
        for index, (dx, dy) in enumerate(displacements.tolist(), start_index):
            if np.isfinite(dx):
                self.flow.extend((index, dx, dy))

    def smooth_boxes(
        self, times: np.ndarray, camera_steps: np.ndarray, frame: Box
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the times that the measurements span, and the N x 4 corners at those.

        They are a robust least-squares fit to the detections and the flow, with a penalty on
        acceleration relative to the background, which also bridges gaps. ``times`` are those of all
        sampled frames, and ``camera_steps`` the ``CameraMotion`` into each from the previous one.
        """
        flow = np.array(self.flow).reshape(-1, 3)
        box_indices, flow_indices = np.array(list(self.boxes)), flow[:, 0].astype(int)
        measured = np.concatenate([box_indices, flow_indices, flow_indices + 1])
        indices = np.arange(measured.min(), measured.max() + 1)
        corners = np.array(list(self.boxes.values()))
        if len(indices) == 1:
            return times[indices], corners
        centres, sizes = (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]
        intervals = np.diff(times[indices])
        box_rows, flow_rows = box_indices - indices[0], flow_indices - indices[0]

        # The fit is in the coordinates of the first frame.
        camera = CameraMotion.compose_steps(camera_steps[indices[1:]])
        stabilisation, zooms = camera.invert(), np.abs(camera.scale).reshape(-1, 1)
        centres = stabilisation.select_rows(box_rows).apply_to_points(centres)
        sizes = sizes / zooms[box_rows]
        heights = np.interp(indices, box_indices, sizes[:, 1])
        origins = np.stack([np.interp(flow_indices, box_indices, axis) for axis in centres.T], 1)
        targets = camera.select_rows(flow_rows).apply_to_points(origins) + flow[:, 1:]
        displacements = stabilisation.select_rows(flow_rows + 1).apply_to_points(targets) - origins

        # Each operator maps a coordinate's values at ``indices`` to a quantity of unit variance.
        position = sparse.eye_array(len(indices), format="csr")
        velocity = sparse.diags_array(1 / intervals) @ (position[1:] - position[:-1])
        acceleration_scales = heights[1:-1] * np.sqrt((intervals[1:] + intervals[:-1]) / 2)
        acceleration = (velocity[1:] - velocity[:-1]) / acceleration_scales[:, None]
        drift = velocity / heights[1:, None] * 0.01  # One detection leaves velocity undetermined.
        box_stds = _DETECTION_STD * heights[box_rows]
        size_prior = sparse.vstack([acceleration / _SIZE_ACCELERATION_STD, drift])
        fitted_sizes = _fit_robustly(position[box_rows], sizes, box_stds, size_prior)
        # Partial occlusion shifts a box's centre by half of the error in its size.
        box_stds = np.hypot(box_stds, np.linalg.norm(sizes - fitted_sizes[box_rows], axis=1) / 2)
        sizes = fitted_sizes.clip(sizes.min(0), sizes.max(0))
        centres = _fit_robustly(
            sparse.vstack([position[box_rows], velocity[flow_rows]]),
            np.vstack([centres, displacements / intervals[flow_rows, None]]),
            np.concatenate([box_stds, _FLOW_STD * heights[flow_rows]]),
            sparse.vstack([acceleration / _CENTRE_ACCELERATION_STD, drift]),
        )
        centres, sizes = camera.apply_to_points(centres), sizes * zooms
        # At least 2 x 2 pixels of each box stay inside the frame, so that it can be cropped.
        starts = np.rint(centres - sizes / 2).clip(0, np.subtract(frame[2:], 2))
        stops = np.rint(centres + sizes / 2).clip(starts + 2, frame[2:])
        visible_mask = (stops - starts).prod(1) >= _MIN_VISIBLE_FRACTION * sizes.prod(1)
        visible_mask[box_rows] = True
        first, last = np.flatnonzero(visible_mask)[[0, -1]]
        rows = slice(first, last + 1)
        return times[indices[rows]], np.hstack([starts, stops])[rows].astype(int)


def _fit_robustly(
    operator: sparse.sparray, targets: np.ndarray, stds: np.ndarray, prior: sparse.sparray
) -> np.ndarray:
    """Return the x for which ``operator @ x`` is near ``targets`` and ``prior @ x`` is near 0."""
    weights = 1 / stds**2
    for _ in range(_REWEIGHTING_ITERATIONS):
        weighted = operator.T @ sparse.diags_array(weights)
        solution = spsolve((weighted @ operator + prior.T @ prior).tocsc(), weighted @ targets)
        squared_errors = ((operator @ solution - targets) ** 2).sum(1)
        weights = 1 / (stds**2 + squared_errors / 4)
    return np.asarray(solution)
