"""Two toy rounds of the Flower app in examples/federated, which installs Flower on first use."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, TOY_RECIPE

import softbio
from softbio.data import read_dataset

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs bash")]

APP_DIRECTORY = ROOT / "examples/federated"


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, toy_data):
    directory, dataset = tmp_path_factory.mktemp("federated"), read_dataset(toy_data)
    labels = pd.DataFrame(dataset.labels.astype(int), columns=dataset.attributes)
    labels = labels.assign(file=dataset.paths, split=dataset.splits)
    train = labels[labels["split"] == "train"]
    train[:100].to_csv(directory / "site-0.csv", index=False)
    train.iloc[100:, ::-1].to_csv(directory / "site-1.csv", index=False)  # Another column order.
    labels.drop(train.index).to_csv(directory / "coordinator.csv", index=False)
    (directory / "toy.toml").write_text(TOY_RECIPE)
    environment = os.environ | {
        "PYTHON": sys.executable,
        "PYTHONPATH": f"{APP_DIRECTORY}:{ROOT}",
        "FLWR_HOME": str(directory),
    }
    script_path = Path(__file__).with_name("run_in_process.py")
    command = [APP_DIRECTORY / "flower", sys.executable, script_path]
    subprocess.run(command, cwd=directory, env=environment, check=True)
    return directory


@pytest.fixture
def results(run_directory):
    return json.loads((run_directory / "results.json").read_text())


def test_result_is_a_trained_and_calibrated_model_directory(run_directory):
    model = softbio.load(run_directory / "model")
    assert model.config.calibration.fitted_on == "validation"
    assert model.report.all[model.rule].mean_accuracy > 0.9
    assert not model.config.seen


def test_sites_send_only_weights_and_an_image_count(results):
    assert results["records"] == [["arrays", "metrics"]] * 4
    counts = sorted(results["metrics"], key=lambda metrics: metrics["num-examples"])
    assert counts == [{"num-examples": 63}] * 2 + [{"num-examples": 90}] * 2


def test_failed_site_stops_the_run_and_keeps_its_error_text(run_directory, results):
    assert "weights from 1 sites, expected 2 (DataError" in results["error"]
    assert "secret-name" not in results["error"]
    assert not (run_directory / "failed").exists()
