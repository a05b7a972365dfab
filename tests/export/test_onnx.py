import json

import numpy as np
import onnxruntime
import pytest
from helpers import ASSETS, PORTRAIT, ROOT, write_toy_manifest

import softbio
from softbio.imaging.distance import simulate_distance
from softbio.imaging.read import read_image


def export_and_run(cli, name, crops):
    """Export model ``name`` and run it on ``crops``; return outputs, metadata and CLI report."""
    report = json.loads(cli("export", name, "--out", "model.onnx", "--json").out)
    session = onnxruntime.InferenceSession("model.onnx")
    batch = np.stack([softbio.load(name).config.preprocessing(crop) for crop in crops])
    names = [output.name for output in session.get_outputs()]
    metadata = {
        key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    return dict(zip(names, session.run(None, {"pictures": batch}), strict=True)), metadata, report


def test_export_preserves_probabilities_and_heatmaps(cli, tmp_path):
    model = softbio.load("peta-resnet18")
    crops = [read_image(path) for path in sorted(ASSETS.glob("pedestrian-*"))]
    outputs, metadata, report = export_and_run(cli, model.name, crops)
    assert list(outputs) == ["probabilities", "heatmaps"]
    assert metadata["attributes"] == model.config.attributes
    for crop, probabilities, heatmaps in zip(crops, *outputs.values(), strict=True):
        result = model.predict(crop)
        np.testing.assert_allclose(
            probabilities,
            [prediction.probability for prediction in result.attributes.values()],
            atol=1e-4,
        )
        actual = type(result.heatmaps)(
            dict(zip(metadata["attributes"], heatmaps, strict=True)),
            model.config.preprocessing,
            crop.shape[:2],
        )
        np.testing.assert_allclose(list(actual.values()), list(result.heatmaps.values()), atol=2e-3)
    assert metadata["thresholds"] == [
        prediction.threshold for prediction in result.attributes.values()
    ]
    assert report["parameters"] == 11_176_512 + 35 * 513
    assert 1 < report["gflops"] < 3
    assert str(ROOT).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert "--overwrite" in cli("export", model.name, "--out", "model.onnx").error


def test_export_preserves_age_stages_and_intervals(cli):
    model = softbio.load("utkface-efficientnet-b3")
    face = softbio.analyze(PORTRAIT, model, framing="crop")[0].results[model.name].crop
    faces = [face, simulate_distance(face, 6), simulate_distance(face, 10)]
    outputs, _, _ = export_and_run(cli, model.name, faces)
    assert list(outputs) == ["probabilities", "age", "distance_m", "age_distribution"]
    expected = [result.age_distribution for result in model.predict_batch(faces)]
    np.testing.assert_allclose(outputs.pop("age_distribution"), expected, atol=1e-3)
    for result, male, age, metres in zip(
        model.predict_batch(faces), *outputs.values(), strict=True
    ):
        assert male[0] == pytest.approx(result.attributes["Male"].probability, abs=1e-3)
        assert (*age, metres) == pytest.approx(
            (*vars(result.age).values(), result.distance_m), abs=0.02
        )


def test_export_includes_category_heads(cli, age_recipe, tmp_path):
    manifest = write_toy_manifest(tmp_path / "data", 10)
    assert cli(
        "train", "--data", manifest, "--recipe", age_recipe, "--epochs", 1, "--out", "models/custom"
    ).ok
    face = read_image(tmp_path / "data/faces/0-3.png")
    outputs, metadata, _ = export_and_run(cli, "custom", [face])
    probabilities = dict(
        zip(metadata["categories"]["headwear"], outputs["category.headwear"][0], strict=True)
    )
    assert probabilities == pytest.approx(
        softbio.load("custom").predict(face).categories["headwear"], abs=1e-4
    )


def test_export_rejects_segmenter(cli):
    assert "predicts nothing" in cli("export", "person-deeplabv3plus").error


def test_export_preserves_visibility_outputs(cli):
    model, portrait = softbio.load("people-resnet18"), read_image(PORTRAIT)
    outputs, metadata, _ = export_and_run(cli, model.name, [portrait])
    result = model.predict(portrait)
    assert (
        outputs["probabilities"].shape[1]
        == outputs["heatmaps"].shape[1]
        == len(metadata["thresholds"])
        == 52
    )
    visible_mask = outputs["visibility"][0] >= list(metadata["visibility"].values())
    assert visible_mask.tolist() == [margin >= 0 for margin in result.visibility.margins]
    assert "bottom_orange" in metadata["untested"]
