"""Modules with unusual inputs and outputs, transformers classifiers and training checkpoints."""

import argparse
import pickle

import numpy as np
import pytest
import timm
import torch
import transformers
from helpers import CROP
from PIL import Image
from torch import nn

import softbio
from softbio.inference.checkpoints import import_checkpoint

NAMES = ["hat", "vest"]
SIZE = (64, 32)


class Network(nn.Module):
    """Restores the gradient mode after its backbone, which Grad-CAM has to handle."""

    def __init__(self, pack_outputs=lambda logits, features: logits, channels=3, is_frozen=False):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Conv2d(channels, 8, 8, 8), nn.Linear(8, 2)
        self.pack_outputs, self.is_frozen = pack_outputs, is_frozen

    def forward(self, batch):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_frozen):
            features = self.backbone(batch).relu()
        return self.pack_outputs(self.head(features.mean((2, 3))), features)


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda logits, features: ([logits], features),
        lambda logits, features: (features, logits),
        lambda logits, features: [logits[:, 0], logits[:, 1:]],
        lambda logits, features: {"auxiliary": -logits, "logits": logits},
        lambda logits, features: {"features": features, "scores": logits[..., None, None]},
    ],
)
def test_nested_outputs_equal_plain_ones(pack_outputs):
    expected = softbio.wrap(Network(), NAMES, SIZE).predict(CROP)
    actual = softbio.wrap(Network(pack_outputs), NAMES, SIZE).predict(CROP)
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-6)
    np.testing.assert_allclose(actual.heatmaps["hat"], expected.heatmaps["hat"], atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize("kind", ["no_grad", "TorchScript"])
def test_module_without_usable_layer_gets_occlusion_maps(kind):
    module = Network(is_frozen=kind == "no_grad").eval()
    if kind == "TorchScript":
        # torch 2.16 has no public way to create one.
        module = torch.jit._trace.trace(module, torch.zeros(1, 3, *SIZE))
    result = softbio.wrap(module, NAMES, SIZE).predict(CROP)
    expected = softbio.compute_heatmaps(softbio.wrap(Network(), NAMES, SIZE), CROP, "occlusion")
    for heatmaps in (result.heatmaps, pickle.loads(pickle.dumps(result)).heatmaps):
        np.testing.assert_allclose(heatmaps.against["hat"], expected.against["hat"], atol=1e-3)


def test_one_channel_module_receives_greyscale():
    module, image = Network(channels=1), Image.open(CROP).convert("RGB").resize(SIZE[::-1])
    grey = torch.tensor(np.asarray(image.convert("L")))[None, None] / 255
    actual = softbio.wrap(module, NAMES, SIZE, mean=0.5, std=0.25).predict(image).logits
    np.testing.assert_allclose(actual, module((grey - 0.5) / 0.25)[0].detach(), atol=2e-3)


def test_function_of_probabilities_needs_output_type():
    def predict(batch):
        return (1 + np.tanh(batch[:, :2].mean((2, 3)))) / 2

    with pytest.raises(softbio.ModelError, match='output_type="probabilities"'):
        softbio.wrap(predict, NAMES, SIZE)
    with pytest.raises(softbio.ModelError, match="not an ONNX model"):
        softbio.wrap("missing.onnx", NAMES)


def test_transformers_classifier_equals_its_pipeline(tmp_path):
    """The labels are ImageNet's first 400, which include "African elephant"."""
    torch.manual_seed(0)
    labels = timm.data.ImageNetInfo().label_descriptions()[:400]
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(labels))
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    processor.save_pretrained(tmp_path)
    model = softbio.load(tmp_path)
    result = model.predict(CROP)
    for item in transformers.pipeline("image-classification", str(tmp_path))(str(CROP)):
        assert result.attributes[item["label"]].probability == pytest.approx(item["score"], 1e-4)
    cams = model.network.compute_logits_and_cams(model.to_input([result.crop]), [5, 7])[1]
    np.testing.assert_allclose(result.heatmaps.get_raw(labels[7]), cams[0, 1], atol=1e-7)
    # The centre crop is 80 pixels of a 200 x 100 image.
    rows, columns = model.config.preprocessing.map_to_crop(np.ones((32, 32)), 200, 100).nonzero()
    extent = [rows.min(), rows.max() + 1, columns.min(), columns.max() + 1]
    assert extent == pytest.approx([60, 140, 10, 90], abs=2)


@pytest.mark.parametrize("layout", ["timm", "pedestrian"])
def test_training_checkpoint_is_imported(layout, tmp_path):
    torch.manual_seed(0)
    module = timm.create_model("test_resnet", num_classes=2 if layout == "timm" else 0)
    if layout == "pedestrian":
        logits = nn.Sequential(nn.Linear(module.num_features, 2), nn.BatchNorm1d(2))
        for tensor in list(logits[1].state_dict().values())[:4]:
            tensor.uniform_(0.5, 2)
        classifier = nn.Sequential()
        classifier.add_module("logits", logits)
        backbone, module = module, nn.Sequential()
        module.add_module("backbone", backbone)
        module.add_module("classifier", classifier)
    metadata = {"args": argparse.Namespace(lr=0.1), "metric": np.float64(0.8), "ma": np.ones(2)}
    torch.save({"state_dict": module.state_dict()} | metadata, tmp_path / "last.pth")
    _, network = import_checkpoint(tmp_path / "last.pth", "test_resnet", NAMES, SIZE)
    batch = torch.randn(2, 3, *SIZE)
    torch.testing.assert_close(network(batch), module.eval()(batch))
