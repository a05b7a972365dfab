"""State an audit's findings and method in plain sentences."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from softbio.audit.differences import OVERALL
from softbio.audit.html import format_image_count
from softbio.audit.scores import ModelScores
from softbio.evaluation.metrics import compute_mean
from softbio.evaluation.uncertainty import RESAMPLE_COUNT
from softbio.inference.results import AGE

if TYPE_CHECKING:
    from softbio.audit.results import Audit

_MAX_LISTED_FINDINGS = 3


def summarize_audit(audit: "Audit") -> list[str]:
    """Return three sentences: the scores, the comparison or weakest result, and the worse slices.

    They are unescaped text, at each model's own thresholds.
    """
    scores = "; ".join(_describe_scores(audit, scores) for scores in audit.scores)
    return [
        f"On {format_image_count(len(audit.labels.files))}, {scores}.",
        describe_differences(audit) if len(audit.scores) > 1 else _describe_weakness(audit),
        _describe_slices(audit),
    ]


def describe_differences(audit: "Audit") -> str:
    """Return one sentence on each later model against the first, regressions first."""
    baseline, clauses = audit.scores[0].model.name, []
    for name in (scores.model.name for scores in audit.scores[1:]):
        rows = audit.differences[audit.differences.model == name]
        findings = [
            f"{verdict} on {_join_findings([*map(_describe_difference, group.itertuples())])}"
            for verdict, group in rows[rows.verdict != ""].groupby("verdict", sort=False)
        ]
        if rows.empty:
            clauses.append(f"{name} has no labelled attribute in common")
        else:
            clauses.append(f"{name} is {', and '.join(findings) or 'not measurably different'}")
    return f"Compared with {baseline}, {'; '.join(clauses)}."


def describe_method(audit: "Audit") -> list[str]:
    """Return the paragraphs of a report's method."""
    dataset = audit.labels.dataset
    thresholds = "; ".join(f"{scores.model.name}, {scores.model.rule}" for scores in audit.scores)
    methods = ". ".join(
        f"Each map is {scores.method} for {scores.model.name}"
        for scores in audit.scores
        if scores.method
    )
    paragraphs = [
        f"Predictions were compared with the labels of {dataset.source.title}, which were taken as "
        f"correct. The {len(dataset):,} pictures count as {len(np.unique(dataset.people)):,} "
        f"people. Threshold rules: {thresholds}. Balanced accuracy is the mean of the rates on "
        "pictures labelled yes and labelled no, so guessing scores 50.",
        "Brackets hold 95% intervals, which count each person once. A slice is worse if its "
        "interval does not overlap that of the other pictures.",
    ]
    if len(audit.scores) > 1:
        paragraphs.append(
            f"Models are compared on the same pictures, with {RESAMPLE_COUNT:,} resamples of "
            "people. Verdicts are corrected for the number of comparisons by Holm's method, so an "
            "interval can exclude zero without one. They hold for these trained models, and not "
            "for another training run."
        )
    if methods:
        paragraphs.append(f"{methods}. Yellow marks the strongest evidence for the answer.")
    return paragraphs


def _compute_accuracies(audit: "Audit", scores: ModelScores) -> dict[str, float]:
    """Return the balanced accuracy of each attribute that has both classes, by display label."""
    accuracies = {
        scores.get_label(column): audit.get_cases(scores, column)[1].compute_balanced_accuracy()
        for column in scores.attributes
    }
    return {label: value for label, (value, *_) in accuracies.items() if np.isfinite(value)}


def _describe_scores(audit: "Audit", scores: ModelScores) -> str:
    clauses = []
    if accuracies := _compute_accuracies(audit, scores):
        subject = f"{len(accuracies)} attributes" if len(accuracies) > 1 else next(iter(accuracies))
        clauses.append(
            f"a balanced accuracy of {compute_mean(accuracies.values()):.0%} on {subject}"
        )
    if rows := audit.compute_age_rows(scores):
        clauses.append(f"a mean age error of {rows[0]['mae']:.1f} years")
    fallback = "no balanced accuracy, which needs labels of both yes and no"
    return f"{scores.model.name} has {' and '.join(clauses) or fallback}"


def _describe_weakness(audit: "Audit") -> str:
    (scores,) = audit.scores
    if rows := audit.compute_age_rows(scores):
        direction = "high" if rows[0]["bias"] > 0 else "low"
        return f"Its ages are {abs(rows[0]['bias']):.1f} years too {direction} on average."
    if len(accuracies := _compute_accuracies(audit, scores)) > 1:
        label = min(accuracies, key=accuracies.__getitem__)
        return f"Its weakest attribute is {label}, at {accuracies[label]:.0%}."
    missed_count, false_alarm_count = (
        sum(len(audit.select_outcome_rows(scores, column, outcome)) for column in scores.attributes)
        for outcome in ("missed", "false alarm")
    )
    return f"Its mistakes are {missed_count:,} missed and {false_alarm_count:,} falsely found."


def _describe_slices(audit: "Audit") -> str:
    if audit.slices.empty and not (audit.ages.by != "").any():
        return "The pictures were not sliced into groups."
    clauses = []
    for name in (scores.model.name for scores in audit.scores):
        findings = [
            _format_finding(getattr(row, "attribute", AGE), row)
            for table in (audit.ages, audit.slices)
            for row in table[(table.verdict == "worse") & (table.model == name)].itertuples()
        ]
        if findings:
            clauses.append(f"{name} does worse on {_join_findings(findings)}")
    if not clauses:
        return "No slice is worse than the other pictures by more than chance explains."
    return f"Compared with the other pictures, {'; '.join(clauses)}."


def _describe_difference(row: Any) -> str:
    attribute = "the mean of the attributes" if row.attribute == OVERALL else row.attribute
    is_error = row.metric == "mae"
    size = (
        f"{row.difference:+.1f} years of error"
        if is_error
        else f"{100 * row.difference:+.1f} points"
    )
    return f"{_format_finding(attribute, row)} ({size})"


def _format_finding(attribute: str, row: Any) -> str:
    return f"{attribute} where {row.by} is {row.slice}" if row.by else attribute


def _join_findings(findings: Sequence[str]) -> str:
    text = ", ".join(findings[:_MAX_LISTED_FINDINGS])
    remaining_count = len(findings) - _MAX_LISTED_FINDINGS
    return f"{text} and {remaining_count:,} more" if remaining_count > 0 else text
