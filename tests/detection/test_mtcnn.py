"""The vectorised cascade against facenet-pytorch's reference implementation."""

import numpy as np
import pytest
import torch
from facenet_pytorch.models.utils.detect_face import detect_face
from helpers import PORTRAIT, TEST_IMAGES

from softbio.detection import cascade
from softbio.detection.mtcnn import find_faces
from softbio.detection.settings import MIN_FACE_SCORE
from softbio.imaging.boxes import Box
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image


def detect_reference_faces(pixels):
    """Return the box, score and landmarks of each face, with facenet-pytorch's defaults."""
    networks = cascade._load_networks(torch.device("cpu"))
    with torch.inference_mode():
        (rows,), (landmarks,) = detect_face(
            torch.tensor(pixels), 24, *networks, [0.6, 0.7, MIN_FACE_SCORE], 0.709, "cpu"
        )
    return [
        (Box.clip(row[:4], *pixels.shape[1::-1]), row[4], points.astype(float))
        for row, points in zip(rows, landmarks, strict=True)
    ]


def test_faces_match_reference_at_several_scales():
    portrait, pixels = read_image(PORTRAIT)[:256, 100:356], np.zeros((256, 600, 3), np.uint8)
    for left, side in ((0, 256), (256, 180), (436, 110)):
        pixels[:side, left : left + side] = resize(portrait, side, side)
    actual = sorted(find_faces(pixels), key=lambda face: face.box)
    reference = sorted(detect_reference_faces(pixels), key=lambda face: face[0])
    assert len(actual) == len(reference) == 3
    for face, (box, score, landmarks) in zip(actual, reference, strict=True):
        assert face.box.compute_iou(box) > 0.85
        assert face.score == pytest.approx(score, abs=0.01)
        assert np.abs(face.landmarks - landmarks).max() < 0.05 * box.height


def test_image_without_faces_matches_reference():
    pixels = read_image(TEST_IMAGES / "coffee.jpg")
    assert find_faces(pixels) == detect_reference_faces(pixels) == []
