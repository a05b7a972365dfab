import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from softbio.attributes import Zone
from softbio.data.celeba import FRAME
from softbio.explain.heatmap_metrics import is_peak_in_zone
from softbio.imaging.align import align_face
from softbio.imaging.boxes import Box, with_margin
from softbio.imaging.preprocess import Preprocessing

sides = st.integers(40, 400)
fractions = st.floats(0.25, 0.75)


@given(
    sides,
    sides,
    fractions,
    fractions,
    st.sampled_from(["pad", "stretch"]),
    st.sampled_from([1, 0.875]),
)
def test_map_to_crop_inverts_preprocessing(height, width, relative_y, relative_x, fit, crop):
    preprocessing = Preprocessing(
        height=160, width=80, fit=fit, crop=crop, mean=(0, 0, 0), std=(1, 1, 1)
    )
    y, x = np.mgrid[:height, :width]
    spot = np.exp(
        -200 * (((y + 0.5) / height - relative_y) ** 2 + ((x + 0.5) / width - relative_x) ** 2)
    )
    tensor = preprocessing(np.dstack([spot * 255] * 3).astype(np.uint8))
    restored = preprocessing.map_to_crop(tensor[0].numpy(), height, width)
    assert tensor.shape == (3, 160, 80)
    assert restored.shape == (height, width)
    assert np.average((y + 0.5) / height, weights=restored) == pytest.approx(relative_y, abs=0.02)
    assert np.average((x + 0.5) / width, weights=restored) == pytest.approx(relative_x, abs=0.02)


@given(sides, sides)
def test_padding_keeps_the_aspect_ratio(height, width):
    white = np.full((height, width, 3), 255, np.uint8)
    content = Preprocessing(height=160, width=80).to_canvas(white)[..., 0] == 255
    scale = min(160 / height, 80 / width)
    assert content.any(1).sum() == pytest.approx(height * scale, abs=1)
    assert content.any(0).sum() == pytest.approx(width * scale, abs=1)


@given(st.floats(-40, 40), st.floats(0.8, 3.5))
def test_alignment_undoes_rotation_and_scale(angle, scale):
    y, x = np.mgrid[: FRAME.height, : FRAME.width]
    face = np.dstack([x, y, x]).astype(np.uint8)
    matrix = cv2.getRotationMatrix2D((89, 109), angle, scale)
    matrix[:, 2] += 400
    image = cv2.warpAffine(face, matrix, (1000, 1000))
    landmarks = np.c_[FRAME.landmarks, np.ones(5)] @ matrix.T
    error = align_face(image, landmarks, FRAME) - face.astype(float)
    assert np.abs(error[8:-8, 8:-8]).mean() < 0.5


@given(st.lists(st.floats(-50, 500), min_size=4, max_size=4), sides, sides)
def test_margin_crop_contains_person_within_image(corners, width, height):
    person = Box.clip(corners, width, height)
    crop = with_margin(person, width, height, 16)
    assert 0 <= crop.x0 <= person.x0 < person.x1 <= crop.x1 <= width
    assert 0 <= crop.y0 <= person.y0 < person.y1 <= crop.y1 <= height
    assert min(crop.width, crop.height) >= 16


def test_peak_in_zone():
    heatmap = np.zeros((100, 40), np.float32)
    assert not is_peak_in_zone(heatmap, Zone(0, 0.25))
    heatmap[24, 5] = 1
    assert is_peak_in_zone(heatmap, Zone(0, 0.25))
    assert not is_peak_in_zone(heatmap, Zone(0.25, 1))
    assert not is_peak_in_zone(heatmap, Zone(0, 0.25, 0.3, 0.7))
