import json

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY_OVERRIDES, to_set_options

import softbio
from softbio.data import read_dataset
from softbio.errors import RecipeError
from softbio.reporting.evidence.findings import Evidence
from softbio.studies.replication import BACKBONES, read_benchmark
from softbio.training.losses import AttributeLoss
from softbio.training.recipe_file import read_recipe
from softbio.training.recipe_sections import Loss

BACKBONE_OPTIONS = ["--backbone", "test_resnet", "--backbone", "test_efficientnet"]


def test_replication_trains_deepest_first_and_resumes(cli, toy_data, tmp_path):
    arguments = [
        "study",
        "replicate",
        "--data",
        toy_data,
        *BACKBONE_OPTIONS,
        *to_set_options([*TINY_OVERRIDES, "epochs=6"]),
    ]
    first_run, second_run = cli(*arguments), cli(*arguments, "--overwrite")
    assert first_run.err.index("Run: test_efficientnet") < first_run.err.index("Run: test_resnet")
    assert "Epoch" not in second_run.err
    assert first_run.out == second_run.out
    assert "Only 70 of 80 show unseen people" in first_run.out

    record = Evidence.from_directory(tmp_path / "evidence").replication
    assert record.depth.models == list(record.networks) == ["test_resnet", "test_efficientnet"]
    model = softbio.load(next((tmp_path / "studies").glob("test_resnet-*/")))
    assert record.networks["test_resnet"].all[record.rule] == model.report.all[record.rule]
    calibration = model.config.calibration
    assert (calibration.fitted_on, calibration.pictures) == ("train", 240)
    assert "Plain test_efficientnet" in cli("study", "report", "--evidence", "evidence").out


def test_validation_split_excludes_test_images(cli, toy_data, tmp_path):
    dataset = read_recipe("peta-benchmark").assign_splits(read_benchmark(toy_data, "validation"))
    numbers = {
        split: {int(path.stem) for path in dataset.get_split(split).paths}
        for split in ("train", "test")
    }
    assert numbers == {"train": set(range(1, 161)), "test": set(range(161, 241))}
    arguments = [
        "--data",
        toy_data,
        *BACKBONE_OPTIONS[:2],
        "--split",
        "validation",
        *to_set_options(TINY_OVERRIDES),
    ]
    assert "on all validation pictures" in cli("study", "replicate", *arguments).out
    assert [path.name for path in (tmp_path / "evidence").iterdir()] == [
        "replication-validation.json"
    ]


def test_replication_rejects_data_without_benchmark_split(cli, toy_faces):
    assert "PETA.mat" in cli("study", "replicate", "--data", toy_faces).error


def test_train_on_validation_excludes_test_images(toy_data):
    dataset = read_dataset(toy_data)
    merged = read_recipe("peta-benchmark").assign_splits(dataset)
    assert merged.get_split("test").paths == dataset.get_split("test").paths
    assert set(merged.get_split("train").paths) == set(dataset.paths) - set(
        merged.get_split("test").paths
    )
    assert (merged.get_unseen_mask("test") == dataset.get_unseen_mask("test")).all()


@pytest.mark.parametrize(
    "override", ["calibration.split=validation", "early_stopping=2", "optimizer.schedule=plateau"]
)
def test_train_on_validation_rejects_settings_that_need_validation(override):
    with pytest.raises(RecipeError, match="train_on_validation"):
        read_recipe("peta-benchmark", [override])


def test_label_smoothing_shifts_optimal_probability():
    loss = AttributeLoss(Loss(label_smoothing=0.2), ["a"], torch.tensor([0.5]))
    probabilities = torch.arange(1, 100) / 100
    for label, expected in ((1.0, 0.9), (0.0, 0.1)):
        losses = [
            loss(probability.logit().view(1, 1), torch.tensor([[label]]))
            for probability in probabilities
        ]
        assert probabilities[np.argmin(losses)] == pytest.approx(expected)
    assert loss(torch.ones(1, 1), torch.tensor([[torch.nan]])) == 0


def test_shipped_replication_matches_recipe():
    record = json.loads((ROOT / "evidence/replication.json").read_text())
    recipe = read_recipe("peta-benchmark", [f"architecture.backbone={BACKBONES[0]}"])
    assert recipe.model_validate(record["recipe"]) == recipe
    assert (record["split"], tuple(record["networks"])) == ("test", BACKBONES)
    assert (recipe.architecture.last_stride, recipe.augmentation.splice) == (2, (0, 0, 0))
