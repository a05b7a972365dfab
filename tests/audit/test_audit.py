"""Tests of ``evaluate`` and audit reports on custom labels."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from helpers import ASSETS, CROP, PORTRAIT, STREET, TOY_RECIPE
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import softbio
from softbio.audit import tables
from softbio.audit.labels import read_labels
from softbio.audit.statistics import Cases
from softbio.evaluation import uncertainty
from softbio.models.config import DataSource

EXAMPLE_DIRECTORY = ASSETS / "audit"
MODEL_NAMES = ["people-resnet18", "peta-resnet18"]


@pytest.fixture(scope="module")
def audit():
    return softbio.evaluate(MODEL_NAMES, EXAMPLE_DIRECTORY / "labels.csv", by="Seen From")


@pytest.fixture
def write_labels(tmp_path):
    for source in (CROP, PORTRAIT, STREET, *sorted(EXAMPLE_DIRECTORY.glob("0*"))):
        shutil.copy(source, tmp_path)

    def write_file(*lines, name="labels.csv"):
        (tmp_path / name).write_text("\n".join(lines))
        return tmp_path / name

    return write_file


def assert_equal_to_scikit_learn(audit):
    for row in audit.attributes.itertuples():
        predictions = audit.pictures.query("model == @row.model and attribute == @row.attribute")
        expected = [
            metrics.precision_score(predictions.label, predictions.predicted, zero_division=np.nan),
            metrics.recall_score(predictions.label, predictions.predicted, zero_division=np.nan),
        ]
        assert [row.precision, row.recall] == pytest.approx(expected, nan_ok=True)
        if predictions.label.nunique() == 2:
            assert row.auc == pytest.approx(
                metrics.roc_auc_score(predictions.label, predictions.probability)
            )
            assert row.auc_low <= row.auc <= row.auc_high


def test_columns_match_models_by_name_or_label(audit):
    assert audit.attributes.groupby("model").attribute.agg(list).to_dict() == {
        "people-resnet18": ["jeans", "coat", "top_red", "long_hair"],
        "peta-resnet18": ["lowerBodyJeans", "hairLong"],
    }
    assert audit.unmatched == []
    assert audit.attributes.pictures.tolist() == [37, 43, 43, 38, 37, 38]
    first_row = audit.pictures.iloc[0]
    expected = (
        softbio.load(first_row.model)
        .predict(EXAMPLE_DIRECTORY / first_row.file)
        .attributes[first_row.attribute]
    )
    assert first_row.probability == pytest.approx(expected.probability, abs=1e-4)
    assert set(audit.slices.by) == {"seen from", "height", "brightness", "blur"}
    assert_equal_to_scikit_learn(audit)


def test_outcome_rows_are_sorted_by_confidence(audit):
    scores = audit.scores[0]
    for outcome, sign in (("missed", 1), ("false alarm", -1)):
        probabilities = scores.get_probabilities("coat")[
            audit.select_outcome_rows(scores, "coat", outcome, 0.2)
        ]
        assert ((probabilities < 0.2) == (outcome == "missed")).all()
        assert (np.diff(probabilities) * sign >= 0).all()


def test_mean_map_matches_mean_of_heatmaps(audit):
    true_positive_files = audit.pictures.query("attribute == 'jeans' and outcome == 'found'").file
    results = softbio.load(MODEL_NAMES[0]).iter_predictions(
        EXAMPLE_DIRECTORY / name for name in true_positive_files
    )
    mean = np.mean([result.heatmaps.resize_to("jeans", 256, 128) for result in results], 0)
    assert np.corrcoef(mean.ravel(), audit.mean_map("Jeans", "found").ravel())[0, 1] > 0.99


def test_mean_map_localises_synthetic_shortcut(cli, tmp_path):
    """A corner mark is the only feature of the positives, and ten negatives also have it."""
    rng, lines = np.random.default_rng(0), ["file,badge,split,camera"]
    for index in range(300):
        pixels, label = rng.integers(60, 120, (64, 32, 3), np.uint8), index % 2
        has_spurious_mark = index >= 260 and not label and index % 4 == 0
        pixels[:8, 24:] += np.uint8(130 if label or has_spurious_mark else 0)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
        split = "train" if index < 200 else "test"
        lines.append(
            f"{index}.png,{label},{split},{'b' if index >= 260 and index % 4 < 2 else 'a'}"
        )
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    (tmp_path / "toy.toml").write_text(
        re.sub("augmentation.*", "augmentation.flip = false", TOY_RECIPE)
    )
    assert cli(
        "train", "--data", "labels.csv", "--ignore", "camera", "--recipe", "toy.toml", "--out", "m"
    ).ok
    audit = softbio.evaluate("./m", "labels.csv", by="camera")
    for outcome in ("found", "false alarm"):
        heatmap = audit.mean_map("badge", outcome)
        row, column = np.unravel_index(heatmap.argmax(), heatmap.shape)
        assert (row < 16, column >= 16) == (True, True)
        assert heatmap[:16, 16:].mean() > 3 * heatmap[32:].mean()
    assert audit.slices.query("by == 'camera'").verdict.tolist() == ["worse", "better"]
    assert audit.slices.query("by == 'camera'").slice.tolist() == ["b", "a"]


def test_evaluate_reads_workbook_with_boxes_and_portraits(write_labels, tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["My labels"], ["Image", "Sex", "LONG HAIR", "x", "y", "w", "h"], []]
    rows += [
        ["street.jpg", "F", True, 101, 288, 41, 108],
        ["street.jpg", "m", False, 683, 217, 48, 91],
    ]
    for row in [*rows, ["portrait.jpg", "female", False]]:
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    audit = softbio.evaluate(["people-resnet34", "celeba-resnet34"], tmp_path / "labels.xlsx")
    hair = audit.pictures.query("attribute == 'long_hair'")
    boxed = softbio.analyze(STREET, "people-resnet34", boxes=[[101, 288, 142, 396]])[0]
    expected = boxed.results["people-resnet34"].attributes["long_hair"].probability
    assert (hair.row.tolist(), hair.probability.iloc[0]) == (
        [4, 5, 6],
        pytest.approx(expected, abs=1e-4),
    )
    faces = audit.pictures.query("model == 'celeba-resnet34'")
    assert faces[["file", "attribute", "label"]].to_numpy().tolist() == [
        ["portrait.jpg", "Male", False]
    ]
    assert "could not use 2 pictures. Row 4" in audit.notes[-1]


def test_evaluate_command_escapes_names_in_outputs(cli, write_labels, tmp_path):
    unsafe_name = "=<img src=x onerror=alert(1)>.jpg"
    shutil.copy(CROP, tmp_path / unsafe_name)
    (tmp_path / "bad.png").write_text("no")
    write_labels(
        "file;denim;hat;<b>cam", f"{unsafe_name};no;;<script>", "01.jpg;yes;;b", "bad.png;yes;;b"
    )
    options = ["--map", "denim=Jeans", "--by", "<b>cam", "--report", "a.html", "--out", "a.csv"]
    run = cli("evaluate", *MODEL_NAMES, "--data", "labels.csv", *options, "--json")
    output = json.loads(run.out)
    assert (run.ok, output["all"]["pictures"], output["unmatched"]) == (False, 2, [])
    assert "without a yes or a no: hat" in run.err
    assert "'bad.png' is not a picture" in run.err
    page = (tmp_path / "a.html").read_text()
    assert "Jeans: false alarm by people-resnet18, the most confident first (1 of 1)" in page
    assert not re.search(r"<script|<img src=x|<b>cam", page)
    assert {url[:5] for url in re.findall(r'<img src="([^"]*)', page)} == {"data:"}
    assert next(csv.DictReader((tmp_path / "a.csv").open()))["file"] == f"'{unsafe_name}"
    assert "exists" in cli("evaluate", *MODEL_NAMES, "--data", "labels.csv", *options).error


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["file,cap", "01.jpg,1"], [], "No labelled column.*--map"),
        (["file,cap", "01.jpg,1"], ["--map", "cap=fez"], "No model has the attribute 'fez'"),
        (["file,hat", "01.jpg,1"], ["--map", "cap=hat"], "no column 'cap'"),
        (["file,hat", "01.jpg,1"], ["--by", "camera"], "no column 'camera'"),
        (["file,hat", "01.jpg,maybe"], [], "row 2, column 'hat'"),
        (["file,hat", "01.jpg,1", "99.jpg,0"], [], "'99.jpg' in row 3.*--allow-missing"),
        (["file,hairLong,Long Hair", "01.jpg,1,0"], [], "both 'hairLong' and 'Long Hair'"),
        (["file,hat,split", "01.jpg,1,train"], [], "none is in the test split"),
        (["file,hat,x0,y0,x1,y1", "01.jpg,1,20,10,10,40"], [], "row 2.*no box"),
        (["file,hat", "01.jpg,1"], ["--out", "labels.csv", "--overwrite"], "holds the labels"),
    ],
)
def test_evaluate_reports_invalid_input(cli, write_labels, lines, options, message):
    assert re.search(
        message, cli("evaluate", MODEL_NAMES[0], "--data", write_labels(*lines), *options).error
    )


@settings(max_examples=4)
@given(st.integers(0, 2**31))
def test_intervals_cover_true_values_and_equal_slices_are_not_ranked(seed):
    rng, coverage, ranked_count = np.random.default_rng(seed), [], 0
    for _ in range(100):
        labels = rng.random(80) < 0.3
        probabilities = 1 / (1 + np.exp(-rng.normal(2 * labels - 1.0)))
        people = np.arange(80).repeat(3)  # Duplicates do not increase the effective sample size.
        cases = Cases(labels[people], probabilities[people], people, 0.5)
        true_values = {
            cases.compute_recall(): 0.8413,
            cases.compute_auc(): 0.9214,
            cases.compute_balanced_accuracy(): 0.8413,
        }
        coverage.append(
            [
                interval.low <= true_value <= interval.high
                for interval, true_value in true_values.items()
            ]
        )
        ranked_count += bool(cases.compare_slice(people < 40))
    assert (np.mean(coverage, 0) >= 0.88).all()
    assert ranked_count <= 5


def test_report_lists_false_negatives_on_ccp(cli, real_data, tmp_path):
    labels = real_data / "ccp/labels.csv"
    assert cli("evaluate", MODEL_NAMES[0], "--data", labels, "--report", "a.html").ok
    audit = softbio.evaluate(MODEL_NAMES[0], labels)
    assert_equal_to_scikit_learn(audit)
    missed = audit.pictures.query("attribute == 'hat' and outcome == 'missed'")
    gallery = (tmp_path / "a.html").read_text().partition("Hat: missed by")[2].partition("<h3")[0]
    gallery_files = re.findall("<small>(.*?)</small>", gallery)
    assert gallery_files == missed.sort_values("probability").file[:12].tolist() != []
    assert gallery.count('alt="Evidence against') == len(gallery_files)


def test_auc_interval_matches_studies_and_is_wide_for_few_people():
    labels = np.arange(200) < 80
    scores, people = np.random.default_rng(0).normal(labels), np.arange(200) // 2
    weights = uncertainty.resample_weights(people)
    aucs = uncertainty.compute_weighted_aucs(weights, labels[:, None], scores[:, None])
    expected = uncertainty.compute_interval(aucs[:, 0])
    assert Cases(labels, scores, people, 0.5).compute_auc() == pytest.approx(expected)
    value, low, _ = Cases(labels[77:83], labels[77:83] * 1.0, np.arange(6), 0.5).compute_auc()
    assert (value, low < 0.5) == (1, True)


@pytest.mark.parametrize(("column", "expected_count"), [("note", 3), ("subject", 2)])
def test_boxes_without_subject_are_different_people(
    trained_directory, write_labels, column, expected_count
):
    model = softbio.load(trained_directory)
    rows = (f"{STREET.name},{x},200,{x + 50},330,1,{name}" for x, name in enumerate("aab"))
    path = write_labels(f"file,x0,y0,x1,y1,{model.config.attributes[0]},{column}", *rows)
    assert len(set(read_labels(path, [model]).dataset.people)) == expected_count


def test_training_file_of_model_without_seen_images_is_refused(trained_directory, write_labels):
    model = softbio.load(trained_directory)
    path = write_labels(f"file,{model.config.attributes[0]}", f"{CROP.name},1")
    overrides = {"data": DataSource.create_custom(path.name), "is_seen_complete": False}
    with pytest.raises(softbio.DataError, match="does not record"):
        read_labels(path, [replace(model, config=model.config.model_copy(update=overrides))])


def test_overall_f1_is_mean_over_attributes(audit):
    rows = audit.pictures.query("model == @MODEL_NAMES[0]").groupby("attribute")
    expected = np.mean([metrics.f1_score(group.label, group.predicted) for _, group in rows])
    assert tables.to_json_fields(audit, "test")["all"]["f1"] == pytest.approx(expected)


def test_report_omits_absolute_paths(trained_directory, tmp_path):
    directory = tmp_path / "private-project"
    (directory / "crops").mkdir(parents=True)
    inside, outside = shutil.copy(CROP, directory / "crops/a.png"), EXAMPLE_DIRECTORY / "01.jpg"
    (directory / "damaged.png").write_text("no")
    paths = [inside, outside, directory / "damaged.png", directory / "missing.png"]
    (directory / "labels.csv").write_text(
        "\n".join(["file,hat", *(f"{path},yes" for path in paths)])
    )
    audit = softbio.evaluate(trained_directory, directory / "labels.csv", allow_missing=True)
    audit.save(tmp_path / "audit.html")
    page = (tmp_path / "audit.html").read_text()
    assert set(re.findall("<small>(.*?)</small>", page)) == {"crops/a.png", "01.jpg"}
    assert all(name in page for name in ("damaged.png", "missing.png"))
    assert not any(text in page for text in ("private-project", str(EXAMPLE_DIRECTORY)))
    assert audit.pictures.file.tolist() == [str(inside), str(outside)]


def test_duplicate_images_do_not_narrow_intervals(trained_directory, write_labels, tmp_path):
    for index in range(9):
        shutil.copy(CROP, tmp_path / f"copy{index}.png")
    intervals = []
    for count in (1, 9):
        labels = write_labels("file,hat", *(f"copy{index}.png,yes" for index in range(count)))
        row = softbio.evaluate(trained_directory, labels).attributes.iloc[0]
        intervals.append((row.recall_low, row.recall_high))
    assert intervals[0] == intervals[1]


def test_audit_uses_selected_heatmap_method(write_labels, trained_directory, tmp_path):
    labels = write_labels("file,hat", f"{CROP.name},yes")
    model = softbio.load(trained_directory)
    audit = softbio.evaluate(model, labels, method="occlusion")
    (scores,) = audit.scores
    (result,) = audit.get_results(scores, [0])
    expected = softbio.compute_heatmaps(model, CROP, "occlusion").get_raw("accessoryHat")
    np.testing.assert_allclose(result.heatmaps.get_raw("accessoryHat"), expected, atol=1e-4)
    outcome = audit.pictures.outcome[0]
    evidence = np.maximum(expected if outcome == "found" else -expected, 0)
    scores.sum_heatmaps()
    mean_heatmap = scores.heatmap_sums["hat"].compute_mean(outcome, scores.get_threshold("hat"))
    np.testing.assert_allclose(mean_heatmap, evidence / evidence.max(), atol=1e-4)
    audit.save(tmp_path / "audit.html")
    assert "Each map is Occlusion" in (tmp_path / "audit.html").read_text("utf-8")
    with pytest.raises(softbio.SoftbioError, match="no negative part"):
        softbio.evaluate(model, labels, method="LayerCAM")
