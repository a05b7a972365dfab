import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import CROP, PORTRAIT

import softbio
from softbio.models import model_io
from softbio.models.catalog import list_models
from softbio.models.weights import pack_weights, unpack_weights


def update_config(directory, **overrides):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))


def flip_weight_bit(directory):
    data = bytearray((directory / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (directory / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no model.*peta-resnet18"),
        (flip_weight_bit, "checksum.*Restore"),
        (lambda path: (path / "model.safetensors").unlink(), "model.safetensors cannot be read"),
        (
            lambda path: (path / "model.safetensors").write_text("version https://git-lfs"),
            "git lfs pull",
        ),
        (lambda path: (path / "config.json").write_text("{"), "config.json is not valid"),
        (lambda path: (path / "config.json").write_text("[]"), "config.json is not valid"),
        (lambda path: (path / "metrics.json").write_text(""), "metrics.json is not valid"),
        (lambda path: update_config(path, format_version=99), "Upgrade softbio"),
        (lambda path: update_config(path, attributes=["a"]), "one value per attribute"),
        (lambda path: update_config(path, architecture={"backbone": "resnet18"}), "does not fit"),
        (lambda path: update_config(path, architecture={"backbone": "nonet"}), "timm has no model"),
    ],
)
def test_load_reports_cause_of_damaged_directory(custom_model_directory, damage, message):
    damage(custom_model_directory)
    with pytest.raises(softbio.ModelError, match=message):
        softbio.load(custom_model_directory)


def test_load_rejects_unknown_device(trained_directory):
    with pytest.raises(softbio.ModelError, match="cannot run on gpu"):
        softbio.load(trained_directory, device="gpu")


def test_format_1_gives_recorded_results():
    """The model was trained by the release that introduced the format. Never regenerate it."""
    formats = Path(__file__).parents[1] / "formats"
    model = softbio.load(formats / "1")
    expected = json.loads((formats / "1.json").read_text())
    for rule, expected_values in expected.items():
        result = model.with_thresholds(rule).predict(CROP)
        for name, prediction in result.attributes.items():
            actual = [
                prediction.probability,
                prediction.threshold,
                prediction.reliability.balanced_accuracy,
            ]
            assert [*actual, result.heatmaps[name].mean()] == pytest.approx(
                expected_values[name], abs=1e-3
            )


def test_int8_bounds_quantisation_error_and_size():
    state = {"conv": torch.randn(32, 16, 3, 3) * torch.rand(32, 1, 1, 1), "bias": torch.randn(32)}
    state["conv"][0] = 0
    restored = unpack_weights(pack_weights(state, "int8"))
    step = state["conv"].abs().amax((1, 2, 3), keepdim=True) / 127
    assert ((restored["conv"] - state["conv"]).abs() <= step * 0.501).all()
    assert torch.equal(restored["bias"], state["bias"])
    assert len(pack_weights(state, "int8")) < 0.3 * len(pack_weights(state, "float32"))


def test_failed_write_keeps_existing_directory(custom_model_directory, monkeypatch):
    before = {path.name: path.read_bytes() for path in custom_model_directory.iterdir()}
    model, rename = softbio.load(custom_model_directory), Path.rename

    def rename_or_fail(path, target):
        if path.name == "new":
            raise OSError("disk")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_or_fail)
    with pytest.raises(OSError, match="disk"):
        model_io.write_model_directory(
            custom_model_directory, model.config, b"other", model.report, "card"
        )
    assert {path.name: path.read_bytes() for path in custom_model_directory.iterdir()} == before
    assert list(custom_model_directory.parent.iterdir()) == [custom_model_directory]


def test_custom_models_do_not_shadow_shipped_models(custom_model_directory, monkeypatch):
    monkeypatch.setenv("SOFTBIO_MODELS", str(custom_model_directory.parent))
    duplicate = shutil.copytree(
        custom_model_directory, custom_model_directory.with_name("peta-resnet18")
    )
    assert {"mine", "peta-resnet18", "peta-resnet18-own"} <= list_models().keys()
    assert len(softbio.load("peta-resnet18").config.attributes) == 35
    (subject,) = softbio.analyze(CROP, ["peta-resnet18", duplicate], framing="crop")
    assert [len(result.attributes) for result in subject.results.values()] == [35, 3]


def test_load_downloads_hub_repo_id(trained_directory, monkeypatch):
    def mock_download(repo, name, revision=None):
        if repo != "lab/model":
            raise OSError("404")
        return str(trained_directory / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock_download)
    assert softbio.load("lab/model").predict(CROP).model == "lab/model"
    with pytest.raises(softbio.ModelError, match=r"Hub \(404\)"):
        softbio.load("lab/other")


def test_format_2_gives_recorded_results():
    """They were trained by the release that introduced the format. Never regenerate them."""
    formats = Path(__file__).parents[1] / "formats"
    expected = json.loads((formats / "2.json").read_text())
    model = softbio.load(formats / "2-age")
    result = model.predict(CROP)
    assert list(model.stages(CROP)) == expected.pop("stages")
    actual = {
        "male": result.attributes["Male"].probability,
        "age": list(vars(result.age).values()),
        "distance": result.distance_m,
        "headwear": result.categories["headwear"]["none"],
        "heat": result.heatmaps["age"].mean(),
        "mae": model.report.by_distance["3 m"].mae,
        "person": softbio.load(formats / "2-segmentation").predict(CROP).mean(),
    }
    assert actual == {
        name: pytest.approx(value, rel=2e-3, abs=2e-3) for name, value in expected.items()
    }


def test_format_1_gets_default_specs(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "formats" / "1", tmp_path / "old")
    update_config(directory, attributes=["hat", "Sneakers", "attractive"])
    stored = (directory / "config.json").read_bytes()
    (subject,) = softbio.analyze(PORTRAIT, directory)
    hat, sneakers = subject.results["old"].attributes.values()
    judgement = softbio.load(directory).predict(PORTRAIT).attributes["attractive"]
    assert (hat.visible, sneakers.verdict, judgement.spec.judgement) == (True, "out of view", True)
    assert (directory / "config.json").read_bytes() == stored


def test_format_3_gives_recorded_results():
    """It was trained by the release that introduced the format. Never regenerate it."""
    formats = Path(__file__).parents[1] / "formats"
    model, expected = softbio.load(formats / "3"), json.loads((formats / "3.json").read_text())
    result = model.predict(CROP)
    actual = {
        name: [
            prediction.label,
            prediction.spec.required_part.name,
            prediction.untested,
            prediction.probability,
        ]
        for name, prediction in result.attributes.items()
    }
    assert actual == {
        name: pytest.approx(row, abs=1e-3) for name, row in expected["attributes"].items()
    }
    assert result.visibility.margins == pytest.approx(expected["visibility"], abs=1e-2)
    assert list(model.report.by_source) == expected["sources"]


@pytest.mark.parametrize("name", ["3-age", "3-imported", "4"])
def test_other_formats_give_recorded_results(name):
    """They were made by the release that introduced the format. Never regenerate them."""
    formats = Path(__file__).parents[1] / "formats"
    result = softbio.load(formats / name).predict(CROP)
    actual = [prediction.probability for prediction in result.attributes.values()]
    actual += [float(result.heatmaps.get_raw(key).std()) for key in result.heatmaps]
    actual += [*vars(result.age).values(), result.distance_m] if result.age else []
    assert actual == pytest.approx(
        json.loads((formats / f"{name}.json").read_text()), rel=2e-3, abs=1e-4
    )


@pytest.mark.parametrize("source", [None, 3, ["peta-resnet18"]])
def test_load_rejects_invalid_source_type(source):
    with pytest.raises(softbio.ModelError, match="model source has the unsupported type"):
        softbio.load(source)
