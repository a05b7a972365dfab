"""Tiled detection, with a mock that detects bright rectangles down to DETR's minimum size."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from softbio.detection.detector import Detection
from softbio.detection.orientation import rotate_image, undo_rotation
from softbio.detection.tiling import TiledDetector
from softbio.imaging.boxes import Box


class RectangleDetector:
    def __init__(self):
        self.call_count = 0

    def __call__(self, pixels):
        self.call_count += 1
        assert pixels.shape[1] <= 2.2 * pixels.shape[0]
        _, _, components, _ = cv2.connectedComponentsWithStats(np.uint8(pixels[..., 0] == 255))
        return [
            Detection(Box(x, y, x + width, y + height), 0.999)
            for x, y, width, height, _ in components[1:].tolist()
            if height * 640 / max(pixels.shape) >= 20
        ]


def draw_scene(width, height, people):
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 1] = np.add.outer(np.arange(height), np.arange(width)) % 200
    for box in people:
        box.crop_image(pixels)[..., 0] = 255
    return pixels


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([(2400, 1800), (4000, 600), (1080, 2340)]))
def test_every_person_is_detected_once(seed, size):
    rng = np.random.default_rng(seed)
    corners = [(x, y) for x in range(0, size[0] - 200, 200) for y in range(0, size[1] - 280, 280)]
    people = [
        Box(0, 0, height // 3, height).shift_by(*(corner + rng.integers(0, 60, 2)).tolist())
        for corner in rng.permutation(corners)[:25]
        for height in [int(rng.integers(60, 200))]
    ]
    assert sorted(
        detection.box for detection in TiledDetector(RectangleDetector())(draw_scene(*size, people))
    ) == sorted(people)


def test_fragments_across_windows_are_joined():
    wide_box = Box(500, 100, 1900, 500)
    assert [
        detection.box
        for detection in TiledDetector(RectangleDetector())(draw_scene(3000, 600, [wide_box]))
    ] == [wide_box]


@pytest.mark.parametrize("size", [(640, 480), (4000, 3000), (3000, 4000)])
def test_large_person_needs_one_detection_pass(size):
    detector, person = RectangleDetector(), Box(100, 50, size[0] // 3, size[1] // 2)
    assert [
        detection.box for detection in TiledDetector(detector)(draw_scene(*size, [person]))
    ] == [person]
    assert detector.call_count == 1


def test_blank_image_needs_no_detection_pass():
    detector = RectangleDetector()
    assert (TiledDetector(detector)(np.zeros((3000, 4000, 3), np.uint8)), detector.call_count) == (
        [],
        0,
    )


@given(st.integers(0, 3), st.integers(0, 29), st.integers(0, 19))
def test_undo_rotation_restores_point(rotation, x, y):
    pixels = np.zeros((20, 30, 3), np.uint8)
    pixels[y, x] = 1
    upright = rotate_image(pixels, rotation)
    centre = np.argwhere(upright[..., 0])[:, ::-1] + 0.5
    assert undo_rotation(centre, rotation, Box.from_image(upright)).tolist() == [[x + 0.5, y + 0.5]]
