"""Scene cuts and camera motion."""

import cv2
import numpy as np
import pytest
from helpers import PORTRAIT, STREET
from hypothesis import given
from hypothesis import strategies as st

from softbio.detection.camera import (
    STATIC_CAMERA,
    CameraMotion,
    SceneCutDetector,
    estimate_camera_motion,
)
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image

SCENE = read_image(STREET)
GREY_SCENE = cv2.cvtColor(SCENE, cv2.COLOR_RGB2GRAY)
POINTS = np.array([[100.0, 80], [600, 400]])


def test_pan_is_no_scene_cut():
    detector = SceneCutDetector()
    for x in range(0, 200, 20):
        assert not detector.is_cut(resize(SCENE[:400, x : x + 400], 96, 96))
    assert detector.is_cut(resize(read_image(PORTRAIT), 96, 96))


@pytest.mark.parametrize(("degrees", "zoom", "shift"), [(0, 1, -20), (1.5, 1.03, 6)])
def test_camera_motion_is_in_frame_pixels(degrees, zoom, shift):
    matrix = cv2.getRotationMatrix2D((300, 200), degrees, zoom)
    matrix[0, 2] += shift
    moved = cv2.warpAffine(GREY_SCENE, matrix, GREY_SCENE.shape[::-1])
    source, target = (cv2.resize(image, None, fx=0.5, fy=0.5) for image in (GREY_SCENE, moved))
    camera = estimate_camera_motion(source, target, Box.from_image(SCENE))
    expected = cv2.transform(POINTS[None], matrix)[0]
    assert camera.apply_to_points(POINTS) == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("displacement", [8, 25])
def test_person_on_uniform_background_is_no_camera_motion(displacement):
    images = np.full((2, 400, 400), 120, np.uint8)
    for image, x in zip(images, (120, 120 + displacement), strict=True):
        image[120:290, x : x + 60] = GREY_SCENE[120:290, 120:180]
    assert estimate_camera_motion(*images, Box(0, 0, 400, 400)) == STATIC_CAMERA


@given(st.integers(0, 2**31))
def test_accumulated_motion_equals_its_steps_and_inverts(seed):
    rng = np.random.default_rng(seed)
    steps = (1, 0) + (0.05, 20) * (rng.normal(size=(6, 2, 2)) @ (1, 1j))
    expected = POINTS
    for step in steps:
        expected = CameraMotion(*step).apply_to_points(expected)
    total = CameraMotion.compose_steps(steps).select_rows(-1)
    assert total.apply_to_points(POINTS) == pytest.approx(expected)
    assert total.invert().apply_to_points(expected) == pytest.approx(POINTS)
