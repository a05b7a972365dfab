"""Track boxes across frames by position and motion. Appearance is never compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.optimize import linear_sum_assignment

from softbio.detection.camera import STATIC_CAMERA, CameraMotion
from softbio.imaging.boxes import Box

#: A person who is occluded for longer gets a new track.
MAX_GAP_SECONDS = 2.0

# Standard deviations, in box heights: of a box coordinate, of the initial velocity per second, and
# of the velocity's change within a second.
_MEASUREMENT_STD = 0.04
_VELOCITY_STD = 0.8
_ACCELERATION_STD = 0.3
# The standard deviation of a velocity that optical flow measures, in box heights per second.
_FLOW_STD = 0.2
# Subtracted from the distance of a box and a track that optical flow carries onto each other.
_FLOW_BONUS = 15
# The squared Mahalanobis distance beyond which a box cannot match a track.
_GATING_THRESHOLD = 18
# The squared Mahalanobis distance beyond which a box's top or bottom counts as occluded.
_OCCLUSION_THRESHOLD = 6
# The cost of leaving a box without a track.
_UNMATCHED_COST = 8
# A track with this many boxes is established, and is matched before the others.
_MIN_ESTABLISHED_HITS = 3
# The seconds within which a second box must follow the first.
_CONFIRMATION_TIMEOUT = 0.4
# A box is at the frame's edge within this fraction of its height.
_EDGE_FRACTION = 0.04


@dataclass(eq=False)
class _KalmanTrack:
    """A constant-velocity Kalman filter on a box's horizontal centre, top and bottom."""

    track_id: int
    box: Box
    last_seen_time: float
    #: 2 x 3: the positions and the velocities.
    state: np.ndarray
    #: 2 x 2, in squared box heights. The three coordinates have the same covariance.
    covariance: np.ndarray
    hit_count: int = 1

    @classmethod
    def from_box(cls, track_id: int, box: Box, time: float) -> "_KalmanTrack":
        state = np.stack([_to_measurement(box), np.zeros(3)])
        return cls(track_id, box, time, state, np.diag([_MEASUREMENT_STD, _VELOCITY_STD]) ** 2)

    @property
    def predicted_box(self) -> Box:
        (x, top, bottom), half_width = self.state[0], self.box.width / 2
        return Box(
            round(x - half_width), round(top), round(x + half_width), round(max(bottom, top + 1))
        )

    def predict(self, elapsed: float, camera: CameraMotion) -> None:
        transition = np.array([[1, elapsed], [0, 1]])
        noise = _ACCELERATION_STD**2 * np.array(
            [[elapsed**3 / 3, elapsed**2 / 2], [elapsed**2 / 2, elapsed]]
        )
        (x, top, bottom), velocities = transition @ self.state
        (x, top), (foot_x, bottom) = camera.apply_to_points(np.array([[x, top], [x, bottom]]))
        self.state = np.array([((x + foot_x) / 2, top, bottom), velocities * abs(camera.scale)])
        self.covariance = transition @ self.covariance @ transition.T + noise

    def update_state(self, box: Box, time: float) -> None:
        innovation = _to_measurement(box) - self.state[0]
        height = max(self.box.height, box.height)
        vertical_distances = (innovation[1:] / height) ** 2 / self.variance
        if vertical_distances.max() > _OCCLUSION_THRESHOLD > vertical_distances.min():
            # The occluded edge takes the visible edge's innovation.
            innovation[1:] = innovation[1 + vertical_distances.argmin()]
        gain = self.covariance[:, 0] / self.variance
        self.state = self.state + np.outer(gain, innovation)
        self.covariance = self.covariance - np.outer(gain, self.covariance[0])
        self.box, self.last_seen_time, self.hit_count = box, time, self.hit_count + 1

    def update_velocity(self, velocity: np.ndarray) -> None:
        """Correct the state by a measured ``velocity`` (x, y), unless it is NaN."""
        if np.isfinite(velocity).all():
            gain = self.covariance[:, 1] / (self.covariance[1, 1] + _FLOW_STD**2)
            self.state = self.state + np.outer(gain, velocity[[0, 1, 1]] - self.state[1])
            self.covariance = self.covariance - np.outer(gain, self.covariance[1])

    @property
    def variance(self) -> float:
        return float(self.covariance[0, 0] + _MEASUREMENT_STD**2)

    def is_spurious(self, time: float) -> bool:
        """Return whether no second box has confirmed the track by ``time``.

        Its velocity is unknown, so it would match any box.
        """
        return self.hit_count == 1 and time - self.last_seen_time > _CONFIRMATION_TIMEOUT

    def has_exited(self, frame: Box) -> bool:
        """Return whether the track is leaving ``frame`` at an edge, or is predicted outside it."""
        (x, y, _), (velocity_x, *vertical_velocities) = self.state
        velocity_y = np.mean(vertical_velocities)
        margin, min_speed = _EDGE_FRACTION * self.box.height, 0.15 * self.box.height
        exits_horizontally = (self.box.x0 <= margin and velocity_x < -min_speed) or (
            self.box.x1 >= frame.x1 - margin and velocity_x > min_speed
        )
        exits_vertically = (self.box.y0 <= margin and velocity_y < -min_speed) or (
            self.box.y1 >= frame.y1 - margin and velocity_y > min_speed
        )
        return exits_horizontally or exits_vertically or not (0 <= x <= frame.x1 and y <= frame.y1)


class Tracker:
    """Assigns a track id to each box of each frame."""

    def __init__(self) -> None:
        self._tracks: list[_KalmanTrack] = []
        self._next_track_id, self._time = 0, 0.0

    def update_tracks(
        self,
        time: float,
        boxes: Sequence[Box],
        frame: Box,
        camera: CameraMotion = STATIC_CAMERA,
        forward_flow: Mapping[int, np.ndarray] | None = None,
        backward_flow: np.ndarray | None = None,
    ) -> list[int | None]:
        """Return the track id of each of ``boxes``.

        The id is None for a box around two people, which the detector returns when they cross.
        ``camera`` is the background's motion since the last call.
        ``forward_flow`` has the displacement since then of that call's boxes, by track id, and
        ``backward_flow`` that of each of ``boxes``. Both are NaN where optical flow failed.
        """
        tracks = [track for track in self._tracks if time - track.last_seen_time <= MAX_GAP_SECONDS]
        elapsed = time - self._time
        for track in tracks:
            track.predict(elapsed, camera)
        if backward_flow is None:
            backward_flow = np.full((len(boxes), 2), np.nan)
        centres = np.reshape([box.centre for box in boxes], (-1, 2))
        velocities = (centres - camera.apply_to_points(centres - backward_flow)) / (
            elapsed or np.nan
        )
        established = [track for track in tracks if track.hit_count >= _MIN_ESTABLISHED_HITS]
        tentative = [track for track in tracks if track.hit_count < _MIN_ESTABLISHED_HITS]
        rows = _find_unmerged_rows(boxes, [track.predicted_box for track in established])
        track_by_row: dict[int, _KalmanTrack] = {}
        for group in (established, tentative):
            unmatched_rows = [row for row in rows if row not in track_by_row]
            if group and unmatched_rows:
                unmatched, flow = (
                    [boxes[row] for row in unmatched_rows],
                    backward_flow[unmatched_rows],
                )
                ious = _compute_flow_ious(group, unmatched, forward_flow or {}, flow)
                costs = _compute_costs(group, unmatched, velocities[unmatched_rows], ious)
                track_by_row |= _assign_boxes(group, unmatched_rows, costs)
        for row in rows:
            if row in track_by_row:
                track_by_row[row].update_state(boxes[row], time)
            else:
                track_by_row[row] = _KalmanTrack.from_box(self._next_track_id, boxes[row], time)
                self._next_track_id += 1
                tracks.append(track_by_row[row])
            track_by_row[row].update_velocity(velocities[row])
        self._tracks = [
            track
            for track in tracks
            if track.last_seen_time == time
            or not (track.has_exited(frame) or track.is_spurious(time))
        ]
        self._time = time
        return [
            track_by_row[row].track_id if row in track_by_row else None for row in range(len(boxes))
        ]


def _assign_boxes(
    tracks: Sequence[_KalmanTrack], rows: list[int], costs: np.ndarray
) -> dict[int, _KalmanTrack]:
    pairs = zip(*linear_sum_assignment(costs.clip(max=_UNMATCHED_COST)), strict=True)
    return {
        rows[index]: tracks[column] for index, column in pairs if np.isfinite(costs[index, column])
    }


def _compute_flow_ious(
    tracks: Sequence[_KalmanTrack],
    boxes: Sequence[Box],
    forward_flow: Mapping[int, np.ndarray],
    backward_flow: np.ndarray,
) -> np.ndarray:
    """Return boxes x tracks: the lower IoU of the two directions of flow, or 0 without flow."""
    corners = np.reshape(boxes, (-1, 1, 4))
    track_corners = np.reshape([track.box for track in tracks], (-1, 4))
    shifts = np.reshape(
        [forward_flow.get(track.track_id, (np.nan,) * 2) for track in tracks], (-1, 2)
    )
    forward_ious = _compute_ious(corners, track_corners + np.tile(shifts, 2))
    backward_ious = _compute_ious(corners - np.tile(backward_flow, 2)[:, None], track_corners)
    return np.nan_to_num(np.minimum(forward_ious, backward_ious))


def _compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the IoU of two broadcastable arrays whose last axis has a box's corners."""
    intersections = _compute_intersections(first, second)
    total_areas = sum(_compute_intersections(corners, corners) for corners in (first, second))
    return np.asarray(intersections / (total_areas - intersections))


def _compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    sizes = np.minimum(first, second)[..., 2:] - np.maximum(first, second)[..., :2]
    return np.asarray(sizes.clip(0).prod(-1))


def _compute_costs(
    tracks: Sequence[_KalmanTrack],
    boxes: Sequence[Box],
    velocities: np.ndarray,
    flow_ious: np.ndarray,
) -> np.ndarray:
    """Return boxes x tracks: twice the negative log likelihood, or infinity outside the gate."""
    measurements = np.array([_to_measurement(box) for box in boxes])
    positions = np.array([track.state[0] for track in tracks])
    variances = np.array([track.variance for track in tracks])
    box_heights = np.array([box.height for box in boxes])[:, None]
    track_heights = np.array([track.box.height for track in tracks])
    scales = np.maximum(box_heights, track_heights) ** 2 * variances
    horizontal, top, bottom = (measurements.T[..., None] - positions.T[:, None]) ** 2 / scales
    track_velocities = np.array([track.state[1, 0] for track in tracks])
    velocity_variances = np.array([track.covariance[1, 1] + _FLOW_STD**2 for track in tracks])
    velocity_errors = np.nan_to_num((velocities[:, :1] - track_velocities) / box_heights)
    distances = (
        horizontal
        + velocity_errors**2 / velocity_variances
        + np.minimum(top, bottom)
        + np.maximum(top, bottom).clip(max=_OCCLUSION_THRESHOLD)
    )
    distances -= _FLOW_BONUS * flow_ious**2
    ratios = box_heights / track_heights
    gate_mask = (ratios > 0.45) & (ratios < 2.2) & (distances < _GATING_THRESHOLD)
    return np.where(gate_mask, distances + 3 * np.log(variances), np.inf)


def _find_unmerged_rows(boxes: Sequence[Box], predicted_boxes: Sequence[Box]) -> list[int]:
    """Return the indices of the ``boxes`` that do not enclose two ``predicted_boxes``."""
    corners, predicted = np.reshape(boxes, (-1, 1, 4)), np.reshape(predicted_boxes, (-1, 4))
    overlap_mask = 2 * _compute_intersections(corners, predicted) > [
        box.area for box in predicted_boxes
    ]
    return [
        row
        for row, (box, mask) in enumerate(zip(boxes, overlap_mask, strict=True))
        if not _is_merged_box(
            box, [predicted_boxes[index] for index in np.flatnonzero(mask).tolist()]
        )
    ]


def _is_merged_box(box: Box, overlapping: Sequence[Box]) -> bool:
    """Return whether ``box`` fits the union of two of ``overlapping`` better than any one."""
    max_single_iou = max(map(box.compute_iou, overlapping), default=0)
    pair_ious = (
        box.compute_iou(first.compute_union(second))
        for first, second in combinations(overlapping, 2)
    )
    return max(pair_ious, default=0) > max(0.6, max_single_iou + 0.1)


def _to_measurement(box: Box) -> np.ndarray:
    return np.array([box.centre[0], box.y0, box.y1], float)
