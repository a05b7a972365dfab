"""The shipped weights on the real data sets, which SOFTBIO_DATA points to."""

from functools import cache

import clips
import faces as face_checks
import mosaics
import numpy as np
import photos
import pytest
from photo_study import PhotoStudy

import softbio
from softbio.data import read_dataset
from softbio.data.alignment import align_dataset
from softbio.evaluation import ages, evaluate
from softbio.models.catalog import AGE_MODEL, CELEBA, PEOPLE, PETA, SEGMENTER
from softbio.models.device import has_fast_bfloat16
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.photos import GARMENT_AUC, PEAK_ON_GARMENT

ATTRIBUTE_MODELS = [*PETA.models, *CELEBA.models]


@cache
def compute_scores(name, data):
    model = softbio.load(name)
    report = evaluate(model, read_dataset(data / name.partition("-")[0]))
    return report.all[model.rule], report.unseen[model.rule]


@pytest.mark.parametrize("name", ATTRIBUTE_MODELS)
def test_stored_metrics_match_stored_weights(real_data, name):
    model = softbio.load(name)
    stored = model.report.all[model.rule], model.report.unseen[model.rule]
    for actual, expected in zip(compute_scores(name, real_data), stored, strict=True):
        actual, expected = (
            scores.model_dump(exclude={"attributes"}) for scores in (actual, expected)
        )
        assert actual == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("name", "minimums"),
    [
        ("peta-resnet18", (0.80, 0.81, 0.68, 0.74)),
        ("peta-resnet34", (0.805, 0.815, 0.69, 0.75)),
        ("peta-resnet50", (0.81, 0.82, 0.695, 0.755)),
    ],
)
def test_peta_quality(real_data, name, minimums):
    """``minimums`` bounds mA and F1, on all and on unseen people."""
    overall, unseen = compute_scores(name, real_data)
    assert (overall.pictures, unseen.pictures) == (7600, 3215)
    metrics = overall.mean_accuracy, overall.f1, unseen.mean_accuracy, unseen.f1
    assert all(value >= minimum for value, minimum in zip(metrics, minimums, strict=True)), metrics
    assert unseen.ece <= 0.025
    for scores in (overall, unseen):
        assert scores.peak_in_zone >= 0.8
        assert scores.attributes["accessoryHat"].peak_in_zone >= 0.7
        assert scores.attributes["footwearSneaker"].peak_in_zone >= 0.7


@pytest.mark.parametrize("name", CELEBA.models)
def test_celeba_quality(real_data, name):
    scores, _ = compute_scores(name, real_data)
    assert scores.plain_accuracy >= 0.895
    for attribute in ("Eyeglasses", "Smiling", "Wearing_Hat"):
        assert scores.attributes[attribute].peak_in_zone >= 0.8


@pytest.fixture(scope="module")
def photo_study(real_data):
    return PhotoStudy(softbio.load(PEOPLE.models[0]), softbio.load("peta-resnet34"), real_data)


@cache
def compute_photo_metrics(photo_study, name):
    photo_study.measure_model(softbio.load(name))
    return {metric: row[name].estimate.value for metric, row in photo_study.metrics.items()}


@pytest.mark.parametrize("name", PEOPLE.compared_models)
def test_people_quality(photo_study, name):
    """Recomputed metrics match the published ones and stay within the regression bounds."""
    actual = compute_photo_metrics(photo_study, name)
    stored = Evidence.from_directory().photos.metrics
    assert actual == pytest.approx(
        {metric: row[name].estimate.value for metric, row in stored.items()}, abs=0.01
    )
    common_auc_key = "PETA unseen: mean AUC of 19 shared attributes"
    minimums = {
        GARMENT_AUC: 0.9,
        f"{GARMENT_AUC}, without sneakers": 0.915,
        PEAK_ON_GARMENT: 0.75,
        common_auc_key: stored[common_auc_key]["peta-resnet34"].estimate.value,
        "PETA unseen: mean AUC of colours": 0.955,
    }
    maximums = {
        "CCP: ECE": 0.066,
        "PETA unseen: ECE": 0.03,
        "VOC: other things taken for a person": 0.04,
        "VOC: people missed": 0.02,
    }
    assert all(actual[metric] >= minimum for metric, minimum in minimums.items()), actual
    assert all(actual[metric] <= maximum for metric, maximum in maximums.items()), actual


@pytest.mark.xfail(strict=True, reason="without a region loss, the pair scores 0.81 and 0.87")
@pytest.mark.parametrize("name", PEOPLE.compared_models)
def test_heatmaps_peak_on_garment_for_nine_in_ten(photo_study, name):
    assert compute_photo_metrics(photo_study, name)[PEAK_ON_GARMENT] >= 0.9


@pytest.mark.xfail(strict=True, reason="the pair scores 0.85 and 0.86")
@pytest.mark.parametrize("name", PEOPLE.compared_models)
def test_feet_visibility_accuracy(photo_study, name):
    assert compute_photo_metrics(photo_study, name)["VOC: feet in view, balanced accuracy"] >= 0.87


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("people-resnet18", marks=pytest.mark.xfail(strict=True, reason="it is 0.67")),
        "people-resnet34",
    ],
)
def test_hat_heatmap_peaks_on_hat(photo_study, name):
    compute_photo_metrics(photo_study, name)
    assert photo_study.by_garment["Hat"][name][1] >= 0.75


def test_age_and_gender_quality_by_distance(real_data):
    """Metrics recomputed on a quarter of the test faces stay within the regression bounds."""
    model, faces = softbio.load(AGE_MODEL), read_dataset(real_data / "utkface").get_split("test")
    by_distance = ages.predict_by_distance(
        model, faces.select_rows(np.arange(0, len(faces), 4)), "Testing", (4, 10)
    )
    undegraded, near, far = actual_scores = [
        ages.score_predictions(model, predictions) for predictions in by_distance.values()
    ]
    for actual, expected in zip(
        actual_scores, map(model.report.by_distance.get, by_distance), strict=True
    ):
        assert actual.gender.accuracy == pytest.approx(expected.gender.accuracy, abs=0.025)
        assert actual.coverage == pytest.approx(expected.coverage, abs=0.025)
        assert actual.mae == pytest.approx(expected.mae, abs=0.5)
        assert 0.86 <= actual.coverage <= 0.94
    assert min(undegraded.gender.accuracy, near.gender.accuracy) >= 0.89
    assert undegraded.gender.accuracy > far.gender.accuracy >= 0.85
    assert undegraded.mae <= near.mae <= 6
    assert far.mae <= 7.5
    assert undegraded.width < near.width < far.width


@pytest.mark.parametrize(("name", "minimum"), [("celeba-resnet34", 0.95), (AGE_MODEL, 0.95)])
def test_gender_recall_and_specificity_on_lfw(real_data, name, minimum):
    model = softbio.load(name)
    faces = align_dataset(
        read_dataset(real_data / "lfw").get_split("test"), model.config.face_frame
    )
    results = model.iter_predictions(faces.iter_images("LFW"))
    predictions = np.array([result.attributes["Male"].present for result in results])
    male_mask = faces.labels[:, 0]
    assert min(predictions[male_mask].mean(), 1 - predictions[~male_mask].mean()) >= minimum


def test_age_interval_coverage_on_difficult_faces(real_data):
    model, faces = softbio.load(AGE_MODEL), read_dataset(real_data / "utkface").get_split("test")
    sample = faces.select_rows(np.arange(0, len(faces), 4))
    over_65 = faces.select_rows(np.flatnonzero(faces.ages > 65))
    for predictions, minimum in (
        (ages._predict_occluded(model, sample), 0.83),
        (ages.predict_by_distance(model, sample, "Testing", [20])["20 m"], 0.83),
        (ages.predict_by_distance(model, over_65, "Testing", [10])["10 m"], 0.78),
    ):
        assert ages.score_predictions(model, predictions).coverage >= minimum


@pytest.fixture(scope="module")
def age_robustness(real_data):
    faces = face_checks.sample_split(real_data / "utkface", "test", 200)
    return face_checks.measure_age_robustness(softbio.load(AGE_MODEL), faces)


def test_age_model_robustness(age_robustness):
    """The bounds guard against regressions in retrained weights."""
    assert age_robustness["interval holds, masked"] >= 0.83
    assert age_robustness["gender map peaks inside"] >= 0.7
    assert age_robustness["its correlation at 4 m"] >= 0.7
    assert age_robustness["change under mirroring"] <= 1.5


@pytest.mark.xfail(strict=True, reason="the shipped age model's heatmap often peaks at the border")
def test_gender_heatmap_peaks_inside_face(age_robustness):
    """A random peak is inside with probability 0.64."""
    assert age_robustness["gender map peaks inside"] >= 0.85


def test_analyze_rejects_false_positive_dog_detection(real_data):
    assert softbio.analyze(real_data / "voc/others/dog_000065.webp") == []


def test_segmenter_iou(real_data):
    model = softbio.load(SEGMENTER)
    scores_by_source = evaluate(model, read_dataset(real_data, "segmentation")).by_source
    for source, minimum in {"CelebA faces": 0.9, "Penn-Fudan people": 0.75}.items():
        assert (
            minimum
            <= scores_by_source[source].iou
            == pytest.approx(model.report.by_source[source].iou, abs=0.002)
        )


def test_pedestrian_detection_recall(real_data):
    counts = photos.count_pedestrian_matches(real_data / "pennfudan", stride=2)
    assert counts["found"] >= 0.95 * counts["labelled"] > 100


@pytest.mark.parametrize("kind", mosaics.LAYOUTS)
def test_detection_recall_on_mosaics(real_data, kind, request):
    counts = mosaics.count_detections(
        kind, mosaics.read_pedestrian_scenes(real_data / "pennfudan"), image_count=2
    )
    assert counts["found"] >= 0.9 * counts["labelled"] > 20
    if kind == "A panorama" and not has_fast_bfloat16():
        reason = "in float32, one of 33 people is detected twice"
        request.applymarker(pytest.mark.xfail(strict=True, reason=reason))
    assert counts["duplicates"] < 0.03 * counts["labelled"]


def test_rotated_and_small_faces_get_age_estimates(real_data):
    assert mosaics.count_rotated_face_ages(real_data / "lfw") >= 11
    assert mosaics.count_small_face_ages(real_data / "lfw") >= 22


def test_track_count_matches_person_count(real_data, tmp_path):
    counts = clips.count_tracks(real_data / "pennfudan", tmp_path, range(2))
    assert counts["tracks"] == pytest.approx(counts["people"], rel=0.1)


def test_crops_bypass_detection(real_data):
    assert photos.count_recognised_crops(real_data / "peta", 100)["straight through"] >= 97


def test_detection_and_alignment_reduce_accuracy_by_under_one_point(real_data):
    metrics = photos.measure_alignment_cost(real_data / "celeba", 100)
    assert metrics["accuracy, direct"] - metrics["accuracy, through analyze"] < 0.01
