"""Multi-source training, and the teacher's pseudo-labels."""

import shutil

import numpy as np
import pytest
import torch
from helpers import TOY_RECIPE, write_toy_sources
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit

import softbio
from softbio.data import read_dataset
from softbio.data.sources import LabelRule
from softbio.evaluation.metrics import compute_auc
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.models.catalog import locate_model
from softbio.training.recipe_file import read_recipe
from softbio.training.teacher import prompt_scoring
from softbio.training.teacher.labels import compute_pseudo_labels
from softbio.training.teacher.siglip import Siglip

SOURCES = """
input_scales = [0.75, 1]
calibration.rule = "0.5"

[[sources]]
path = "peta"
upright = true
teacher_share = 0.3
labels = { hat = "accessoryHat", jeans = "lowerBodyJeans" }
rates = { helmet = 0.4 }

[[sources]]
path = "cfpd"
upright = true
labels = { hat = "hat", jeans = { maybe = "pants" } }
rates = { helmet = 0.4 }

[[sources]]
path = "voc"
labels = { person = "person", feet_in_view = "feet_in_view" }
rates = { helmet = 0.4 }

[teacher]
hat = { prompts = "red" }
jeans = { prompts = "green" }
helmet = { prompts = "blue", words_share = 1 }
"""


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = write_toy_sources(tmp_path_factory.mktemp("sources"))
    recipe = TOY_RECIPE.replace("narrow = 0.2", "truncate = 0.1").replace(
        'sample_weights = "deepmar"', "outside_part = 0.02"
    )
    (root / "toy.toml").write_text(recipe + SOURCES)
    return root


@pytest.fixture
def embedded_images(monkeypatch, tmp_path):
    """Mock SigLIP with colour embeddings. The returned list records every embedded image."""
    recorded_images = []

    def embed_images(_, images):
        recorded_images.extend(images)
        patches = (
            torch.tensor(np.stack([resize(image, 8, 8) for image in images])).flatten(1, 2) / 255
        )
        patches = torch.cat([patches, torch.ones_like(patches)], 2)
        return torch.cat([patches.amax(1, keepdim=True), patches], 1).half()

    def embed_prompts(_, prompts):
        return torch.tensor(
            [
                [prompt == colour for colour in ("red", "green", "blue", 0, 0, 0)]
                for prompt in prompts
            ]
        ).float()

    monkeypatch.setenv("SOFTBIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Siglip, "embed_images", embed_images)
    monkeypatch.setattr(Siglip, "embed_prompts", embed_prompts)
    return recorded_images


def test_model_learns_from_multiple_sources_and_pseudo_labels(cli, data_directory, embedded_images):
    arguments = ["train", "--data", data_directory, "--recipe", data_directory / "toy.toml"]
    run = cli(*arguments)
    assert run.ok, run
    model = softbio.load("my-toy-test_resnet")
    assert (model.config.attributes, model.config.visibility) == (["hat", "jeans", "helmet"], True)
    assert model.report.by_source["PETA"].pictures == 70  # Only unseen people.
    assert model.report.by_source["PETA"].auc > 0.95
    assert model.report.visibility["person"].auc > 0.95
    # Truncated views give labels of both classes for the parts that no source labels.
    assert model.report.visibility["legs_in_view"].auc is not None
    assert model.config.calibration.slope[model.config.outputs.index("legs_in_view")] != 1
    assert [model.is_untested(name) for name in model.config.attributes] == [False, False, True]
    assert "model-labelled" in (locate_model(model.name)[1] / "README.md").read_text()

    # No source labels helmets. Their prompt matches the blue band of the toy images.
    peta = read_dataset(data_directory / "peta").get_split("test")
    helmets = [
        prediction.attributes["helmet"].probability
        for prediction in model.iter_predictions(peta.paths)
    ]
    assert compute_auc(peta.labels[:, 2], np.array(helmets)) > 0.9

    test = (
        read_recipe(str(data_directory / "toy.toml"))
        .read_data(data_directory, False, ())
        .get_split("test")
    )
    embedded_bytes = {image.tobytes() for image in embedded_images}
    assert not any(
        read_image(path).tobytes() in embedded_bytes for path in [*test.paths, *peta.paths]
    )
    embedded_images.clear()
    assert cli(
        *arguments, "--epochs", 1, "--set", "teacher.hat.words_share=0.2", "--out", "again"
    ).ok
    assert embedded_images == []
    assert "By source" in cli("evaluate", model.name, "--data", data_directory).out


def test_label_cache_is_keyed_by_image_content(data_directory, embedded_images, tmp_path):
    root = shutil.copytree(data_directory, tmp_path / "sources")
    recipe = read_recipe(str(root / "toy.toml"))
    dataset = recipe.read_data(root, False, ())
    before = compute_pseudo_labels(recipe, dataset)
    path = dataset.get_split("train").paths[0]
    Image.fromarray(255 - read_image(path)).save(path)
    embedded_images.clear()
    after = compute_pseudo_labels(recipe, recipe.read_data(root, False, ()))
    assert any(np.array_equal(pixels, read_image(path)) for pixels in embedded_images)
    assert not np.allclose(before[0], after[0])


def test_source_splits_are_disjoint_by_person(data_directory):
    dataset = read_recipe(str(data_directory / "toy.toml")).read_data(data_directory, False, ())
    assert dataset.source_names == ("PETA", "CFPD", "VOC")
    assert len(set(zip(dataset.people, dataset.splits, strict=True))) == len(set(dataset.people))
    assert not dataset.label_mask[dataset.source_indices == 2, :3].any()


def test_label_rule_supports_unknown_and_inverted_labels(data_directory):
    cfpd = read_dataset(data_directory / "cfpd")
    hat, pants = cfpd.select_attributes(["hat", "pants"]).labels.T
    labels, label_mask = LabelRule(any="hat", maybe="pants", invert=True).apply_to(cfpd)
    assert np.array_equal(label_mask, hat | ~pants)
    assert np.array_equal(labels, ~hat & ~pants)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("sources=[{path='ccp'}]", "does not contain ccp"),
        ("sources=[{path='peta',labels={hat='cap'}}]", "has no label 'cap'"),
        ("teacher.hat.prompts=an Asian man", "about race"),
        ("teacher.hat.against=an Asian man", "about race"),
        ("sources=[{path='peta',rates_from='voc'}]", "no earlier source"),
        ("sources=[]", "teacher requires sources"),
    ],
)
def test_train_reports_invalid_source(cli, data_directory, setting, message):
    assert (
        message
        in cli(
            "train",
            "--data",
            data_directory,
            "--recipe",
            data_directory / "toy.toml",
            "--set",
            setting,
        ).error
    )


@given(st.integers(0, 1000), st.floats(0.01, 0.99))
def test_fit_offset_matches_target_rate(seed, rate):
    logits = np.random.default_rng(seed).normal(size=200) * 3
    shifted = logits + prompt_scoring.fit_offset(logits, rate)
    assert expit(shifted).mean() == pytest.approx(rate)
