"""Audits of functions, ONNX files, stored predictions, age models and data sets."""

import json
import re
from unittest.mock import Mock

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from helpers import CROP, PORTRAIT
from PIL import Image
from torch import nn

import softbio
from softbio.audit.corrections import write_corrected_labels
from softbio.data import read_dataset
from softbio.data.sheet import read_sheet
from softbio.detection.face_hiding import HIDDEN_FACES_NOTE, cover_faces
from softbio.detection.mtcnn import find_faces
from softbio.explain import annotated_clip
from softbio.imaging.boxes import Box
from softbio.imaging.read import read_image
from softbio.inference.batch import Row
from softbio.reporting.batch_output import save_overlays

SIZE = (64, 32)


@pytest.fixture(autouse=True)
def skip_person_check(monkeypatch):
    """The toy images are crops, whatever the shipped verifier predicts for noise."""
    monkeypatch.setattr("softbio.audit.crops.is_crop", lambda path, box: True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Every badge and some negatives have a corner mark, which is all that the network reads."""
    directory, rng = tmp_path_factory.mktemp("marks"), np.random.default_rng(0)
    lines = ["file,badge,camera"]
    for index in range(16):
        pixels = rng.integers(60, 120, (*SIZE, 3), np.uint8)
        pixels[:8, 24:] += np.uint8(130 if index % 2 or index % 8 == 0 else 0)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        lines.append(f"{index}.png,{index % 2},{'ab'[index % 4 < 2]}")
    (directory / "labels.csv").write_text("\n".join(lines))
    return directory


@pytest.fixture(scope="module")
def module():
    layers = nn.Conv2d(3, 1, 8, 8, bias=False), nn.Flatten(), nn.Linear(32, 1)
    nn.init.constant_(layers[0].weight, 1 / 192)
    layers[2].weight.data, layers[2].bias.data = 3 * torch.eye(32)[3:4], torch.tensor([-3.0])
    return nn.Sequential(*layers).eval()


@pytest.fixture(scope="module")
def onnx_path(module, directory):
    """``module`` as a graph with a fixed batch size of 3 and a channels-last input."""
    make_node, make_value = onnx.helper.make_node, onnx.helper.make_tensor_value_info
    nodes = [
        make_node("Transpose", ["input"], ["image"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["image", "0.weight"], ["grid"], strides=[8, 8]),
        make_node("Flatten", ["grid"], ["features"]),
        make_node("Gemm", ["features", "2.weight", "2.bias"], ["scores"], transB=1),
    ]
    weights = [onnx.numpy_helper.from_array(v.numpy(), k) for k, v in module.state_dict().items()]
    outputs = [make_value("features", 1, [3, 32]), make_value("scores", 1, [3, 1])]
    inputs = [make_value("input", 1, [3, *SIZE, 3])]
    graph = onnx.helper.make_graph(nodes, "marks", inputs, outputs, weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(
        onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), directory / "m.onnx"
    )
    return directory / "m.onnx"


def write_lines(path, *lines):
    path.write_text("\n".join(lines))
    return path


def test_module_function_onnx_and_predictions_give_equal_tables(
    module, onnx_path, directory, tmp_path
):
    def run_module(batch):
        return module(torch.from_numpy(batch)).detach().numpy()

    labels = directory / "labels.csv"
    expected = softbio.evaluate(
        softbio.wrap(module, ["badge"], SIZE, name="m"), labels, by="camera"
    )
    scores = expected.pictures.rename(columns={"probability": "badge"})[["file", "badge"]]
    scores.assign(file="photos/" + scores.file)[::-1].to_csv(tmp_path / "m.csv", index=False)
    for source in (
        softbio.wrap(run_module, ["badge"], SIZE, name="m"),
        softbio.wrap(onnx_path, ["badge"]),
        softbio.read_predictions(tmp_path / "m.csv"),
    ):
        actual = softbio.evaluate(source, labels, by="camera")
        for name in ("overall", "attributes", "gaps"):
            pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), atol=1e-5)
    assert expected.attributes.precision[0] == pytest.approx(0.8)
    actual.save(tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert 'alt="8.png"' in page
    assert "Evidence for" not in page


def test_occlusion_finds_planted_shortcut_in_onnx_file(onnx_path, directory):
    model = softbio.wrap(onnx_path, ["badge"])
    audit = softbio.evaluate(model, directory / "labels.csv")
    for outcome in ("found", "false alarm"):
        heatmap = audit.mean_map("badge", outcome)
        assert heatmap[:8, 24:].mean() > 0.5
        assert heatmap[24:].max() < 0.01
    assert softbio.figure(model.predict(CROP), "badge").note.startswith("Occlusion")
    with pytest.raises(softbio.ModelError, match="occlusion"):
        softbio.compute_heatmaps(model, CROP, "LayerCAM")


def test_corrections_equal_audit_of_corrected_file(module, directory):
    model, labels = softbio.wrap(module, ["badge"], SIZE), directory / "labels.csv"
    corrections = {(2, "badge"): True, (10, "badge"): True, (3, "badge"): False}
    write_corrected_labels(read_sheet(labels), corrections, directory / "corrected.csv")
    original, expected = (
        softbio.evaluate(model, path) for path in (labels, directory / "corrected.csv")
    )
    actual = original.apply_corrections(corrections)
    for name in ("overall", "attributes"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name))
    for outcome in ("found", "false alarm"):
        heatmaps = (audit.mean_map("badge", outcome) for audit in (actual, expected))
        np.testing.assert_allclose(*heatmaps, atol=1e-4)
    assert [audit.attributes.positives[0] for audit in (original, actual)] == [8, 9]


def test_corrected_file_keeps_notation_and_escapes_text(tmp_path):
    lines = "file;hat;sex;notes", "#label;Cap", "=a.jpg;1;m;=1+1", "b.jpg;-1", "b.jpg;-1"
    sheet = read_sheet(write_lines(tmp_path / "labels.csv", *lines))
    corrections = {(3, "hat"): False, (4, "sex"): False}
    write_corrected_labels(sheet, corrections, tmp_path / "new.csv")
    assert (tmp_path / "new.csv").read_text("utf-8-sig").split() == [
        "file,hat,sex,notes",
        "#label,Cap,,",
        "./=a.jpg,-1,m,'=1+1",
        *["b.jpg,-1,female,"] * 2,
    ]


def test_wrapped_models_of_one_name_are_both_scored(module, directory):
    first, second = (softbio.wrap(module, ["badge"], SIZE) for _ in range(2))
    audit = softbio.evaluate([first, second], directory / "labels.csv")
    assert audit.overall.model.tolist() == ["sequential", "sequential (2)"]
    with pytest.raises(softbio.ModelError, match="name="):
        softbio.analyze(CROP, [first, second])


def test_predict_output_is_audited_like_its_model(cli, custom_model_directory, directory):
    labels = write_lines(
        directory / "hats.csv", "file,hat", *(f"{index}.png,{index % 2}" for index in range(16))
    )
    assert cli("predict", directory, "-m", "mine", "--framing", "crop", "-o", "p.csv").ok
    actual = softbio.evaluate(softbio.read_predictions("p.csv"), labels).pictures
    expected = softbio.evaluate("mine", labels).pictures
    columns = ["file", "model", "attribute", "probability", "threshold"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4)


def test_predictions_join_by_box_and_report_missing_rows(tmp_path):
    header = "file,hat,x0,y0,x1,y1"
    rows = "a.jpg,1,0,0,200,400", "a.jpg,0,300,0,500,400", "a.jpg,1,600,0,700,400"
    labels = write_lines(tmp_path / "labels.csv", header, *rows)
    path = write_lines(tmp_path / "p.csv", header, "a.jpg,.2,310,0,500,390", "a.jpg,.9,5,5,200,400")
    audit = softbio.evaluate(softbio.read_predictions(path), labels)
    assert audit.pictures.probability.tolist() == [0.9, 0.2]
    assert "Row 4, 'a.jpg': It has no prediction" in audit.notes[-1]
    audit.save(tmp_path / "a.html")
    assert "No picture, labelled yes" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["file,hat", "a.jpg,0.5"], "match ambiguously"),
        (["file,hat", "b.jpg,0.5"], "Write the same paths"),
        (["file,hat", "x/a.jpg,0.5", "x/a.jpg,0.6"], "repeats 'x/a.jpg'"),
        (["file,hat", "x/a.jpg,-3.5"], 'output_type="logits"'),
        (["file,hat,Asian", "x/a.jpg,0.5,0.5"], "race or ethnicity"),
    ],
)
def test_invalid_predictions_are_rejected(cli, tmp_path, lines, message):
    labels = write_lines(tmp_path / "labels.csv", "file,hat", "x/a.jpg,1", "y/a.jpg,0")
    path = write_lines(tmp_path / "p.csv", *lines)
    assert message in cli("evaluate", "--predictions", path, "--data", labels).error


def test_age_is_audited_by_slice_and_in_report(cli, trained_age_directory, toy_faces, tmp_path):
    frame, paths = softbio.load(trained_age_directory).config.face_frame, []
    for source in sorted(toy_faces.rglob("*.*"))[::9][:12]:
        paths.append(tmp_path / f"{source.name}.png")
        Image.open(source).resize((frame.width, frame.height)).save(paths[-1])
    ages = np.array([int(path.name.partition("_")[0]) for path in paths])
    rows = (
        f"{path},{age},{'ab'[k % 2]}" for k, (path, age) in enumerate(zip(paths, ages, strict=True))
    )
    write_lines(tmp_path / "labels.csv", "file,age,camera", *rows)
    options = "--by", "camera", "--report", "a.html", "--out", "a.csv", "--json"
    output = json.loads(
        cli("evaluate", trained_age_directory, "--data", "labels.csv", *options).out
    )
    estimates = [result.age for result in softbio.load(trained_age_directory).predict_batch(paths)]
    errors = [age.years for age in estimates] - ages
    is_covered = [age.low <= years <= age.high for age, years in zip(estimates, ages, strict=True)]
    table = pd.DataFrame(output["ages"]).set_index("slice")
    for name, rows in (("all", slice(None)), ("b", slice(1, None, 2))):
        expected = [np.abs(errors[rows]).mean(), errors[rows].mean(), np.mean(is_covered[rows])]
        assert table.loc[name, ["mae", "bias", "coverage"]].tolist() == pytest.approx(
            expected, abs=1e-3
        )
    assert "Age: the largest errors of" in (tmp_path / "a.html").read_text()
    assert pd.read_csv(tmp_path / "a.csv").labelled_age.tolist() == ages.tolist()


def test_predictions_on_benchmark_split_equal_model_report(trained_directory, toy_data, tmp_path):
    model, paths = softbio.load(trained_directory, thresholds="0.5"), read_dataset(toy_data).paths
    scores = model.config.calibration.to_probabilities(model.compute_logits(paths))
    table = pd.DataFrame(scores, pd.Index(paths, name="file"), model.config.outputs)
    table.to_csv(tmp_path / "p.csv")
    audit = softbio.evaluate([model, softbio.read_predictions(tmp_path / "p.csv")], toy_data)
    expected = model.report.all["0.5"]
    for metric in ("mean_accuracy", "accuracy", "precision", "recall", "f1"):
        assert audit.overall[metric].tolist() == pytest.approx([getattr(expected, metric)] * 2)


def test_hide_faces_covers_overlays_and_clips(module, tmp_path, monkeypatch):
    pixels, model = read_image(PORTRAIT), softbio.wrap(module, regression=["size"], size=SIZE)
    (subject,) = softbio.analyze(pixels, model, boxes=[Box.from_image(pixels)])
    face_counts = []
    for hide_faces in (False, True):
        row = save_overlays(Row("a.jpg", 1, subject), tmp_path, hide_faces=hide_faces)
        (path,) = (tmp_path / row.overlays).glob("*.jpg")
        face_counts.append(len(find_faces(read_image(path))))
    assert face_counts == [1, 0]

    frames = []
    monkeypatch.setattr(annotated_clip, "write_mp4", lambda _, images: frames.extend(images))
    monkeypatch.setattr(annotated_clip, "predict_tracks", lambda *_: [{}])
    monkeypatch.setattr(annotated_clip, "_draw_panel", lambda pixels, *_: pixels)
    clip = Mock(iter_frames=lambda: [Mock(time=0, pixels=pixels)])
    for boxes in ({1: subject.box}, {}):  # Tracked, and missed by the tracker.
        tracks = Mock(tracks=[None], get_boxes_at=Mock(return_value=boxes))
        annotated_clip.write_annotated_clip(
            clip, tracks, {model: "size"}, tmp_path, hide_faces=True
        )
    assert [len(find_faces(image)) for _, image in frames] == [0, 0]


def test_hide_faces_covers_report_images_and_keeps_predictions(module, tmp_path):
    pixels = read_image(PORTRAIT)
    (face,) = find_faces(pixels)
    assert np.ptp(face.box.crop_image(cover_faces(pixels))) == 0
    height, width = pixels.shape[:2]
    labels = write_lines(
        tmp_path / "labels.csv", "file,badge,x0,y0,x1,y1", f"{PORTRAIT},1,0,0,{width},{height}"
    )
    model = softbio.wrap(module, ["badge"], SIZE)
    plain, hidden = (softbio.evaluate(model, labels, hide_faces=flag) for flag in (False, True))
    crops = [audit.get_results(audit.scores[0], [0])[0].crop for audit in (plain, hidden)]
    assert [len(find_faces(crop)) for crop in crops] == [1, 0]
    assert hidden.pictures.probability[0] == plain.pictures.probability[0]
    hidden.save(tmp_path / "a.html")
    assert re.search(HIDDEN_FACES_NOTE, (tmp_path / "a.html").read_text())
    with pytest.raises(softbio.SoftbioError, match="for body models"):
        softbio.evaluate("celeba-resnet18", labels, hide_faces=True)
