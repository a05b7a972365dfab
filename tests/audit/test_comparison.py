"""Paired differences between models, gaps between groups, and exported tables."""

import numpy as np
import pandas as pd
import pytest
from audits import simulate_audit
from fairlearn.metrics import MetricFrame, false_negative_rate, false_positive_rate

import softbio
from softbio.audit.differences import PairedScores, compute_differences
from softbio.evaluation import uncertainty


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """The new model is better on 300 children and worse on 300 adults, in hats and in age."""
    directory, rng = tmp_path_factory.mktemp("comparison"), np.random.default_rng(0)
    files, is_child = [f"{index}.jpg" for index in range(600)], np.arange(600) < 300
    hats, ages, noise = rng.random(600) < 0.4, np.where(is_child, 8, 40), rng.random(600)
    groups = np.where(is_child, "=child_50%", "adult")
    tables = {
        "labels": {"hat": hats, "age": ages, "cohort": groups, "camera": rng.choice([*"abc"], 600)},
        "old": {"hat": 1.0 * (hats == (noise < 0.85)), "age": ages + noise},
        "new": {
            "hat": 1.0 * (hats == (noise < np.where(is_child, 0.92, 0.75))),
            "age": ages + noise * np.where(is_child, 1, 5),
        },
    }
    for name, columns in tables.items():
        pd.DataFrame({"file": files} | columns).to_csv(directory / f"{name}.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def audit(directory):
    models = [softbio.read_predictions(directory / f"{name}.csv") for name in ("old", "new")]
    return softbio.evaluate(models, directory / "labels.csv", by=["cohort", "camera"])


def test_differences_name_regressions_first(audit):
    rows = audit.differences.query("by == 'cohort'").set_index(["attribute", "slice"])
    assert rows.verdict.to_dict() == {
        ("age", "adult"): "worse",
        ("hat", "adult"): "worse",
        ("hat", "=child_50%"): "better",
        ("age", "=child_50%"): "",
    }
    assert audit.differences.verdict.drop_duplicates().tolist() == ["worse", "better", ""]
    accuracy = audit.slices.query("slice == 'adult'").set_index("model").balanced_accuracy
    assert rows.difference["hat", "adult"] == pytest.approx(accuracy["new"] - accuracy["old"])
    assert "Compared with old, new is worse on age" in audit.summary


def test_group_rates_and_gaps_equal_fairlearn(audit):
    rows = audit.pictures.query("model == 'new'")
    expected = MetricFrame(
        metrics={"missed_rate": false_negative_rate, "false_alarm_rate": false_positive_rate},
        y_true=rows.label.astype(int),
        y_pred=rows.predicted.astype(int),
        sensitive_features=rows.camera,
    )
    query = "model == 'new' and by == 'camera'"
    actual = audit.slices.query(query).set_index("slice").sort_index()[expected.by_group.columns]
    np.testing.assert_allclose(actual, expected.by_group)
    gaps = audit.gaps.query(query).set_index("metric").gap
    assert gaps.to_dict() == pytest.approx(expected.difference().to_dict())


def test_gap_interval_includes_zero_for_equal_groups():
    rng, people = np.random.default_rng(0), np.arange(100)
    intervals = [
        uncertainty.compute_gap_interval([(rng.random(100) < 0.2, people) for _ in range(8)])
        for _ in range(200)
    ]
    assert np.mean([interval.low > 0 for interval in intervals]) <= 0.05


def test_equal_models_have_nominal_coverage_and_few_regressions():
    """``benchmarks/audits.py simulation`` runs more and larger audits."""
    tables = [simulate_audit(seed, slice_count=2) for seed in range(60)]
    rows = pd.concat(tables)
    assert 0.93 <= ((rows.low <= 0) & (rows.high >= 0)).mean() <= 0.97
    assert np.mean([(table.verdict == "worse").any() for table in tables]) <= 0.05


def test_many_images_of_few_people_give_no_verdict():
    pairs = {"hat": PairedScores(np.full(300, -1.0), np.ones(300, bool))}
    verdicts = [
        compute_differences(pairs, {}, np.arange(300) % count).verdict[0] for count in (3, 300)
    ]
    assert verdicts == ["", "worse"]


def test_tables_export_as_escaped_csv_and_latex(cli, directory, tmp_path):
    arguments = ["evaluate", "--data", directory / "labels.csv", "--by", "cohort", "--tables", "t"]
    arguments += ["--predictions", directory / "old.csv", "--predictions", directory / "new.csv"]
    assert "hat where cohort is =child_50%" in cli(*arguments).out
    assert "'=child_50%" in pd.read_csv(tmp_path / "t/differences.csv").slice.tolist()
    assert r"=child\_50\%" in (tmp_path / "t/differences.tex").read_text()
    assert "--overwrite" in cli(*arguments).error
