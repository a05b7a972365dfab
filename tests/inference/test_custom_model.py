"""Wrapped modules and imported checkpoints."""

import argparse
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from helpers import ASSETS, CROP, STREET
from pytorch_grad_cam import GradCAM, LayerCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget

import softbio
from softbio.explain.methods import CamOptions, compute_cam
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image

NAMES = ["jeans", "coat", "vest"]


def create_token_reshape(rows, columns):
    return lambda activations: (
        activations[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
    )


MODULES = {
    "resnet": (lambda: torchvision.models.resnet18(num_classes=3), (128, 64), "layer4", None),
    "convnext": (
        lambda: timm.create_model("convnext_atto", num_classes=3),
        (128, 64),
        "stages",
        None,
    ),
    "densenet": (
        lambda: torchvision.models.DenseNet(8, (2, 2), num_classes=3),
        (64, 64),
        "features",
        None,
    ),
    "vit": (
        lambda: timm.create_model(
            "vit_tiny_patch16_224", num_classes=3, img_size=(96, 48), depth=3
        ),
        (96, 48),
        "blocks.2.norm1",
        create_token_reshape(6, 3),
    ),
    "swin": (
        lambda: timm.create_model(
            "swin_tiny_patch4_window7_224", num_classes=3, img_size=128, depths=(1,) * 4
        ),
        (128, 128),
        "norm",
        lambda activations: activations.permute(0, 3, 1, 2),
    ),
}


@pytest.mark.parametrize("architecture", MODULES)
def test_wrapped_heatmaps_match_pytorch_grad_cam(architecture):
    torch.manual_seed(0)
    create_module, size, layer, reshape = MODULES[architecture]
    module, crop = create_module(), resize(read_image(CROP), *size[::-1])
    model = softbio.wrap(module, NAMES, size)
    assert (model.network.layer, module.training) == (layer, True)
    result, batch = model.predict_batch([crop[::-1], crop])[1], model.preprocess(crop)[None]
    np.testing.assert_allclose(result.logits, module.eval()(batch)[0].detach(), atol=1e-4)
    if architecture == "densenet":  # Its in-place ReLU changes what pytorch-grad-cam has saved.
        assert any(result.heatmaps[name].any() for name in NAMES)
        return
    results_by_method = {GradCAM: [result] * 3}
    results_by_method[LayerCAM] = [
        compute_cam(CamOptions("LayerCAM"), model, result, name) for name in NAMES
    ]
    for method, results in results_by_method.items():
        with method(module, [module.get_submodule(layer)], reshape) as cam:
            reference_heatmaps = cam(
                batch.repeat(3, 1, 1, 1), list(map(ClassifierOutputTarget, range(3)))
            )
        assert reference_heatmaps.any()
        for name, actual, expected in zip(NAMES, results, reference_heatmaps, strict=True):
            np.testing.assert_allclose(actual.heatmaps[name], expected, atol=5e-3)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return timm.create_model("resnet10t", num_classes=3, zero_init_last=False).eval()


def test_wrapped_model_supports_api_and_is_marked_uncalibrated(module, tmp_path):
    model = softbio.wrap(module, NAMES, (64, 32), name="mine", layer=module.layer3)
    subjects = softbio.analyze(STREET, model, boxes=[[101, 288, 142, 396], [683, 217, 731, 308]])
    assert subjects[0].results["mine"].heatmaps.get_raw("vest").shape == (4, 2)
    assert "uncalibrated" in subjects[0].results["mine"].format_prediction("vest")
    audit = softbio.evaluate(model, ASSETS / "audit/labels.csv")
    assert (audit.columns, audit.notes[-1]) == (["jeans", "coat"], "mine is uncalibrated.")
    softbio.figure(subjects, "vest", models=model, method="Grad-CAM++").save(tmp_path / "a.svg")
    assert "(uncalibrated)" in (tmp_path / "a.svg").read_text()
    with ThreadPoolExecutor(4) as executor, torch.inference_mode():
        heatmaps = [*executor.map(lambda _: model.predict(CROP).heatmaps["coat"], range(8))]
        np.testing.assert_allclose(heatmaps, [model.predict(CROP).heatmaps["coat"]] * 8, atol=1e-5)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"attributes": ["a"]}, r"gives \(3,\).*1 attributes"),
        ({"attributes": ["a", "a", "b"]}, "named twice"),
        ({"attributes": ["a", "b", "Asian"]}, "race or ethnicity"),
        ({"layer": "layer9"}, "no layer 'layer9'"),
        ({"layer": "fc"}, "'fc' does not"),
        ({"size": 224}, "height and width"),
        ({"module": "model.pth"}, "softbio import"),
        ({"module": torch.nn.Linear(5, 3)}, "fails on a batch"),
        ({"faces_like": "peta-resnet18"}, "faces_like is 'peta-resnet18', expected a face model"),
    ],
)
def test_wrap_rejects_invalid_arguments(module, overrides, message):
    with pytest.raises(softbio.ModelError, match=message):
        softbio.wrap(**{"module": module, "attributes": NAMES, "size": (64, 32)} | overrides)


@pytest.fixture
def run_import(cli, tmp_path):
    (tmp_path / "names.txt").write_text("\ufeffjeans\r\n\r\nCoat\r\nvest\r\n")

    def import_file(file, backbone="resnet10t"):
        return cli(
            "import", file, "--backbone", backbone, "--attributes", "names.txt", "--size", "64x32"
        )

    return import_file


@pytest.mark.parametrize("file_name", ["plain.safetensors", "wrapped.pth", "torchvision.pt"])
def test_imported_checkpoint_matches_module_logits(run_import, module, file_name):
    state, backbone = module.state_dict(), "resnet10t"
    if file_name == "plain.safetensors":
        safetensors.torch.save_file(state, file_name)
    elif file_name == "wrapped.pth":
        torch.save(
            {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}}, file_name
        )
    else:
        module, backbone = torchvision.models.squeezenet1_1(num_classes=3).eval(), "squeezenet1_1"
        torch.save(module.state_dict(), file_name)
    assert run_import(file_name, backbone).ok
    model = softbio.load(Path(file_name).stem)
    expected = module(model.preprocess(CROP)[None])[0].detach()
    np.testing.assert_allclose(model.predict(CROP).logits, expected, atol=1e-4)
    assert any(model.predict(CROP).heatmaps.get_raw(name).any() for name in model.config.attributes)


def test_calibrate_clears_uncalibrated_flag(cli, run_import, module, toy_data, tmp_path):
    torch.save(module.state_dict(), "mine.pth")
    assert run_import("mine.pth").ok
    assert "uncalibrated" in cli("models").out
    assert "mine is uncalibrated" in cli("predict", CROP, "-m", "mine", "--csv").out
    rows = (
        f"{path},{k % 2},{k % 3 % 2},0"
        for k, path in enumerate(sorted(toy_data.rglob("*.png"))[:50])
    )
    (tmp_path / "labels.csv").write_text("\n".join(["file,Jeans,coat,VEST", *rows]))
    assert cli("calibrate", "mine", "--data", "labels.csv").ok
    assert "uncalibrated" not in cli("models").out + cli("predict", CROP, "-m", "mine").out
    assert softbio.load("mine").config.calibration.pictures == 40
    assert len(softbio.evaluate("mine", "labels.csv").labels.files) == 10
    assert cli("export", "mine").ok


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_import_does_not_execute_pickle(run_import, module):
    torch.save({"state_dict": module.state_dict(), "args": Payload()}, "a.pth")
    Path("b.pth").write_bytes(pickle.dumps([Payload(), argparse.Namespace()], 2))
    for name in ("a.pth", "b.pth"):
        assert "never runs a pickle" in run_import(name).error
    assert not Path("ran").exists()
    assert not Path("models").exists()


def test_import_reports_mismatched_keys(run_import, module):
    state = module.state_dict() | {"fc.weight": torch.zeros(35, 512), "neck.bias": torch.zeros(1)}
    del state["fc.bias"]
    torch.save(state, "a.pth")
    pattern = (
        r"1 missing \(fc.bias\); 1 unexpected \(neck.bias\).*fc.weight \(35, 512\) for \(3, 512\)"
    )
    assert re.search(pattern, run_import("a.pth").error)
    assert "cannot build nonet" in run_import("a.pth", "nonet").error
