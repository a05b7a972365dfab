"""Softmax, sigmoid and regression outputs of wrapped and imported models."""

import io
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import ASSETS, CROP
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputSoftmaxTarget
from torch import nn

import softbio
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.inference.batch import Row
from softbio.inference.pooling import Timeline
from softbio.reporting.batch_output import RowWriter

SIZE = (64, 32)
COLOURS = ["red", "green", "blue"]


class ManualSigmoid(nn.Module):
    def forward(self, logits):
        return 1 / (1 + (-logits).exp())


def create_module(biases, *activations):
    """Return a small network whose linear outputs are near ``biases``."""
    torch.manual_seed(0)
    head = nn.Linear(8, len(biases))
    head.bias.data = torch.tensor(biases, dtype=torch.float32)
    layers = nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head
    return nn.Sequential(*layers, *activations).eval()


def compute_outputs(module, model):
    return module(model.preprocess(CROP)[None])[0].detach()


def get_probabilities(result):
    return [attribute.probability for attribute in result.attributes.values()]


@pytest.mark.parametrize(
    ("activations", "output_type"),
    [([], None), ([nn.LogSoftmax(1)], None), ([nn.Softmax(1)], "probabilities")],
    ids=["logits", "log-softmax", "softmax"],
)
@pytest.mark.parametrize("biases", [[3, 3, 2], [25, 0, -25]])
def test_classes_have_softmax_probabilities(biases, activations, output_type):
    module = create_module(biases, *activations)
    model = softbio.wrap(module, classes={"colour": COLOURS}, size=SIZE, output_type=output_type)
    result = model.predict(CROP)
    expected = compute_outputs(module[:5], model).softmax(0)
    np.testing.assert_allclose(get_probabilities(result), expected, atol=1e-5)
    assert all(np.abs(result.heatmaps.get_raw(name)).max() > 0 for name in COLOURS)


def test_class_heatmaps_equal_grad_cam_of_softmax():
    module, crop = create_module([0, 0, 0]), resize(read_image(CROP), *SIZE[::-1])
    model = softbio.wrap(module, classes={"colour": COLOURS}, size=SIZE)
    batch = model.preprocess(crop)[None].repeat(3, 1, 1, 1)
    with GradCAM(module, [module[1]]) as cam:
        expected = cam(batch, list(map(ClassifierOutputSoftmaxTarget, range(3))))
    assert expected.any()
    np.testing.assert_allclose(list(model.predict(crop).heatmaps.values()), expected, atol=5e-3)


@pytest.mark.parametrize("activation", [nn.Sigmoid(), ManualSigmoid()])
def test_explicit_probabilities_are_returned_unchanged(activation):
    module = create_module([-3, 2], activation)
    model = softbio.wrap(module, ["hat", "vest"], SIZE, output_type="probabilities")
    expected = compute_outputs(module, model)
    np.testing.assert_allclose(get_probabilities(model.predict(CROP)), expected, atol=1e-5)


def test_regression_value_appears_in_all_outputs():
    module = create_module([34])
    model = softbio.wrap(module, regression=["age"], size=SIZE, name="mine")
    expected = float(compute_outputs(module, model))
    (subject,) = softbio.analyze(CROP, model, framing="crop")
    result = subject.results["mine"]
    assert not result.attributes
    assert result.regression == result.to_dict()["regression"] == {"age": pytest.approx(expected)}
    assert result.to_frame().value.tolist() == [pytest.approx(expected)]
    assert f"{expected:.4g}" in repr(result)
    assert f"{expected:.4g}" in result._repr_html_()
    figure = softbio.figure(subject, method="LayerCAM")
    assert figure.rows[0][1].caption == f"Age\n{expected:.4g}"
    RowWriter(stream := io.StringIO(), "csv", [model]).write(Row("a.png", 1, subject))
    row = dict(zip(*(line.split(",") for line in stream.getvalue().splitlines()), strict=True))
    assert float(row["mine.age"]) == pytest.approx(expected, abs=1e-3)
    with pytest.raises(softbio.DataError):
        softbio.evaluate(model, ASSETS / "audit/labels.csv")


@pytest.fixture(scope="module")
def multitask_module():
    return create_module([1, 2, 0, -1, 34, 5])


@pytest.fixture(scope="module")
def multitask_model(multitask_module):
    return softbio.wrap(
        multitask_module, ["coat"], SIZE, classes={"colour": COLOURS}, regression=["age", "beauty"]
    )


def test_output_types_combine_in_order(multitask_module, multitask_model):
    outputs = compute_outputs(multitask_module, multitask_model)
    result = multitask_model.predict(CROP)
    expected = torch.cat([outputs[:1].sigmoid(), outputs[1:4].softmax(0)])
    np.testing.assert_allclose(get_probabilities(result), expected, atol=1e-5)
    np.testing.assert_allclose(list(result.regression.values()), outputs[4:], atol=1e-4)
    (subject,) = softbio.analyze(CROP, multitask_model, framing="crop")
    assert list(subject.results[multitask_model.name].regression) == ["age"]
    assert softbio.evaluate(multitask_model, ASSETS / "audit/labels.csv").columns == ["coat"]


def test_track_pools_classes_and_regression(multitask_model):
    first = multitask_model.predict(CROP)
    second = replace(multitask_model.predict(CROP), regression={"age": 50, "beauty": 0})
    for name, probability in zip(COLOURS, (0.01, 0.01, 0.98), strict=True):
        second.attributes[name] = replace(second.attributes[name], probability=probability)
    timeline = Timeline(first)
    timeline.add_frame(0, first, 1, 100)
    timeline.add_frame(1, second, 1, 100)
    pooled = timeline.pool_results()
    assert sum(get_probabilities(pooled)[1:]) == pytest.approx(1)
    assert pooled.regression["age"] == pytest.approx((first.regression["age"] + 50) / 2)


PROBABILITIES = {"output_type": "probabilities"}
LOGITS = {"output_type": "logits"}
BINARY = {"attributes": ["hat", "vest"]}
GROUP = {"classes": {"headwear": ["hat", "cap"]}}


@pytest.mark.parametrize(
    ("biases", "activations", "arguments", "message"),
    [
        ([3, 3], [], {"attributes": ["female", "male"]}, "classes="),
        ([3, 3], [], {"attributes": ["with_mask", "without_mask"]}, "classes="),
        ([3, 3], [nn.Softmax(1)], BINARY, "classes="),
        ([3, 3], [nn.Softmax(1)], BINARY | PROBABILITIES, "classes="),
        ([3, 3], [nn.LogSoftmax(1)], BINARY, "classes="),
        ([3, 3], [nn.Softmax(1)], GROUP, 'output_type="probabilities"'),
        ([3, 3], [nn.Sigmoid()], BINARY, 'output_type="probabilities"'),
        ([3, 3], [nn.Sigmoid()], BINARY | LOGITS, 'output_type="probabilities"'),
        ([3, 3], [ManualSigmoid()], BINARY, 'output_type="probabilities"'),
        ([3, 3], [nn.Sigmoid()], GROUP | PROBABILITIES, "do not sum to 1"),
        ([3, 3], [], BINARY | PROBABILITIES, 'output_type="logits"'),
        ([34], [], {"attributes": ["age"]}, r"regression=\['age'\]"),
        ([34], [], {"attributes": ["age"]} | LOGITS, r"regression=\['age'\]"),
        ([0.3], [], {"attributes": ["age"]}, r"regression=\['age'\]"),
        ([0, 170], [], {"attributes": ["hat", "stature"]}, r"regression=\['stature'\]"),
        ([0], [], {}, "No output is named"),
        ([0], [], {"classes": {"headwear": ["hat"]}}, "expected at least 2"),
        ([0, 0], [], {"classes": ["hat", "cap"]}, "expected a mapping"),
        ([0, 0], [], {"classes": {"ethnicity": ["a", "b"]}}, "race or ethnicity"),
        ([0], [], {"regression": ["skin_tone"]}, "race or ethnicity"),
        ([0, 0], [], {"attributes": ["old"], "regression": ["Old"]}, "named twice"),
        ([0, 0], [], BINARY | {"output_type": "softmax"}, "output_type"),
        ([0, 0], [], BINARY | {"size": None}, "size is missing"),
    ],
)
def test_mismatch_names_the_argument(biases, activations, arguments, message):
    with pytest.raises(softbio.ModelError, match=message):
        softbio.wrap(create_module(biases, *activations), **{"size": SIZE} | arguments)


def test_explicit_logits_override_names():
    module = create_module([3, 3])
    model = softbio.wrap(module, ["female", "male"], SIZE, output_type="logits")
    expected = compute_outputs(module, model).sigmoid()
    np.testing.assert_allclose(get_probabilities(model.predict(CROP)), expected, atol=1e-5)


@pytest.fixture
def import_module(cli):
    def run_import(module, backbone, *options):
        torch.save(module.state_dict(), "mine.pth")
        Path("names.txt").write_text("female\nmale\n")
        arguments = "--backbone", backbone, "--attributes", "names.txt", "--size", "96x96"
        return cli("import", "mine.pth", *arguments, "--overwrite", *options)

    return run_import


def test_imported_softmax_checkpoint(import_module):
    torch.manual_seed(0)
    module = torchvision.models.squeezenet1_1(num_classes=2).eval()
    assert "--activation" in import_module(module, "squeezenet1_1").error
    assert import_module(module, "squeezenet1_1", "--activation", "softmax").ok
    model = softbio.load("mine")
    expected = compute_outputs(module, model).softmax(0)
    np.testing.assert_allclose(get_probabilities(model.predict(CROP)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("backbone", "aux_logits", "transform_input"),
    [("inception_v3", True, True), ("googlenet", False, True), ("googlenet", True, False)],
)
def test_imported_inception_keeps_transform_input(
    import_module, backbone, aux_logits, transform_input
):
    torch.manual_seed(0)
    options = {"aux_logits": aux_logits, "transform_input": transform_input, "init_weights": False}
    module = torchvision.models.get_model(backbone, num_classes=2, **options).eval()
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d):  # Otherwise the logits barely depend on the input.
            nn.init.kaiming_normal_(layer.weight)
    flags = [] if transform_input else ["--no-transform-input"]
    assert import_module(module, backbone, "--activation", "sigmoid", *flags).ok
    model = softbio.load("mine")
    actual = model.predict(CROP).logits
    np.testing.assert_allclose(actual, compute_outputs(module, model), atol=1e-4)
    module.transform_input = not transform_input
    assert not np.allclose(actual, compute_outputs(module, model), atol=1e-3)
