"""Crowds, extreme aspect ratios, small faces, rotated images and custom boxes."""

import csv

import numpy as np
import pytest
import torch
from helpers import ASSETS, CROP, PORTRAIT, STREET
from PIL import Image

import softbio
from softbio.detection import detr, faces, settings, subjects
from softbio.imaging.boxes import Box
from softbio.imaging.read import read_image
from softbio.inference.batch import analyze_files
from softbio.inference.loading import load_models

AGE_MODEL = "utkface-efficientnet-b3"
FACE_MODEL = "celeba-resnet18"


@pytest.fixture(scope="module")
def street_boxes():
    return [subject.box for subject in softbio.analyze(STREET, [])]


def paste_on_canvas(image, size, *corners):
    canvas = Image.new("RGB", size, (90, 110, 70))
    for corner in corners:
        canvas.paste(image, corner)
    return canvas


@pytest.mark.parametrize(
    ("size", "corners"),
    [
        ((2304, 1728), [(x, y) for x in (0, 768, 1536) for y in (0, 576, 1152)]),
        ((4000, 3000), [(1600, 1200)]),
        ((2304, 576), [(768, 0)]),
        ((3072, 576), [(x, 0) for x in (0, 768, 1536, 2304)]),
        ((1080, 2340), [(150, 880)]),
    ],
    ids=["crowd", "small people", "wide bars", "panorama", "screenshot"],
)
def test_analyze_detects_people_on_any_canvas(street_boxes, size, corners):
    detected = softbio.analyze(paste_on_canvas(Image.open(STREET), size, *corners), [])
    expected = [box.shift_by(*corner) for corner in corners for box in street_boxes]
    matches = [sum(box.compute_iou(subject.box) > 0.6 for subject in detected) for box in expected]
    assert max(matches) == 1
    assert min(sum(matches) / len(expected), len(expected) / len(detected)) >= 0.95


@pytest.mark.parametrize("rotation", [1, 2, 3])
def test_rotated_portrait_matches_upright_result_in_source_coordinates(rotation):
    pixels = read_image(PORTRAIT)[:, :400]
    (upright,), (rotated,) = (
        softbio.analyze(np.rot90(pixels, k), AGE_MODEL) for k in (0, rotation)
    )
    assert (upright.turned, upright.notes, rotated.turned) == (0, (), 360 - 90 * rotation)
    assert "to make it upright" in rotated.notes[0]
    assert rotated.results[AGE_MODEL].age.years == pytest.approx(
        upright.results[AGE_MODEL].age.years, abs=0.01
    )
    for actual_box, expected_box in (
        (rotated.box, upright.box),
        (rotated.face.box, upright.face.box),
    ):
        restored = np.rot90(actual_box.crop_image(np.rot90(pixels, rotation)), -rotation)
        assert np.array_equal(restored, expected_box.crop_image(pixels))


def test_rotation_is_detected_without_faces(street_boxes):
    detected = softbio.analyze(np.rot90(read_image(STREET)), [])
    assert [subject.turned for subject in detected] == [270] * len(street_boxes)


def test_small_face_has_age_and_masked_attributes(cli, tmp_path):
    image = paste_on_canvas(
        Image.open(PORTRAIT).resize((110, 110), Image.LANCZOS), (4000, 3000), (2900, 700)
    )
    image.save(tmp_path / "far.png")
    (subject,) = softbio.analyze(image, [AGE_MODEL, FACE_MODEL])
    assert settings.MIN_FACE_HEIGHT <= subject.face.box.height < settings.MIN_DETAILED_FACE_HEIGHT
    assert subject.results[AGE_MODEL].distance_m > 5
    assert {attribute.verdict for attribute in subject.results[FACE_MODEL].attributes.values()} == {
        "face too small"
    }
    assert f"{FACE_MODEL}: face too small" in cli("predict", "far.png", "-m", FACE_MODEL).out
    assert "face too small" in cli("explain", "far.png", "-m", FACE_MODEL).error


def test_csv_reports_face_too_small_for_age(cli):
    (row,) = csv.DictReader(
        cli("predict", ASSETS / "pedestrian-suit.png", "--csv").out.splitlines()
    )
    assert (row[f"{AGE_MODEL}.Male.verdict"], row[f"{AGE_MODEL}.age"]) == ("face too small", "")


def test_predict_reports_person_limit(cli, monkeypatch, street_boxes):
    monkeypatch.setattr(subjects, "MAX_PEOPLE", 3)
    run = cli("predict", STREET, "-m", "peta-resnet18", "--csv")
    rows = list(csv.DictReader(run.out.splitlines()))
    assert [int(row["x0"]) for row in rows] == [box.x0 for box in street_boxes[:3]]
    assert "8 people were found, over the limit of 3" in rows[0]["notes"]
    assert rows[0]["notes"] in run.err


@pytest.fixture
def no_detector(monkeypatch):
    monkeypatch.setattr(detr, "detect_objects", lambda *_: pytest.fail("the detector ran"))


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_custom_boxes_preserve_order(street_boxes, no_detector, container):
    boxes = [[*street_boxes[5]], [*street_boxes[0]], [700.4, 500, 900, 600]]
    detected = softbio.analyze(STREET, "people-resnet18", boxes=container(boxes))
    assert [subject.box for subject in detected] == [
        street_boxes[5],
        street_boxes[0],
        Box(700, 500, 768, 576),
    ]
    assert "long hair" in detected[1].description
    assert softbio.analyze(STREET, boxes=container([])) == []


def test_face_is_detected_in_custom_box(no_detector):
    (subject,) = softbio.analyze(PORTRAIT, FACE_MODEL, boxes=(20, 15, 360, 512))
    assert subject.results[FACE_MODEL].attributes["Smiling"].present


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[1, 2, 3]], "shape"),
        ([[0, 0, 50, 90, 0.9]], "shape"),
        ("left", "not numbers"),
        ([[0.1, 0.2, 0.4, 0.9]], "Box 1.*shares"),
        ([[0, 0, 50, 90], [300, 200, 40, 100]], "Box 2.*sizes"),
        ([[900, 0, 950, 90]], "768 x 576"),
        ([[0, 0, np.nan, 90]], "Box 1"),
        ([[0, 0, 50, 90]] * 501, "limit of 500"),
    ],
)
def test_analyze_rejects_invalid_boxes(boxes, message):
    with pytest.raises(softbio.SoftbioError, match=message):
        softbio.analyze(STREET, [], boxes=boxes)


def test_body_model_on_crop_skips_person_and_face_detection(no_detector, monkeypatch):
    monkeypatch.setattr(faces, "search_regions", lambda *_: pytest.fail("face detection ran"))
    assert len(softbio.analyze(CROP, "peta-resnet18")) == 1


def test_batched_files_match_individual_results(tmp_path):
    (tmp_path / "bad.png").write_text("no")
    paths = [*sorted(ASSETS.glob("ped*")) * 7, tmp_path / "bad.png", PORTRAIT, CROP]
    models = load_models(["people-resnet18", "peta-resnet18", FACE_MODEL])
    rows = list(analyze_files([(path, path.name) for path in paths], models, "auto"))
    assert [row.file for row in rows] == [path.name for path in paths]
    assert [row.file for row in rows if row.error] == ["bad.png"]
    for path, row in {
        path: row for path, row in zip(paths, rows, strict=True) if row.subject
    }.items():
        (expected,) = softbio.analyze(path, models)
        assert row.subject.results.keys() == expected.results.keys()
        for name, result in expected.results.items():
            np.testing.assert_allclose(row.subject.results[name].logits, result.logits, atol=1e-3)


def test_bfloat16_boxes_match_float32(monkeypatch):
    def detect_boxes(use_bfloat16):
        monkeypatch.setattr(detr, "has_fast_bfloat16", lambda: use_bfloat16)
        return [
            detection.box
            for detection in detr.detect_objects(read_image(STREET))
            if detection.is_person and detection.score > 0.98
        ]

    monkeypatch.setattr(detr, "_load_network", detr._load_network.__wrapped__)
    float32_boxes, bfloat16_boxes = detect_boxes(False), detect_boxes(True)
    best_ious = [max(map(box.compute_iou, bfloat16_boxes)) for box in float32_boxes]
    assert [iou > 0.85 for iou in best_ious] == [True] * 8
