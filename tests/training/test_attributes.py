import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CROP, build_command, wait_until

import softbio
from softbio.data import read_dataset
from softbio.models.catalog import SHIPPED_MODELS
from softbio.models.model_io import MODEL_FILES
from softbio.training.attribute_task import AttributeTask
from softbio.training.precision import train_depthwise_in_float32
from softbio.training.recipe_file import read_recipe


@pytest.fixture
def train_arguments(toy_data, toy_recipe):
    return ["train", "--data", toy_data, "--recipe", toy_recipe]


def run_in_two_processes(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1", *build_command(*arguments, "--json")[1:]]
    process = subprocess.run(launcher, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_tiny_model_learns_attributes(trained_directory):
    assert sorted(path.name for path in trained_directory.iterdir()) == sorted(MODEL_FILES)
    assert list(trained_directory.parent.iterdir()) == [trained_directory]
    report = softbio.load(trained_directory).report
    assert (report.all["f1"].pictures, report.unseen["f1"].pictures) == (80, 70)
    assert report.unseen["f1"].mean_accuracy > 0.9
    assert f"{report.unseen['f1'].f1 * 100:.1f}" in (trained_directory / "README.md").read_text()


def test_person_balance_applies_until_uniform_epochs(toy_data, toy_recipe, tmp_path):
    dataset = read_dataset(toy_data)
    # One person has 100 images.
    dataset = replace(dataset, people=np.maximum(np.arange(len(dataset)), 99))
    recipe = read_recipe(toy_recipe, ["person_balance=0.5", "even_share=0.2"])
    task = AttributeTask(recipe, dataset, tmp_path)
    balanced, uniform = (task.sample_rows(epoch, np.random.default_rng(0)) for epoch in (3, 4))
    assert (balanced < 100).sum() == pytest.approx(170 * 10 / (10 + 70), abs=8)
    assert sorted(uniform) == list(range(170))


@pytest.mark.slow
def test_resume_after_kill_gives_identical_weights(
    cli, train_arguments, trained_directory, tmp_path
):
    arguments = [*train_arguments, "--out", "run", "--checkpoint-seconds", 0]
    with subprocess.Popen(build_command(*arguments), stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "run.training" / "checkpoint.pt").exists)
            assert "Another process" in cli(*arguments).error
        finally:
            process.kill()
    assert not (tmp_path / "run").exists()
    assert "different epochs" in cli(*arguments, "--epochs", 9).error
    assert "Resuming from step" in cli(*arguments).err
    weights = "model.safetensors"
    assert (tmp_path / "run" / weights).read_bytes() == (trained_directory / weights).read_bytes()


@pytest.mark.slow
def test_distributed_training_matches_single_process(train_arguments, trained_directory, tmp_path):
    distributed = run_in_two_processes(*train_arguments, "--out", tmp_path / "run")["unseen"]
    single_process = softbio.load(trained_directory).report.unseen["f1"]
    assert (distributed["mean_accuracy"], distributed["auc"]) == pytest.approx(
        (single_process.mean_accuracy, single_process.auc), abs=0.03
    )


@pytest.mark.slow
def test_distributed_training_unfreezes_in_phases(
    toy_faces, age_recipe, trained_age_directory, tmp_path
):
    arguments = ["train", "--data", toy_faces, "--recipe", age_recipe, "--out", tmp_path / "run"]
    distributed = run_in_two_processes(*arguments)["by_distance"]["4 m"]
    assert distributed["mae"] == pytest.approx(
        softbio.load(trained_age_directory).report.by_distance["4 m"].mae, abs=3
    )


def test_train_requires_overwrite_for_existing_model(
    cli, train_arguments, custom_model_directory, tmp_path
):
    arguments = [*train_arguments, "--epochs", 1, "--out"]
    (custom_model_directory / "notes.txt").write_text("mine")
    assert "--overwrite" in cli(*arguments, custom_model_directory).error
    assert "not a model folder" in cli(*arguments, tmp_path, "--overwrite").error
    assert softbio.load(custom_model_directory).config.recipe["epochs"] == 5
    assert cli(*arguments, custom_model_directory, "--overwrite").ok
    assert softbio.load(custom_model_directory).config.recipe["epochs"] == 1
    assert (custom_model_directory / "notes.txt").read_text() == "mine"


def test_paper_recipe_trains_and_model_is_listed(cli, toy_data):
    small_model_settings = ["pretrained=false", "preprocessing.height=32", "preprocessing.width=32"]
    small_model_settings += [
        "architecture.head=dense",
        "preprocessing.fit=stretch",
        "preprocessing.crop=0.875",
    ]
    arguments = ["--recipe", "peta-paper", "--backbone", "test_resnet", "--epochs", 1]
    assert cli(
        "train",
        "--data",
        toy_data,
        *arguments,
        *(f"--set={setting}" for setting in small_model_settings),
    ).ok
    assert "my-peta-test_resnet" in cli("models").out
    assert softbio.load("my-peta-test_resnet").config.calibration.fitted_on == "train"


def test_frozen_stages_keep_their_weights_and_statistics(
    cli, train_arguments, toy_data, toy_recipe, tmp_path
):
    settings = ["frozen_stages=2", "storage=float32", "epochs=1"]
    assert cli(*train_arguments, "--out", "run", *(f"--set={setting}" for setting in settings)).ok
    task = AttributeTask(read_recipe(toy_recipe, settings), read_dataset(toy_data), tmp_path)
    trained_state = softbio.load(tmp_path / "run", device="cpu").network.state_dict()
    changed_layers = {
        name.split(".")[1]
        for name, initial_tensor in task.network.state_dict().items()
        if name.startswith("backbone") and not torch.equal(initial_tensor, trained_state[name])
    }
    assert changed_layers == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("epoch=3", "epoch: Extra inputs"),
        ("epochs=0", "epochs: Input should be greater"),
        ("epochs", "Invalid override 'epochs'"),
        ("architecture.backbone=resnet19", "timm has no model"),
        ("architecture.backbone=test_vit", "last_stride=2"),
        ("calibration.rule=best", "not a threshold rule"),
        ("loss.attribute_weights.hat=2", "names 'hat'"),
        ("optimizer.learning_rate=1e30", "diverged"),
    ],
)
def test_train_reports_invalid_setting(cli, train_arguments, setting, message):
    assert message in cli(*train_arguments, "--set", setting).error


def test_depthwise_layers_get_float32_gradients_under_mixed_precision():
    torch.manual_seed(0)
    layer, batch = torch.nn.Conv2d(8, 8, 5, groups=8), torch.randn(2, 8, 9, 9)
    (expected_gradient,) = torch.autograd.grad(layer(batch).square().sum(), layer.weight)
    train_depthwise_in_float32(layer)
    with torch.autocast("cpu", torch.bfloat16):
        float32_output, bfloat16_output = layer(batch), layer(batch.bfloat16())
    assert torch.equal(
        torch.autograd.grad(float32_output.square().sum(), layer.weight)[0], expected_gradient
    )
    assert bfloat16_output.dtype == torch.bfloat16


@pytest.mark.parametrize("name", SHIPPED_MODELS)
def test_shipped_models_match_shipped_recipes(name):
    family, _, backbone = name.partition("-")
    recipe_names = {"celeba": "faces", "utkface": "ages", "people-siglip2": "people-siglip2"}
    overrides = [f"architecture.backbone={backbone}.tv_in1k"] if "resnet" in name else []
    recipe = read_recipe(recipe_names.get(name) or recipe_names.get(family, family), overrides)
    assert recipe.model_validate(softbio.load(name).config.recipe) == recipe


def test_calibrate_changes_thresholds_and_not_weights(cli, custom_model_directory, toy_data):
    weights = (custom_model_directory / "model.safetensors").read_bytes()
    assert (
        "softbio calibrate"
        in cli("evaluate", "mine", "--data", toy_data, "--thresholds", "fpr@3").error
    )
    assert cli("calibrate", "mine", "--data", toy_data, "--thresholds", "FPR@3%", "--no-platt").ok
    model = softbio.load(custom_model_directory)
    assert (model.rule, set(model.config.calibration.slope)) == ("fpr@3", {1})
    assert (custom_model_directory / "model.safetensors").read_bytes() == weights
    assert "`fpr@3`" in (custom_model_directory / "README.md").read_text()
    output = json.loads(cli("evaluate", "mine", "--data", toy_data, "--json").out)
    assert output["unseen"] == model.report.unseen["fpr@3"].model_dump()


def test_calibrate_protects_shipped_models_and_evaluate_checks_labels(cli, toy_data):
    assert "--out" in cli("calibrate", "peta-resnet18", "--data", toy_data).error
    assert "no labels for 32" in cli("evaluate", "peta-resnet18", "--data", toy_data).error


def test_unreadable_image_fails_before_training(cli, toy_data, toy_recipe, tmp_path):
    data = shutil.copytree(toy_data, tmp_path / "data")
    (data / "images" / "00320.png").write_text("no")
    run = cli("train", "--data", data, "--recipe", toy_recipe)
    assert "00320.png" in run.error
    assert "Epoch" not in run.err


def test_warm_start_copies_parent_weights(
    cli, toy_data, toy_recipe, trained_directory, trained_age_directory
):
    arguments = ["train", "--data", toy_data, "--epochs", 1, "--set=frozen_stages=9"]
    arguments += ["--set=optimizer.learning_rate=1e-12", "--from"]
    run = cli(*arguments, trained_directory, "--out", "next")
    assert "Starting from toy" in run.err
    assert "Compared with toy (start), next is not measurably different." in run.out
    parent, child = softbio.load(trained_directory), softbio.load("./next")
    assert child.config.preprocessing == parent.config.preprocessing
    np.testing.assert_allclose(child.predict(CROP).logits, parent.predict(CROP).logits, atol=1e-3)
    assert "Omit --backbone" in cli(*arguments, trained_directory, "--backbone", "resnet18").error
    assert "is a model for age" in cli(*arguments, trained_age_directory).error


@pytest.mark.parametrize(
    ("settings", "mean"),
    [
        (["architecture.backbone=resnet34.tv_in1k"], (0.485, 0.456, 0.406)),
        (["architecture.backbone=vit_tiny_patch16_224"], (0.5, 0.5, 0.5)),
        (["architecture.backbone=vit_tiny_patch16_224", "preprocessing.mean=[0,0,0]"], (0, 0, 0)),
    ],
)
def test_normalisation_mean_defaults_to_backbone_mean(settings, mean):
    assert read_recipe("peta", settings).preprocessing.mean == mean


def test_evaluate_scores_all_unseen_images(cli, toy_data, toy_recipe, tmp_path):
    dataset = read_dataset(shutil.copytree(toy_data, tmp_path / "data"))

    def write_labels(path, rows):
        lines = (
            f"{dataset.paths[k].relative_to(path.parent)},{int(dataset.labels[k, 0])}" for k in rows
        )
        path.write_text("\n".join(["file,hat", *lines]))
        return path

    def evaluate_labels(path):
        return json.loads(cli("evaluate", "./custom", "--data", path, "--json").out)["all"]

    labels = write_labels(tmp_path / "data/labels.csv", range(100))
    assert cli(
        "train", "--data", labels, "--recipe", toy_recipe, "--epochs", 1, "--out", "custom"
    ).ok
    stored = softbio.load("./custom").report.all["f1"].model_dump()
    assert evaluate_labels(write_labels(tmp_path / "labels.csv", range(100))) == stored
    assert (
        evaluate_labels(write_labels(tmp_path / "hold-out.csv", range(100, 150)))["pictures"] == 50
    )
    assert cli("calibrate", "./custom", "--data", tmp_path / "hold-out.csv").ok
    assert evaluate_labels(tmp_path / "hold-out.csv")["pictures"] == 45
