import subprocess
import sys

import numpy as np
import pytest
from helpers import ASSETS, CROP, PORTRAIT, STREET, TEST_IMAGES
from PIL import Image, ImageDraw, ImageOps

import softbio
from softbio.attributes import Part
from softbio.detection import detr
from softbio.explain.distance_sweep import DistanceSweep
from softbio.imaging.boxes import Box
from softbio.models.device import has_fast_bfloat16

MODELS = ["peta-resnet18", "celeba-resnet18"]


@pytest.fixture(scope="module")
def street_subjects():
    return softbio.analyze(STREET, MODELS)


def test_analyze_returns_all_subjects_sorted_by_area(street_subjects):
    assert len(street_subjects) == 8
    assert street_subjects[0].box.compute_iou(Box(101, 288, 142, 396)) > 0.8
    assert [subject.box.area for subject in street_subjects] == sorted(
        (subject.box.area for subject in street_subjects), reverse=True
    )
    for subject in street_subjects:
        assert subject.parts == set(Part)
        assert list(subject.results) == ["peta-resnet18"]  # The faces are a few pixels tall.
        assert subject.results["peta-resnet18"].crop.shape[0] > subject.box.height


def test_analyze_applies_exif_rotation_to_large_image(street_subjects, tmp_path, request):
    exif = Image.Exif()
    exif[0x0112] = 6
    large = Image.open(STREET).transpose(Image.Transpose.ROTATE_90).resize((6000, 8000))
    large.save(tmp_path / "phone.jpg", exif=exif)
    subjects = softbio.analyze(tmp_path / "phone.jpg", "peta-resnet18")
    # The two largest people differ by 2% in area, so rounding decides their order.
    actual = sorted(Box(*(round(v * 768 / 8000) for v in subject.box)) for subject in subjects[:2])
    expected = sorted(subject.box for subject in street_subjects[:2])
    assert min(map(Box.compute_iou, actual, expected)) > 0.8
    if not has_fast_bfloat16():
        reason = "in float32, the two largest people swap order"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    first_box = Box(*(round(value * 768 / 8000) for value in subjects[0].box))
    assert first_box.compute_iou(street_subjects[0].box) > 0.8


@pytest.mark.parametrize("path", sorted(ASSETS.glob("pedestrian-*")), ids=lambda path: path.stem)
def test_analyze_on_crop_matches_predict(street_subjects, path):
    (subject,) = softbio.analyze(path, "peta-resnet18")
    assert (subject.box, subject.score) == ((0, 0, *Image.open(path).size), None)
    direct = softbio.load("peta-resnet18").predict(path)
    np.testing.assert_allclose(subject.results["peta-resnet18"].logits, direct.logits, atol=1e-5)


def test_framing_overrides_crop_detection():
    assert softbio.analyze(CROP, [], framing="scene")[0].score > 0.9
    assert [subject.box for subject in softbio.analyze(STREET, [], framing="crop")] == [
        (0, 0, 768, 576)
    ]


@pytest.mark.parametrize("name", ["chelsea.jpg", "coffee.jpg"])
@pytest.mark.parametrize("region", [None, (150, 0, 280, 300)], ids=["full", "crop-shaped"])
def test_analyze_returns_empty_without_people(street_subjects, name, region):
    assert softbio.analyze(Image.open(TEST_IMAGES / name).crop(region), MODELS) == []


@pytest.mark.parametrize("region", [None, (120, 0, 340, 400)], ids=["full", "crop-shaped"])
def test_portrait_has_face_and_masks_lower_body(region):
    (subject,) = softbio.analyze(Image.open(PORTRAIT).crop(region), MODELS)
    body, face = (subject.results[name] for name in MODELS)
    assert subject.box.contains_point(*subject.face.box.centre)
    assert face.crop.shape == (218, 178, 3)
    assert face.attributes["Smiling"].present
    assert not face.attributes["Eyeglasses"].present
    assert body.attributes["hairLong"].visible
    for name, attribute in body.attributes.items():
        if name.startswith(("lowerBody", "footwear")):
            assert (attribute.present, attribute.verdict) == (False, "out of view")


def test_faces_are_assigned_to_matching_subjects():
    portrait = Image.open(PORTRAIT)
    group = Image.new("RGB", (900, 512))
    group.paste(portrait)
    group.paste(portrait.resize((400, 400)), (500, 112))
    subjects = softbio.analyze(group, "celeba-resnet18")
    assert [subject.face.box.x0 < 450 for subject in subjects] == [True, False]
    assert all(subject.box.contains_point(*subject.face.box.centre) for subject in subjects)


def test_analyze_detects_face_filling_image():
    (subject,) = softbio.analyze(Image.open(PORTRAIT).crop((170, 55, 280, 180)), MODELS)
    assert subject.results["celeba-resnet18"].attributes["Smiling"].present


def test_crops_do_not_require_detector(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(detr, "_load_network", detr._load_network.__wrapped__)
    monkeypatch.setattr(detr, "is_detector_cached", lambda: False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_network_error)
    with pytest.raises(softbio.DetectorError, match="no network"):
        softbio.analyze(STREET)
    for crop in (CROP, Image.open(CROP).resize((400, 900))):
        assert list(softbio.analyze(crop)[0].results) == ["people-resnet18", "people-resnet34"]
    for blank_image in (
        Image.new("RGB", (60, 150), colour) for colour in ("white", "grey", "black")
    ):
        assert softbio.analyze(blank_image) == []
    assert softbio.analyze(Image.open(TEST_IMAGES / "chelsea.jpg").crop((150, 0, 280, 300))) == []


def test_serving_imports_neither_training_nor_gradio():
    code = (
        f"import softbio, sys; softbio.analyze({str(CROP)!r}, framing='crop');"
        "print(*sys.modules); import softbio.ui.server; print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    library_modules, server_modules = (set(line.split()) for line in output.splitlines())
    assert "gradio" not in library_modules
    assert not server_modules & {"softbio.training", "accelerate", "sklearn", "transformers"}


def test_truncated_crop_masks_legwear_for_all_body_models():
    crop = Image.open(ASSETS / "pedestrian-suit.png")
    upper_crop = crop.crop((0, 0, crop.width, round(0.45 * crop.height)))
    assert (
        softbio.load("people-resnet34").predict(upper_crop).attributes["jeans"].verdict
        == "out of view"
    )
    (subject,) = softbio.analyze(upper_crop, ["peta-resnet34", "people-resnet34"], framing="crop")
    assert subject.parts == {Part.HEAD, Part.TORSO}
    peta = subject.results["peta-resnet34"].attributes
    assert (peta["accessoryHat"].visible, peta["footwearSneaker"].visible) == (True, False)


@pytest.mark.parametrize(
    "transform",
    [
        lambda image: image.convert("L"),
        lambda image: ImageOps.colorize(image.convert("L"), "#200a00", "#ffe8c0"),
        lambda image: image.point(lambda value: value // 6),
    ],
    ids=["grey", "sepia", "dark"],
)
def test_monochrome_or_dark_image_masks_colours(transform):
    assert softbio.analyze(CROP, framing="crop")[0].description.startswith("Red")
    image = transform(Image.open(CROP))
    (subject,) = softbio.analyze(image, "people-resnet18", framing="crop")
    for result in (*subject.results.values(), softbio.load("people-resnet18").predict(image)):
        colours = [attribute for attribute in result.attributes.values() if attribute.spec.colour]
        assert len(colours) == 22
        assert not any(attribute.visible or attribute.present for attribute in colours)
        assert not any(attribute.spec.colour in result.description.lower() for attribute in colours)


def test_example_descriptions_are_correct():
    (woman,) = softbio.analyze(PORTRAIT)
    assert woman.parts == {Part.HEAD, Part.TORSO}
    assert woman.description.startswith("Orange")
    assert softbio.analyze(ASSETS / "pedestrian-suit.png")[0].description.startswith("Black")


@pytest.mark.parametrize("quality", [None, 75])
def test_face_models_do_not_predict_male_for_portrait(quality, tmp_path):
    path, age_model = PORTRAIT, softbio.load("utkface-efficientnet-b3")
    if quality:
        Image.open(PORTRAIT).save(path := tmp_path / "again.jpg", quality=quality)
    (woman,) = softbio.analyze(path, ["celeba-resnet18", "celeba-resnet34", age_model])
    sweep_results = DistanceSweep.from_face(
        age_model, woman.results[age_model.name].crop
    ).by_distance.values()
    assert "yes" not in {
        result.attributes["Male"].verdict for result in (*woman.results.values(), *sweep_results)
    }


@pytest.fixture(scope="module")
def plain_and_masked_ages():
    masked, name = Image.open(PORTRAIT), "utkface-efficientnet-b3"
    corners = [(181, 116), (225, 111), (269, 121), (263, 152), (240, 176), (208, 176), (186, 150)]
    ImageDraw.Draw(masked).polygon(corners, (160, 200, 225))
    return [softbio.analyze(image, name)[0].results[name].age for image in (PORTRAIT, masked)]


def test_masked_face_has_wider_age_interval_than_average(plain_and_masked_ages):
    _, masked = plain_and_masked_ages
    report = softbio.load("utkface-efficientnet-b3").report
    assert masked.high - masked.low > report.by_distance["Undegraded"].width


def test_mask_widens_age_interval_of_same_face(plain_and_masked_ages):
    plain, masked = plain_and_masked_ages
    assert masked.high - masked.low > plain.high - plain.low


# The detector's bfloat16 rounding can move the face, and so the interval, by more than the miss.
@pytest.mark.xfail(strict=not has_fast_bfloat16(), reason="the interval is 29.7 years wide")
def test_masked_face_has_no_point_estimate(plain_and_masked_ages):
    assert plain_and_masked_ages[1].has_wide_interval


def test_analyze_detects_two_people_in_narrow_image(street_subjects):
    assert len(softbio.analyze(Image.open(STREET).crop((355, 130, 435, 262)), [])) == 2


def test_judgements_are_returned_only_by_predict():
    model = softbio.load("celeba-resnet18")
    (subject,) = softbio.analyze(PORTRAIT, model, framing="crop")
    result = subject.results[model.name]
    assert set(result.attributes) == set(result.heatmaps) == set(result.display_order)
    assert (len(result.attributes), len(model.predict(result.crop).attributes)) == (24, 40)
    for function in (softbio.analyze, softbio.analyze_video):
        with pytest.raises(TypeError, match="judgements"):
            function(PORTRAIT, model, judgements=True)
    with pytest.raises(softbio.UnknownAttributeError):
        softbio.figure(PORTRAIT, "Attractive", models=model)


def test_predict_batch_accepts_stacked_array():
    results = softbio.load("peta-resnet18").predict_batch(np.stack([Image.open(CROP)] * 2))
    assert [result.crop.shape for result in results] == [(109, 54, 3)] * 2
