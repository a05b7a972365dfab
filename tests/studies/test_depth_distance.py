"""The distance study, and its conclusion."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import softbio
from softbio.evaluation.uncertainty import Estimate
from softbio.imaging.distance import simulate_body_distance
from softbio.reporting.evidence.depth_distance import DepthDistance, build_depth_distance_conclusion
from softbio.reporting.evidence.findings import Evidence
from softbio.studies.depth_distance import read_test_images, run_distance_study


def test_study_pairs_models_and_matches_sklearn(toy_data, trained_directory):
    model = softbio.load(trained_directory)
    dataset = read_test_images(toy_data, model)
    # Label noise keeps the toy model's AUC below 1.
    is_flipped = np.random.default_rng(0).random(dataset.labels.shape) < 0.2
    dataset = replace(dataset, labels=dataset.labels ^ is_flipped)
    scores = run_distance_study([model, model], dataset, (0, 80, 400)).auc
    crops = [
        simulate_body_distance(dataset.read_image(row), 400, seed=row)
        for row in range(len(dataset))
    ]
    sharp, near, far = scores.by_distance.values()
    expected = roc_auc_score(dataset.labels, model.compute_logits(crops))
    assert far.shallow.value == pytest.approx(expected, abs=1e-3)
    # The models are identical, so only a paired interval is empty.
    assert far.shallow.low < far.shallow.high
    assert far.gain == scores.simulated.gain == Estimate(value=0, low=0, high=0)
    expected_change = (near.deep.value + far.deep.value) / 2 - sharp.deep.value
    assert scores.change.deep.value == pytest.approx(expected_change, abs=1e-4)


def test_command_writes_the_record_that_evidence_reads(
    cli, toy_data, trained_directory, custom_model_directory
):
    models = ["--model", trained_directory, "--model", custom_model_directory]
    output = cli("study", "distance", "--data", toy_data, *models)
    assert (
        Evidence.from_directory(Path("evidence")).conclusions["depth-distance"].markdown
        in output.out
    )


def test_study_rejects_a_single_model(cli, toy_data, trained_directory):
    output = cli("study", "distance", "--data", toy_data, "--model", trained_directory)
    assert "expected two body models" in output.error


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.01, 0.03, "Not measurably"),
        (0.01, 0.03, "For this pair, yes"),
        (-0.03, -0.01, "For this pair, it hurts"),
    ],
)
def test_verdict_follows_the_paired_interval(low, high, expected):
    record = Evidence.from_directory().depth_distance.model_dump()
    record["auc"]["simulated"]["gain"] = {"value": (low + high) / 2, "low": low, "high": high}
    conclusion = build_depth_distance_conclusion(DepthDistance.model_validate(record))
    assert conclusion.sentence.startswith(expected)
