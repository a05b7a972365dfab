"""Optical flow, and the smooth path that is fitted to it."""

import cv2
import numpy as np
import pytest

from softbio.detection.camera import STATIC_CAMERA, CameraMotion
from softbio.detection.optical_flow import compute_box_flow
from softbio.detection.trajectory import Trajectory
from softbio.imaging.boxes import Box

FRAME_BOX = Box(0, 0, 640, 480)
PERSON_BOX = Box(100, 100, 160, 260)
TIMES = np.arange(40) / 10
STATIC_STEPS = np.array([STATIC_CAMERA] * 40, complex)


def test_flow_is_in_frame_pixels_and_nan_without_texture():
    noise = np.random.default_rng(0).integers(256, size=(240, 320), dtype=np.uint8)
    image = cv2.GaussianBlur(noise, (0, 0), 1.5)
    image[:, 200:] = 128
    images = [np.roll(image, (-step, 3 * step), (0, 1)) for step in range(4)]
    textured, blank = compute_box_flow(images, [PERSON_BOX, PERSON_BOX.shift_by(420, 0)], FRAME_BOX)
    assert textured == pytest.approx(np.tile([6, -2], (3, 1)), abs=0.2)
    assert np.isnan(blank).all()


def test_smoothing_bridges_gap_and_suppresses_outlier():
    expected = [PERSON_BOX.shift_by(8 * index, 0) for index in range(40)]
    trajectory = Trajectory({index: expected[index] for index in (0, 5, 10, 15, 30, 35, 39)})
    trajectory.boxes[10] = expected[10]._replace(y1=180)
    times, boxes = trajectory.smooth_boxes(TIMES, STATIC_STEPS, FRAME_BOX)
    assert times.tolist() == TIMES.tolist()
    assert np.abs(boxes - expected).max() < 8


def test_flow_extends_trajectory_until_box_leaves_frame():
    trajectory = Trajectory({0: PERSON_BOX})
    trajectory.add_flow(0, np.tile([-20.0, 0], (12, 1)))
    _, boxes = trajectory.smooth_boxes(TIMES, STATIC_STEPS, FRAME_BOX)
    assert boxes[:, 2].tolist() == [160, 140, 120, 100, 80, 60, 40]
    assert boxes.min() == 0


def test_trajectory_follows_camera_shake_and_zoom_between_detections():
    rng = np.random.default_rng(0)
    steps = np.stack([rng.uniform(0.98, 1.02, 40), rng.uniform(-8, 8, (40, 2)) @ (1, 1j)], 1)
    camera = CameraMotion.compose_steps(steps[1:])
    corners = camera.apply_to_points(np.reshape(PERSON_BOX, (2, 1, 2)))
    expected = np.hstack(corners).round().astype(int)
    trajectory = Trajectory({index: Box(*expected[index]) for index in (0, 13, 26, 39)})
    _, boxes = trajectory.smooth_boxes(TIMES, steps, FRAME_BOX)
    assert np.abs(boxes - expected).max() <= 2
