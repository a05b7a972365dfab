import csv
import json
import shutil
import subprocess
import tomllib

import numpy as np
import pytest
import torch
from helpers import PORTRAIT, build_command, draw_toy_face, wait_until, write_toy_manifest
from PIL import Image

import softbio
from softbio.data import read_dataset
from softbio.training.age_loss import AgeTargets, compute_age_loss, compute_class_weights
from softbio.training.age_task import AgeTask
from softbio.training.recipe_file import RECIPE_DIRECTORY, read_recipe
from softbio.training.recipe_sections import AgeLoss
from softbio.training.schedule import Plateau


def build_set_options(*settings):
    return [f"--set={setting}" for setting in settings]


def test_tiny_model_learns_age_and_gender(trained_age_directory):
    model = softbio.load(trained_age_directory)
    assert list(model.report.by_distance) == ["Undegraded", "4 m", "6 m", "8 m", "10 m"]
    for scores in model.report.by_distance.values():
        assert (scores.faces, scores.gender.accuracy > 0.9, scores.mae < 10) == (40, True, True)
    assert list(model.report.slices) == ["Age", "Gender", "UTKFace group"]
    assert "Over 65" in (trained_age_directory / "README.md").read_text()
    assert model.config.categories == {}
    result = model.predict(draw_toy_face(70, True, np.random.default_rng(1)))
    assert result.attributes["Male"].present
    assert 55 < result.age.years < 85
    assert result.age.low < result.age.years < result.age.high


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("progressive", [[2, 4], [2, 4, 6], [2, 4, 6, 8], [2, 4, 6, 8, 10]]),
        ("reversed", [[8, 10], [6, 8, 10], [4, 6, 8, 10], [2, 4, 6, 8, 10]]),
        ("mixed", [[2, 4, 6, 8, 10]] * 4),
        ("sharp", [[2]] * 4),
    ],
)
def test_curriculum_phases_select_distances_and_unfreeze_blocks(
    toy_faces, age_recipe, tmp_path, order, expected
):
    task = AgeTask(
        read_recipe(age_recipe, [f"curriculum.order={order}"]), read_dataset(toy_faces), tmp_path
    )
    for epoch, metres in enumerate(expected):
        _, (targets, _) = task.build_batch(np.arange(100), epoch, torch.device("cpu"))
        assert [task.config.distances[k] for k in targets.distances.unique()] == metres
    assert [len(task.get_frozen_layers(epoch)) - 1 for epoch in (0, 1, 2, 7)] == [2, 1, 0, 0]


def test_training_preprocessing_matches_inference(toy_faces, age_recipe, tmp_path):
    no_augmentation = (
        "augmentation={flip=false,scale=0,shift=0,rotation=0,brightness=0,colour=0,occlusion=0}"
    )
    recipe = read_recipe(age_recipe, [no_augmentation, "stages={}", "curriculum.order=sharp"])
    dataset = read_dataset(toy_faces)
    task = AgeTask(recipe, dataset, tmp_path)
    model = softbio.AgeModel.from_network("draft", task.config, task.network.eval(), None)
    inputs, _ = task.build_batch(np.arange(2), 0, torch.device("cpu"))
    path = dataset.get_split("train").paths[1]
    torch.testing.assert_close(inputs[1], model.preprocess(path), atol=1e-4, rtol=0)
    assert list(model.stages(path)) == ["Resized", "Equalised", "Person mask", "Background blurred"]


def test_age_loss_uses_paper_weights_and_skips_unknown_labels(trained_age_directory):
    network, male = softbio.load(trained_age_directory).network, torch.tensor([0.0, 1])
    ages = torch.tensor([2.0, np.nan]) * network.age_scale[1] + network.age_scale[0]
    targets = AgeTargets(
        ages, torch.tensor([0, 4]), male, torch.zeros(2, 0), male[:, None], male * 0
    )
    expected = 0.3 * np.log(2) / 2 + 0.4 * 4 / 2 + 0.1 * np.log(5)
    assert compute_age_loss(network, torch.zeros(2, 7), targets, AgeLoss()) == pytest.approx(
        expected
    )
    weights = compute_class_weights(np.array([0, 0, 0, 1, -1]), np.ones(5))
    assert weights == pytest.approx([2 / 3, 2 / 3, 2 / 3, 2, 0])


def test_plateau_halves_learning_rate_then_restores_best_weights():
    recipe, plateau, network = read_recipe("utkface-paper"), Plateau(), torch.nn.Linear(1, 1)
    history = []
    for loss in (5, 4, 4.5, 4.2, 4.1):
        network.bias.data.fill_(loss)
        history.append((plateau.record_loss(loss, network, recipe), plateau.scale))
    assert history == [(False, 1), (False, 1), (False, 1), (False, 0.5), (True, 0.5)]
    plateau.finish_phase(network)
    assert network.bias.item() == 4
    assert not plateau.record_loss(9, network, recipe)


@pytest.mark.slow
def test_resume_with_early_stopping_gives_identical_weights(cli, toy_faces, age_recipe, tmp_path):
    unstable_optimizer = "optimizer={name='adam',learning_rate=0.05,schedule='plateau',patience=1}"
    arguments = ["train", "--data", toy_faces, "--recipe", age_recipe, "--checkpoint-seconds", 0]
    arguments += build_set_options(
        unstable_optimizer,
        "epochs=24",
        "epoch_pictures=32",
        "early_stopping=1",
        "curriculum.shares=[1,1,1,1]",
    )
    uninterrupted_log = cli(*arguments, "--out", "uninterrupted").err
    assert "Restoring this phase's best weights" in uninterrupted_log
    assert "Epoch 19/24" in uninterrupted_log
    log = tmp_path / "log"
    with (
        log.open("w") as stream,
        subprocess.Popen(build_command(*arguments, "--out", "resumed"), stderr=stream) as run,
    ):
        try:
            wait_until(lambda: "Epoch 7/" in log.read_text())
        finally:
            run.kill()
    assert "Resuming" in cli(*arguments, "--out", "resumed").err
    expected, actual = (
        (tmp_path / name / "model.safetensors").read_bytes()
        for name in ("uninterrupted", "resumed")
    )
    assert expected == actual


def test_train_with_measured_distances_and_category_head(cli, age_recipe, tmp_path):
    manifest = write_toy_manifest(tmp_path / "data")
    assert cli("train", "--data", manifest, "--recipe", age_recipe, "--out", "models/mine").ok
    config, report = (getattr(softbio.load("mine"), part) for part in ("config", "report"))
    assert (config.distances, config.simulated) == ([3, 5, 9], False)
    assert config.categories == {"headwear": ["=cap", "none"]}
    assert list(report.by_distance) == ["3 m", "5 m", "9 m"]
    assert report.by_distance["3 m"].categories["headwear"] > 0.9
    assert list(report.slices["group"]) == ["a", "b"]
    assert cli("calibrate", "mine", "--data", manifest, "--thresholds", "f1").ok
    (row,) = csv.DictReader(
        cli("predict", PORTRAIT, "-m", "mine", "--framing", "crop", "--csv").out.splitlines()
    )
    assert row["mine.headwear"] in ("'=cap", "none")
    assert 3 <= float(row["mine.distance_m"]) <= 9


def test_age_model_embeds_its_segmenter(cli, toy_faces, age_recipe, tmp_path):
    rng, root = np.random.default_rng(0), tmp_path / "streets"
    for directory in ("PNGImages", "PedMasks"):
        (root / directory).mkdir(parents=True)
    for index in range(30):
        mask = np.zeros((64, 64), np.uint8)
        mask[10:54, (left := rng.integers(40)) : left + 20] = 1
        pixels = rng.integers(0, 80, (64, 64, 3), np.uint8) + mask[..., None] * np.uint8(150)
        Image.fromarray(pixels).save(root / "PNGImages" / f"Ped{index}.png")
        Image.fromarray(mask).save(root / "PedMasks" / f"Ped{index}_mask.png")
    small_model_options = build_set_options(
        "pretrained=false",
        "preprocessing={height=48,width=48}",
        "batch_size=8",
        "optimizer.learning_rate=0.01",
    )
    run = cli(
        "train",
        "--data",
        root,
        "--recipe",
        "person",
        "--backbone",
        "mobilenetv2_050",
        "--epochs",
        10,
        *small_model_options,
        "--out",
        "outline",
        "--json",
    )
    assert json.loads(run.out)["by_source"]["Penn-Fudan people"]["iou"] > 0.7
    face = next(toy_faces.iterdir())
    arguments = [
        "--recipe",
        age_recipe,
        "--epochs",
        1,
        *build_set_options("stages.background_blur=./outline"),
    ]
    assert cli("train", "--data", toy_faces, *arguments, "--out", "age").ok
    original_state = softbio.load("./outline").network.state_dict()
    assert "predicts nothing" in cli("predict", face, "-m", "./outline").error
    shutil.rmtree(tmp_path / "outline")
    embedded_state = softbio.load("./age").network.stages.segmenter.state_dict()
    torch.testing.assert_close(embedded_state, original_state)
    assert "- `outline`, which learned from Penn-Fudan" in (tmp_path / "age/README.md").read_text()


def test_paper_recipe_trains(cli, toy_faces):
    small_model_options = build_set_options(
        "pretrained=false", "preprocessing.height=32", "preprocessing.width=32", "epoch_pictures=32"
    )
    assert cli(
        "train",
        "--data",
        toy_faces,
        "--recipe",
        "utkface-paper",
        "--epochs",
        4,
        *small_model_options,
    ).ok
    assert "my-utkface-efficientnet_b3" in cli("models").out


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("curriculum.frozen_blocks=[0,1,2,3]", "must be non-increasing"),
        ("architecture.blocks=[4,9]", "has 5 blocks"),
        ("architecture.backbone=test_vit", "Use an EfficientNet"),
        ("stages.background_blur=peta-resnet18", "is not a segmenter"),
        ("task=faces", "Unknown task 'faces'"),
    ],
)
def test_train_reports_invalid_setting(cli, toy_faces, age_recipe, setting, message):
    assert (
        message in cli("train", "--data", toy_faces, "--recipe", age_recipe, "--set", setting).error
    )


def test_evaluate_rejects_dataset_of_another_task(cli, toy_data, trained_age_directory):
    assert "is for age" in cli("evaluate", trained_age_directory, "--data", toy_data).error


@pytest.mark.parametrize(
    "path", sorted(RECIPE_DIRECTORY.glob("*.toml")), ids=lambda path: path.stem
)
def test_every_shipped_recipe_is_valid(path):
    assert read_recipe(path.stem).epochs == tomllib.loads(path.read_text())["epochs"]
