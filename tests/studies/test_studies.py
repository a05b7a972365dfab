import json
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TINY_OVERRIDES, to_set_options
from hypothesis import given
from hypothesis import strategies as st
from photo_study import is_peak_on_garment
from scipy import stats
from sklearn.metrics import roc_auc_score

import softbio
from softbio.attributes import Zone
from softbio.data import read_dataset
from softbio.evaluation import uncertainty
from softbio.explain import heatmap_metrics
from softbio.reporting.evidence.ablation_and_folds import build_ablation_section
from softbio.reporting.evidence.records import OVERALL, Ablation, Depth, Estimate, Variant
from softbio.studies import ablation
from softbio.studies.curves import compute_attribute_curves
from softbio.studies.folds import compute_mean_interval, run_paired_test
from softbio.training.recipe_file import read_recipe
from softbio.ui.evidence.plots import compute_threshold_rates


@given(st.integers(0, 1000), st.floats(0, 1))
def test_top_fraction_mask_selects_highest_values(seed, fraction):
    heatmap = np.random.default_rng(seed).random((12, 7))
    mask = heatmap_metrics.select_top_pixels(heatmap, fraction)
    assert mask.sum() == round(fraction * 84)
    assert heatmap[mask].min(initial=1) >= heatmap[~mask].max(initial=0)


def test_heatmap_coverage_and_fraction_outside_zone():
    heatmap = np.repeat(np.float32([1, 0.6, 0.4, 0]), 10).reshape(20, 2)
    assert heatmap_metrics.compute_active_area(heatmap) == 0.5
    assert heatmap_metrics.compute_outside_fraction(heatmap, Zone(0, 0.25)) == pytest.approx(0.5)
    assert (
        heatmap_metrics.compute_active_area(heatmap * 0)
        == heatmap_metrics.compute_outside_fraction(heatmap * 0, Zone(0, 0.25))
        == 0
    )


def test_duplicate_images_do_not_narrow_bootstrap_interval():
    values = np.random.default_rng(0).normal(size=(200, 1))

    def compute_interval(copies):
        weights = uncertainty.resample_weights(np.arange(200).repeat(copies))
        return uncertainty.compute_estimate(
            uncertainty.compute_weighted_means(weights, values.repeat(copies, 0))[:, 0]
        )

    assert compute_interval(10) == compute_interval(1)
    assert compute_interval(1).high - compute_interval(1).low == pytest.approx(
        3.92 * stats.sem(values)[0], rel=0.1
    )


def test_fold_statistics():
    assert compute_mean_interval([1, 2, 3, 4, 5]).high == pytest.approx(
        3 + 2.776 * 0.5**0.5, abs=1e-3
    )
    test = run_paired_test([10, 20, 30, 40, 50], [11, 22, 33, 44, 55])
    assert (test.change.value, test.p_value) == pytest.approx((3, 0.01324), abs=1e-4)
    assert run_paired_test([1, 2], [1, 2]).p_value is None


def test_depth_study_runs_on_toy_data(
    cli, toy_data, trained_directory, custom_model_directory, tmp_path
):
    arguments = [
        "study",
        "depth",
        "--data",
        toy_data,
        "-m",
        trained_directory,
        "-m",
        custom_model_directory,
        *to_set_options(TINY_OVERRIDES),
    ]
    assert "Not measurably" in cli(*arguments, "--seeds", 3).out
    record = Depth.model_validate_json((tmp_path / "evidence/depth.json").read_text())
    overall = {name: rows[OVERALL] for name, rows in record.shipped.measures.items()}
    # The two models have identical weights.
    assert all(row.gains == [Estimate(value=0, low=0, high=0)] for row in overall.values())
    stored = softbio.load(trained_directory).report.unseen["f1"].mean_accuracy
    assert overall["accuracy"].networks[0].value == pytest.approx(stored, abs=1e-4)
    assert overall["lead over random"].networks[0].sign == 1
    assert len(set(record.seeds.values["deletion"])) == 3
    assert "--overwrite" in cli(*arguments).error


def test_report_rejects_depth_record_with_missing_gain(cli, tmp_path):
    depth = json.loads((ROOT / "evidence/depth.json").read_text())
    del depth["shipped"]["measures"]["accuracy"][OVERALL]["gains"][0]
    (tmp_path / "depth.json").write_text(json.dumps(depth))
    assert "depth.json" in cli("study", "report", "--evidence", tmp_path).error


@pytest.mark.parametrize("kind", ablation.PLANS)
def test_ablation_variants_are_distinct_recipes(kind):
    plan = ablation.PLANS[kind]
    recipes = [
        read_recipe(plan["recipe"], plan["budget"] + overrides)
        for overrides in plan["variants"].values()
    ]
    assert len({recipe.model_dump_json() for recipe in recipes}) == len(recipes)
    assert (
        len({(recipe.epochs, recipe.epoch_pictures, recipe.batch_size) for recipe in recipes}) == 1
    )
    assert recipes[1] == recipes[0].model_copy(update={"seed": 1})


@pytest.mark.parametrize("kind", ablation.PLANS)
def test_shipped_ablations_match_plans(kind):
    plan = ablation.PLANS[kind]
    record = Ablation.model_validate_json((ROOT / f"evidence/ablation-{kind}.json").read_text())
    assert (record.budget, record.sampled) == (plan["budget"], plan.get("sample", {}))
    assert {name: variant.changes for name, variant in record.variants.items()} == plan["variants"]


def test_ablation_resumes_and_lists_skipped_variants(cli, toy_data, monkeypatch):
    variants = {"Base": [], "Again": ["seed=1"], "Plain": ["calibration.rule=0.5"]}
    variants["Absent"] = ["pretrained=true", "architecture.backbone=resnet18.no_such_tag"]
    plan = {"variants": variants, "sample": {"test": 50, "validation": 10**6}}
    monkeypatch.setitem(ablation.PLANS, "peta", ablation.PLANS["peta"] | plan)
    arguments = [
        "study",
        "ablation",
        "--data",
        toy_data,
        *to_set_options([*TINY_OVERRIDES, "epochs=1"]),
        "--overwrite",
    ]
    first_run, second_run = cli(*arguments), cli(*arguments)
    assert (first_run.err.count("Epoch 1/1"), second_run.err.count("Epoch")) == (2, 0)
    assert first_run.out == second_run.out
    assert "Absent (not run)" in first_run.out
    assert "50 random test pictures" in first_run.out


def test_sample_splits_is_deterministic_and_limited_to_named_splits(toy_data):
    dataset = read_dataset(toy_data)
    subset, repeated_subset = (ablation.sample_splits(dataset, {"test": 20}) for _ in range(2))
    assert subset.paths == repeated_subset.paths
    assert subset.get_split("train").paths == dataset.get_split("train").paths
    assert len(set(subset.get_split("test").paths) & set(dataset.get_split("test").paths)) == 20


def test_ablation_reports_only_significant_deltas():
    maes = {"seed=0": 6.9, "seed=1": 7.1, "seed=2": 7.0, "near": 7.49, "good": 6.49, "bad": 9.0}
    variants = {k: Variant(changes=[k], metrics={"MAE, 10 m": v}) for k, v in maes.items()}
    section = build_ablation_section(Ablation(data="Toy", recipe="r", budget=[], variants=variants))
    assert section.text[0].endswith("noise of 0.50. Better: good (-0.51). Worse: bad (+2.00).")


def test_folds_report_means_and_paired_test(cli, toy_faces, age_recipe):
    arguments = ["--data", toy_faces, "--recipe", age_recipe, "--folds", 3, "--set", "epochs=2"]
    record = json.loads(cli("study", "folds", *arguments, "--json").out)
    near, far = (record["values"]["MAE"][distance] for distance in ("4 m", "10 m"))
    assert len(set(near)) == 3
    assert record["means"]["MAE"]["4 m"]["value"] == pytest.approx(np.mean(near))
    assert record["tests"]["MAE"]["p_value"] == pytest.approx(stats.ttest_rel(near, far).pvalue)


def test_folds_subsample_faces(cli, toy_faces, age_recipe):
    arguments = ["--data", toy_faces, "--recipe", age_recipe, "--folds", 2, "--set", "epochs=1"]
    assert "2 folds of 90 random faces" in cli("study", "folds", *arguments, "--faces", 90).out
    reports = [softbio.load(directory).report for directory in Path("studies").glob("*/")]
    assert sum(report.by_distance["4 m"].faces for report in reports) == 90


def test_threshold_rates_match_report(trained_directory, toy_data):
    model = softbio.load(trained_directory)
    curves = compute_attribute_curves(model, read_dataset(toy_data))
    for name, scores in model.report.unseen["0.5"].attributes.items():
        rates = compute_threshold_rates(curves.histograms[name])
        assert (rates["Precision"][50], rates["Recall"][50]) == (scores.precision, scores.recall)
    assert sum(point.count for point in curves.reliability["Calibrated"]) == 70 * 3


@given(st.integers(0, 1000))
def test_weighted_aucs_match_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    labels, scores = np.arange(30)[:, None] < [8, 20], rng.integers(0, 6, (30, 2))
    weights = rng.integers(1, 4, (3, 30)).astype(float)
    expected = [
        [roc_auc_score(labels[:, k], scores[:, k], sample_weight=row) for k in range(2)]
        for row in weights
    ]
    np.testing.assert_allclose(uncertainty.compute_weighted_aucs(weights, labels, scores), expected)


@pytest.mark.parametrize(("row", "is_hit"), [(12, True), (21, True), (22, False)])
def test_peak_within_tolerance_counts_as_on_garment(row, is_hit):
    mask, heatmap = np.zeros((100, 40), bool), np.zeros((100, 40), np.float32)
    mask[10:20, 10:30] = True
    assert not is_peak_on_garment(heatmap, mask | (np.arange(40) == 0))
    heatmap[row, 20] = 1
    assert is_peak_on_garment(heatmap, mask) == is_hit
