"""Each verdict in the evidence text must follow from the stored metrics."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT
from scipy import stats

from softbio.evaluation.uncertainty import Estimate, add_seed_variance, compute_seed_margin
from softbio.models.catalog import AGE_MODEL
from softbio.models.report import AttributeScores
from softbio.reporting.evidence import depth, heatmaps, replication, trust
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.records import OVERALL, Seeds

BETTER = Estimate(value=0.02, low=0.01, high=0.03)
WORSE = Estimate(value=-0.02, low=-0.03, high=-0.01)
INCONCLUSIVE = Estimate(value=0.01, low=-0.01, high=0.03)


def make_seeds(*values):
    return Seeds(recipe="r", changes=[], values={"accuracy": list(values)})


@pytest.fixture
def evidence():
    return Evidence.from_directory()


@pytest.fixture
def group(evidence):
    return evidence.depth.shipped


@pytest.mark.parametrize(
    ("gains", "spread", "expected_verdict"),
    [
        ([BETTER, BETTER], 0.001, "Yes: "),
        ([BETTER, BETTER], 0.01, "Not measurably: "),
        ([INCONCLUSIVE, BETTER], 0.001, "Sometimes: "),
        ([INCONCLUSIVE, WORSE], 0.001, "No: "),
    ],
)
def test_depth_verdict_includes_seed_variance(group, gains, spread, expected_verdict):
    rows = group.measures["accuracy"]
    rows[OVERALL] = rows[OVERALL].model_copy(update={"gains": gains})
    conclusion = depth.build_depth_conclusion(
        {depth.PETA: group}, make_seeds(0.7 - spread, 0.7, 0.7 + spread)
    )
    assert conclusion.sentence.startswith(expected_verdict)


def test_add_seed_variance_matches_t_interval():
    widened = add_seed_variance(Estimate(value=1, low=1, high=1), [1, 2, 3])
    assert widened.high - 1 == 1 - widened.low == pytest.approx(stats.t.ppf(0.975, 2) * 2**0.5)
    assert add_seed_variance(BETTER, [5, 5, 5]).low == pytest.approx(0.01)


def test_seed_margin_has_five_percent_false_positives():
    runs = np.random.default_rng(0).normal(size=(2000, 4)).tolist()
    is_significant = [
        abs(variant - np.mean(baselines)) > compute_seed_margin([baselines], 3)
        for variant, *baselines in runs
    ]
    assert np.mean(is_significant) == pytest.approx(0.05, abs=0.015)


def test_heatmap_conclusion_names_networks_not_above_baseline(group):
    group.measures["lead over blob"][OVERALL].networks[0] = INCONCLUSIVE
    sentence = heatmaps.build_heatmaps_conclusion({depth.PETA: group}).sentence
    assert sentence.startswith("In part")
    assert sentence.endswith("does not clearly beat a centred blob for PETA ResNet18.")


@pytest.mark.parametrize(
    ("excess", "expected_verdict"), [(INCONCLUSIVE, "Yes"), (BETTER, "Only in part")]
)
def test_randomisation_verdict_depends_on_control(group, excess, expected_verdict):
    results = group.randomised["Everything"]
    results[:] = [result.model_copy(update={"excess": excess}) for result in results]
    assert (
        f"learned? {expected_verdict}."
        in heatmaps.build_heatmaps_conclusion({depth.PETA: group}).details
    )


@pytest.mark.parametrize(
    ("positives", "balanced", "precision", "expected_grade"),
    [
        (50, 0.9, 0.9, "Mostly"),
        (50, 0.9, 0.25, "Only in part"),
        (50, 0.55, 0.95, "No, it is near chance"),
        (50, 0.5, None, "No, it is near chance"),
        (2, 1, 1, "Nobody knows"),
    ],
)
def test_grade_depends_on_balanced_accuracy_and_precision(
    positives, balanced, precision, expected_grade
):
    overrides = {"positives": positives, "balanced_accuracy": balanced, "precision": precision}
    scores = AttributeScores(**dict.fromkeys(AttributeScores.model_fields, 0.5) | overrides)
    assert trust.describe_reliability("m", "Hat", scores).startswith(f"{expected_grade}:")


@pytest.mark.parametrize(
    ("overall", "unseen", "expected_verdict", "expected_detail"),
    [
        (0.87, 0.73, "Yes", "wins by remembering people"),
        (0.86, 0.80, "Nearly", "wins on strangers too"),
        (0.80, 0.70, "Not quite", "no better than the shipped one"),
    ],
)
def test_replication_verdict_compares_with_paper_scores(
    evidence, overall, unseen, expected_verdict, expected_detail
):
    record = evidence.replication
    report = record.networks["resnet50.tv_in1k"]
    for by_rule, value in ((report.all, overall), (report.unseen, unseen)):
        overrides = {"mean_accuracy": value, "f1": value}
        by_rule[record.rule] = by_rule[record.rule].model_copy(update=overrides)
    records = {replication.REPLICATED: record}
    conclusion = replication.build_papers_conclusion(evidence.reports, records, [])
    assert conclusion.sentence.startswith(f"{expected_verdict}:")
    assert expected_detail in conclusion.details


def test_results_page_starts_with_conclusions(evidence):
    page = " ".join((ROOT / "docs/results.md").read_text("utf-8").split())
    opening = page.partition(" ## ")[0]
    assert len(evidence.conclusions) == 7
    assert all(
        f"**{conclusion.question}** {conclusion.sentence}" in opening
        for conclusion in evidence.conclusions.values()
    )


def test_conclusions_use_model_reports_without_studies(evidence, tmp_path):
    assert list(Evidence.from_directory(tmp_path).conclusions) == [
        "trust",
        "distance",
        "groups",
        "papers",
    ]
    assert "the shipped ResNet50" in replace(evidence, replication=None).markdown.replace("\n", " ")


@pytest.mark.parametrize(
    ("coverage", "verdict"),
    [(0.9, "is not clearly below 90% for any group"), (0.6, "does not hold for every group")],
)
def test_age_interval_verdict_follows_coverage(evidence, coverage, verdict):
    for groups in evidence.reports[AGE_MODEL][1].slices.values():
        for by_distance in groups.values():
            for distance, scores in by_distance.items():
                by_distance[distance] = scores.model_copy(update={"coverage": coverage})
    assert f"**The age interval {verdict}.**" in evidence.conclusions["groups"].details


def test_custom_models_are_not_called_shipped(evidence, group):
    assert "the shipped PETA models" in evidence.conclusions["depth"].details
    custom_group = group.model_copy(update={"models": ["mine-a", "mine-b", "mine-c"]})
    study = evidence.depth.model_copy(update={"shipped": custom_group})
    custom = replace(evidence, depth=study, photos=None, replication=None)
    assert "Custom mine-b" in custom.conclusions["depth"].details
    assert "PETA" not in custom.conclusions["depth"].details + depth.summarise_families(
        custom.families
    )
