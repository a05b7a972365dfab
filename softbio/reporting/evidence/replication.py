"""Evidence that compares the replication and the shipped models with the two papers."""

from collections.abc import Mapping, Sequence

import numpy as np

from softbio.models.catalog import AGE_MODEL, CELEBA, PETA
from softbio.models.report import Scores
from softbio.reporting.evidence import papers
from softbio.reporting.evidence.ablation_and_folds import build_ablation_section
from softbio.reporting.evidence.records import Ablation, Replication
from softbio.reporting.evidence.rendering import render_conclusion, render_section
from softbio.reporting.evidence.section import (
    Conclusion,
    Section,
    get_backbone_name,
)
from softbio.reporting.evidence.shipped import Reports, get_family_reports
from softbio.reporting.markdown import format_percent

HEADLINE_BACKBONE = "ResNet50"
PAPER = "Depth paper"
REPLICATED = "Replication"
REPLICATED_LONGER = "Longer replication"
SHIPPED = "Shipped"

_COLUMNS = ("mA", "Acc", "Prec", "Rec", "F1")
# The largest shortfall from the paper's mA and F1 that gets the verdict "Nearly".
_NEAR_TOLERANCE = 0.01
# A gain is attributed to memorisation if less than this fraction remains on unseen people.
_MIN_UNSEEN_GAIN_FRACTION = 0.25


def get_paper_scores(backbone: str) -> tuple[float, float]:
    """Return the depth paper's mA and F1 for ``backbone`` on PETA, as fractions."""
    row = papers.ATTRIBUTE_SCORES[f"{PETA.recipe}-{backbone.lower()}", "f1"]
    return row[0] / 100, row[4] / 100


def collect_peta_scores(
    reports: Reports, records: Mapping[str, Replication]
) -> dict[str, dict[str, list[Scores]]]:
    """Return the scores on all images and on unseen people, by backbone and then by recipe."""
    runs = [
        (label, name, report, record.rule)
        for label, record in records.items()
        for name, report in record.networks.items()
    ]
    runs += [
        (SHIPPED, name, report, reports[name][0].calibration.rule)
        for name, report in get_family_reports(reports, PETA).items()
    ]
    by_backbone: dict[str, dict[str, list[Scores]]] = {}
    for recipe, name, report, rule in runs:
        scores = [report.all[rule], report.unseen[rule]]
        by_backbone.setdefault(get_backbone_name(name), {})[recipe] = scores
    return dict(sorted(by_backbone.items()))


def build_papers_conclusion(
    reports: Reports, records: Mapping[str, Replication], ablations: Sequence[Ablation]
) -> Conclusion | None:
    if not (recipes := collect_peta_scores(reports, records).get(HEADLINE_BACKBONE)):
        return None
    recipe, (overall, unseen) = next(iter(recipes.items()))
    reference = get_paper_scores(HEADLINE_BACKBONE)
    sections = [
        build_replication_section(records, reports),
        _render_scores_section("replication.celeba", reports=get_family_reports(reports, CELEBA)),
    ]
    if AGE_MODEL in reports:
        sections.append(render_section("replication.distance", report=reports[AGE_MODEL][1]))
    return render_conclusion(
        "replication.conclusion",
        [*sections, *map(build_ablation_section, ablations)],
        backbone=HEADLINE_BACKBONE,
        is_replicated=recipe != SHIPPED,
        overall=overall,
        unseen=unseen,
        reference=reference,
        gap=np.subtract(overall.headline_metrics, reference).min(),
        tolerance=_NEAR_TOLERANCE,
    )


def build_replication_section(records: Mapping[str, Replication], reports: Reports) -> Section:
    by_backbone, gains = collect_peta_scores(reports, records), []
    if SHIPPED in (recipes := by_backbone.get(HEADLINE_BACKBONE, {})) and len(recipes) > 1:
        replicated, *_, shipped = (
            [scores.headline_metrics for scores in pair] for pair in recipes.values()
        )
        # mA and F1 on all images, then on unseen people.
        gains = np.subtract(replicated, shipped).ravel().tolist()
    return _render_scores_section(
        "replication.peta",
        records=records,
        by_backbone=by_backbone,
        backbone=HEADLINE_BACKBONE,
        gains=gains,
        min_unseen_fraction=_MIN_UNSEEN_GAIN_FRACTION,
    )


def _render_scores_section(block: str, **context: object) -> Section:
    return render_section(block, columns=_COLUMNS, format_scores=_format_scores, **context)


def _format_scores(scores: Scores) -> list[str]:
    metrics = scores.mean_accuracy, scores.accuracy, scores.precision, scores.recall, scores.f1
    return list(map(format_percent, metrics))
