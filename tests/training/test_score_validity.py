"""Reported scores are valid: no test leakage, no constant model, no diverged run."""

import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import write_toy_manifest
from PIL import Image

import softbio
from softbio.data import read_dataset
from softbio.data.splits import CUSTOM_SPLIT_NOTE
from softbio.errors import DataError, RecipeError
from softbio.studies.runs import train_all_runs
from softbio.training.attribute_task import AttributeTask
from softbio.training.checkpoint import Checkpoint
from softbio.training.recipe_file import read_recipe
from softbio.training.train import train_model

RECIPE = """
epochs = 1
batch_size = 16
pretrained = false
precision = "float32"
architecture = { backbone = "test_resnet", last_stride = 1, dropout = 0 }
preprocessing = { height = 32, width = 32 }
optimizer = { learning_rate = 0.01 }
augmentation = { flip = false, scale = 0, shift = 0, colour = 0 }
"""
ATTRIBUTES = ("a", "b", "c", "d")


class RandomLabels:
    """A pool of random images, whose labels are independent of them."""

    def __init__(self, seed, directory):
        self.rng, self.directory = np.random.default_rng(seed), directory
        self.images = self.rng.integers(0, 256, (200, 2, 2, 3), np.uint8)
        self.labels = self.rng.random((200, len(ATTRIBUTES))) < [0.3, 0.4, 0.6, 0.7]

    def write_csv(self, name, indices, splits=None):
        """Write the images under new names. A repeated index is a byte-identical copy."""
        lines = [",".join(["file", *ATTRIBUTES, *(["split"] if splits else [])])]
        for row, index in enumerate(indices):
            file_name = f"{name}-{row}.png"
            Image.fromarray(self.images[index]).resize((32, 32)).save(self.directory / file_name)
            cells = [file_name, *map(str, self.labels[index]), *([splits[row]] if splits else [])]
            lines.append(",".join(cells))
        path = self.directory / f"{name}.csv"
        path.write_text("\n".join(lines))
        return path


@pytest.fixture
def pool(tmp_path):
    return RandomLabels(0, tmp_path)


@pytest.fixture
def build_recipe(tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)

    def build_with_overrides(*overrides, start_from=None):
        return read_recipe(str(tmp_path / "recipe.toml"), overrides, start_from and str(start_from))

    return build_with_overrides


@pytest.fixture
def interrupt_training(monkeypatch):
    """Run ``train_model`` until it has saved a checkpoint of ``step``."""
    save = Checkpoint.save

    def train_until_step(*arguments, step=1):
        def save_and_interrupt(checkpoint, state):
            if state["step"] == step:
                save(checkpoint, state)
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "save", save_and_interrupt)
            with pytest.raises(KeyboardInterrupt):
                train_model(*arguments, checkpoint_seconds=0)

    return train_until_step


def get_scored_images(model, labels, split="test"):
    return set(softbio.evaluate(model, labels, split=split).pictures.file)


@pytest.mark.parametrize("seed", [0, 1])
def test_random_labels_never_score_clearly_above_chance(
    seed, build_recipe, interrupt_training, tmp_path
):
    """The network memorises its training images, so any leak would lift a score."""
    pool, parent, child = RandomLabels(seed, tmp_path), tmp_path / "parent", tmp_path / "child"
    recipe = build_recipe("epoch_pictures=1600")
    indices = pool.rng.permutation(np.arange(80).repeat(pool.rng.integers(2, 5, 80)))
    labels = pool.write_csv("first", indices)
    interrupt_training(recipe, read_dataset(labels), parent, step=int(pool.rng.integers(1, 100)))
    scores = {"resumed, with copies": train_model(recipe, read_dataset(labels), parent).all["0.5"]}

    results = softbio.load(parent).iter_predictions(read_dataset(labels).get_split("train").paths)
    predicted = np.array([result.logits > 0 for result in results])
    assert (predicted == read_dataset(labels).get_split("train").labels).mean() > 0.9

    renamed = pool.write_csv("second", pool.rng.permutation(120))
    recipe = build_recipe("optimizer.learning_rate=1e-4", start_from=parent)
    interrupt_training(recipe, read_dataset(renamed), child)
    scores["--from"] = train_model(recipe, read_dataset(renamed), child).all["0.5"]
    accuracies = {name: value.mean_accuracy for name, value in scores.items()}
    for path in (labels, renamed):
        audit = softbio.evaluate(child, path, thresholds="0.5")
        accuracies[f"evaluate on {path.name}"] = audit.attributes.balanced_accuracy.mean()
    # About 12 distinct images x 4 labels give a standard error of 0.075.
    assert max(accuracies.values()) < 0.7, accuracies


def test_evaluate_skips_the_images_of_every_ancestor(pool, build_recipe, tmp_path):
    start_from, paths = None, []
    for generation in range(3):
        paths.append(
            pool.write_csv(f"set{generation}", range(40 * generation, 40 * generation + 40))
        )
        output_path = tmp_path / f"model{generation}"
        train_model(build_recipe(start_from=start_from), read_dataset(paths[-1]), output_path)
        start_from = output_path
    for path in paths:
        expected = {image.name for image in read_dataset(path).get_split("test").paths}
        assert get_scored_images(start_from, path) == expected
    card = (start_from / "README.md").read_text()
    assert "- `model1`, which learned from set1.csv: **those of its owner**" in card
    assert "- `model0`, which learned from set0.csv" in card


def test_explicit_test_split_excludes_parent_images(pool, build_recipe, tmp_path):
    splits = ["train"] * 20 + ["validation"] * 5 + ["test"] * 10
    train_model(
        build_recipe(),
        read_dataset(pool.write_csv("first", range(35), splits)),
        tmp_path / "parent",
    )
    recipe = build_recipe(start_from=tmp_path / "parent")
    overlapping = pool.write_csv("second", [*range(100, 131), 0, 1, 20, 30], splits)
    assert (
        train_model(recipe, read_dataset(overlapping), tmp_path / "child").all["f1"].pictures == 7
    )
    exhausted = pool.write_csv("third", [*range(100, 125), *range(10)], splits)
    with pytest.raises(DataError, match=r"has seen every test image of third\.csv"):
        train_model(recipe, read_dataset(exhausted), tmp_path / "other")


def test_seen_images_of_csv_source_are_recorded(pool, build_recipe, tmp_path):
    labels, recipe = (
        pool.write_csv("first", range(40)),
        build_recipe("sources=[{path='first.csv'}]"),
    )
    train_model(recipe, recipe.read_data(tmp_path, False, ()), tmp_path / "model")
    assert len(get_scored_images(tmp_path / "model", labels)) == 8


def test_train_rejects_parent_from_different_benchmark_split(toy_data, build_recipe, tmp_path):
    dataset = read_dataset(toy_data)
    dataset = replace(
        dataset, source=dataset.source.model_copy(update={"variant": CUSTOM_SPLIT_NOTE})
    )
    for parent in ("peta-resnet18", "people-resnet18"):
        with pytest.raises(DataError, match=f"{parent} learned from another split of PETA"):
            train_model(build_recipe(start_from=parent), dataset, tmp_path / "model")


def test_changed_inputs_invalidate_a_checkpoint(pool, build_recipe, interrupt_training, tmp_path):
    labels, parent = pool.write_csv("first", range(40)), tmp_path / "parent"
    train_model(build_recipe(), read_dataset(labels), parent)
    recipe = build_recipe("epochs=2", start_from=parent)
    labels = pool.write_csv("second", range(40, 80))
    interrupt_training(recipe, read_dataset(labels), tmp_path / "child")
    pool.images[40] = 0
    with pytest.raises(RecipeError, match=r"different data\. "):
        train_model(
            recipe, read_dataset(pool.write_csv("second", range(40, 80))), tmp_path / "child"
        )
    train_model(
        build_recipe("seed=1"), read_dataset(tmp_path / "first.csv"), parent, overwrite=True
    )
    with pytest.raises(RecipeError, match="different data, parent weights"):
        train_model(recipe, read_dataset(labels), tmp_path / "child")


def test_study_retrains_after_image_changes(pool, build_recipe, tmp_path):
    def run_study():
        dataset = read_dataset(pool.write_csv("first", range(40)))
        return train_all_runs({"run": (build_recipe(), dataset)}, tmp_path / "runs")["run"]

    initial_result = run_study()
    assert run_study() == initial_result
    pool.images[0] = 0
    assert run_study() != initial_result


@pytest.mark.parametrize(("blanked", "missing_class"), [("False", "no"), ("True", "yes")])
def test_train_rejects_single_class_column(pool, cli, build_recipe, blanked, missing_class):
    labels = pool.write_csv("first", range(40))
    labels.write_text(labels.read_text().replace(f".png,{blanked},", ".png,,"))
    arguments = ["train", "--data", labels, "--recipe", "recipe.toml", "--out", "model"]
    error = cli(*arguments).error
    assert f"column 'a' has no '{missing_class}'" in error
    assert "blank cell means unlabelled" in error
    assert cli(*arguments, "--ignore", "a").ok


def test_another_source_may_supply_the_second_class(pool, build_recipe, tmp_path):
    for name, label in (("positives", True), ("negatives", False)):
        pool.write_csv(name, np.flatnonzero(pool.labels[:, 0] == label)[:30])
    recipe = build_recipe("sources=[{path='positives.csv'},{path='negatives.csv'}]")
    report = train_model(recipe, recipe.read_data(tmp_path, False, ()), tmp_path / "model")
    assert report.all["f1"].attributes["a"].positives == 6


def test_train_rejects_single_gender_manifest(age_recipe, tmp_path):
    manifest = write_toy_manifest(tmp_path, 10)
    manifest.write_text(manifest.read_text().replace("female", ""))
    with pytest.raises(DataError, match="column 'gender' has no 'female'"):
        train_model(read_recipe(age_recipe), read_dataset(manifest), tmp_path / "model")


@pytest.mark.parametrize("learning_rate", [30, 1e8])
def test_diverged_run_is_not_saved(pool, cli, build_recipe, learning_rate):
    """With one step, every training loss is finite and only validation shows the divergence."""
    arguments = ["train", "--data", pool.write_csv("first", range(40)), "--recipe", "recipe.toml"]
    arguments += ["--set", f"optimizer.learning_rate={learning_rate}", "--out", "model"]
    for _ in range(2):  # Repeating the command must not resume past the check.
        assert "diverged: the final validation loss" in cli(*arguments).error
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("losses", "early_stopping", "is_saved"),
    [([1e8, 0.7], 0, True), ([1e8, 3], 0, False), ([0.7, 3], 0, True), ([0.7, np.nan], 1, True)],
)
def test_loss_spike_is_accepted_only_if_saved_weights_recovered(
    pool, build_recipe, interrupt_training, monkeypatch, tmp_path, losses, early_stopping, is_saved
):
    monkeypatch.setattr(
        AttributeTask, "run_validation", lambda _, epoch, __: {"validation loss": losses[epoch]}
    )
    recipe = build_recipe("epochs=2", f"early_stopping={early_stopping}")
    arguments = recipe, read_dataset(pool.write_csv("first", range(40))), tmp_path / "model"
    interrupt_training(*arguments)
    with nullcontext() if is_saved else pytest.raises(RecipeError, match="diverged"):
        train_model(*arguments)
    assert (tmp_path / "model").exists() == is_saved


def test_perfect_model_scores_100_on_custom_csv(cli, toy_data, toy_recipe, tmp_path):
    """Most images have no positive label, which the benchmarks' per-image F1 scores as 0."""
    dataset = read_dataset(shutil.copytree(toy_data, tmp_path / "data"))
    rows = (
        f"{path},{label}" for path, label in zip(dataset.paths, dataset.labels[:, 0], strict=True)
    )
    Path("labels.csv").write_text("\n".join(["file,hat", *rows]))
    arguments = [
        "--recipe",
        toy_recipe,
        "--set",
        "augmentation={}",
        "--epochs",
        3,
        "--out",
        "model",
    ]
    scores = json.loads(cli("train", "--data", "labels.csv", *arguments, "--json").out)["all"]
    assert scores["mean_accuracy"] == 1
    assert [scores[name] for name in ("accuracy", "precision", "recall", "f1")] == [1] * 4
    assert "mA 100.0, F1 100.0" in cli("evaluate", "./model", "--data", "labels.csv").out
    assert "averaged over attributes" in Path("model/README.md").read_text()


def test_model_card_lists_shipped_ancestors_without_absolute_paths(pool, build_recipe, tmp_path):
    dataset = read_dataset(pool.write_csv("first", range(40)))
    overrides = [
        "preprocessing.height=32",
        "preprocessing.width=32",
        "optimizer.learning_rate=1e-5",
    ]
    train_model(
        build_recipe(*overrides, start_from="people-resnet18"), dataset, tmp_path / "parent"
    )
    train_model(
        build_recipe(*overrides, start_from=tmp_path / "parent"), dataset, tmp_path / "child"
    )
    card, config = (
        (tmp_path / "child" / name).read_text() for name in ("README.md", "config.json")
    )
    assert re.search(r"- `parent`.*\n- `people-resnet18`.*non-commercial research only", card)
    assert "ImageNet" in card
    assert str(tmp_path) not in card + config
