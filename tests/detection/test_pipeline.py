"""Every entry point finds the same people in an image, with any detector."""

import av
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import PORTRAIT, STREET, TEST_IMAGES
from PIL import Image

import softbio
from softbio.audit.crops import read_crop
from softbio.data.crops import INDEX_FILE, write_crops
from softbio.detection import detr, settings
from softbio.detection.detector import Detection
from softbio.imaging.boxes import Box
from softbio.imaging.read import read_image
from softbio.imaging.video import Clip
from softbio.training.teacher import zero_shot

BODY_MODEL = "peta-resnet18"
NO_BOX = np.full(4, np.nan)


def list_boxes(*arguments, **options):
    return [subject.box for subject in softbio.analyze(*arguments, **options)]


def detect_with_false_positive(pixels):
    """Return one person in ``STREET``, and an uncertain detection of its empty ground."""
    return [Detection(Box(101, 288, 142, 396), 0.99), Detection(Box(300, 450, 350, 570), 0.95)]


@pytest.fixture
def upright_photo(tmp_path):
    Image.open(STREET).crop((0, 0, 330, 576)).resize((495, 864)).save(path := tmp_path / "tall.png")
    return path


@pytest.mark.parametrize("models", [[], BODY_MODEL, "people-resnet18", "celeba-resnet18"])
def test_false_positive_is_removed_with_any_models(models):
    assert list_boxes(STREET, models, detector=detect_with_false_positive) == [(101, 288, 142, 396)]


def test_audit_label_and_crop_match_analyze(upright_photo, tmp_path, monkeypatch):
    subjects = softbio.analyze(upright_photo, BODY_MODEL)
    expected_crop = subjects[0].results[BODY_MODEL].crop
    assert len(subjects) == 3

    crop, height = read_crop(upright_photo, NO_BOX, softbio.load(BODY_MODEL))
    assert np.array_equal(crop, expected_crop)
    assert height == subjects[0].box.height

    write_crops([upright_photo], tmp_path, tmp_path / "crops", 1, 100)
    fractions = pd.read_csv(tmp_path / "crops" / INDEX_FILE)[list(Box._fields)]
    boxes = np.rint(fractions.to_numpy() * ((495, 864) * 2))
    assert np.array_equal(boxes, [subject.box for subject in subjects])

    def record_images(_, images):
        labelled_crops.extend(images)
        return np.ones((len(images), 1, 1))

    labelled_crops = []
    monkeypatch.setattr(zero_shot.Siglip, "embed_images", record_images)
    scoring = zero_shot.prompt_scoring
    monkeypatch.setattr(scoring, "compute_prompt_direction", lambda *_: torch.ones(1))
    monkeypatch.setattr(scoring, "compute_prompt_scores", lambda embeddings, _: embeddings)
    list(zero_shot.score_images([upright_photo], {"hat": "a hat"}))
    assert np.array_equal(labelled_crops, [expected_crop])


def test_single_frame_clip_matches_analyze(tmp_path, monkeypatch):
    monkeypatch.setattr(detr, "detect_objects", detect_with_false_positive)
    with av.open(path := tmp_path / "frame.mp4", "w") as container:
        stream = container.add_stream("libx264", 4, {"crf": "0"}, width=768, height=576)
        container.mux(stream.encode(av.VideoFrame.from_image(Image.open(STREET))) + stream.encode())
    (pixels,) = [frame.pixels for frame in Clip(path).iter_frames()]
    tracks = softbio.analyze_video(path, BODY_MODEL)
    assert [track.box for track in tracks] == list_boxes(pixels, []) == [(101, 288, 142, 396)]


def test_audit_rejects_photo_without_people():
    with pytest.raises(softbio.PictureError, match="Nobody was found"):
        read_crop(TEST_IMAGES / "coffee.jpg", NO_BOX, softbio.load(BODY_MODEL))


def test_custom_detector_replaces_detr(monkeypatch):
    monkeypatch.setattr(detr, "detect_objects", lambda *_: pytest.fail("DETR ran"))
    corners = torch.tensor([[101, 288, 142, 396], [700.4, 450, 800, 600]])
    assert list_boxes(STREET, [], detector=lambda _: corners) == [
        (700, 450, 768, 576),
        (101, 288, 142, 396),
    ]
    assert list_boxes(STREET, [], detector=lambda _: []) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detector": "yolo"}, "type str"),
        ({"detector": lambda _: None}, "shape"),
        ({"detector": lambda _: [[0, 0, 50, 90, 0.9]]}, r"shape \(1, 5\)"),
        ({"detector": lambda _: [[300, 200, 40, 100]]}, "inverted"),
        ({"detector": lambda _: [[0.1, 0.2, 0.4, 0.9]]}, "fractions"),
        ({"detector": list, "boxes": [[0, 0, 50, 90]]}, "excludes"),
        ({"detector": list, "framing": "crop"}, "excludes"),
    ],
)
def test_analyze_rejects_invalid_detector(options, message):
    with pytest.raises(softbio.SoftbioError, match=message):
        softbio.analyze(STREET, [], **options)


def test_tall_image_box_is_not_shifted():
    pixels = read_image(STREET)
    (expected,) = [box for box in list_boxes(pixels, []) if box.contains_point(120, 340)]
    detections = detr.detect_objects(pixels[220:460, 10:160])
    assert detections[0].box.shift_by(10, 220).compute_iou(expected) > 0.85


def test_one_inverted_face_does_not_rotate_scene():
    pixels = read_image(STREET).copy()
    pixels[20:220, 20:220] = np.rot90(
        Image.open(PORTRAIT).crop((60, 0, 360, 300)).resize((200, 200)), 2
    )
    person = Detection(Box(20, 20, 220, 220), 0.99)
    (subject,) = softbio.analyze(pixels, [], detector=lambda _: [person])
    assert subject.turned == 0


@pytest.mark.parametrize("upright_score", [0.6, 0.95])
def test_person_detected_only_upside_down_keeps_image_coordinates(upright_score):
    """The upright pass is inconclusive at 0.6, and is rejected by the verifier at 0.95."""
    pixels = read_image(STREET)

    def detect_people(view):
        if np.array_equal(view, pixels[::-1, ::-1]):
            return [Detection(Box(768 - 142, 576 - 396, 768 - 101, 576 - 288), 0.99)]
        is_upright = np.array_equal(view, pixels)
        return [Detection(Box(300, 450, 350, 570), upright_score)] if is_upright else []

    (subject,) = softbio.analyze(pixels, [], detector=detect_people)
    assert (subject.box, subject.turned) == ((101, 288, 142, 396), 0)


def test_setting_count_is_limited():
    assert sum(name.isupper() for name in vars(settings)) <= 40
