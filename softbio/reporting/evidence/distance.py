"""Evidence on accuracy by camera distance and crop height."""

from softbio.models.catalog import AGE_MODEL, PETA
from softbio.models.report import AgeReport, AgeScores
from softbio.reporting.ages import get_condition_scores
from softbio.reporting.evidence.ablation_and_folds import build_folds_section
from softbio.reporting.evidence.records import Curves, Folds
from softbio.reporting.evidence.rendering import render_conclusion, render_section
from softbio.reporting.evidence.section import Conclusion
from softbio.reporting.evidence.shipped import Reports


def get_scores_by_distance(report: AgeReport, curves: Curves | None) -> dict[str, AgeScores]:
    """Return the scores by distance in ``report``, extended with the distances in ``curves``."""
    age_curves = curves.age_models.get(AGE_MODEL) if curves else None
    return (age_curves.by_distance if age_curves else {}) | report.by_distance


def build_distance_conclusion(
    reports: Reports, curves: Curves | None, folds: Folds | None
) -> Conclusion | None:
    if AGE_MODEL not in reports:
        return None
    report = reports[AGE_MODEL][1]
    rows = get_scores_by_distance(report, curves)
    (_, near), *_, (distance, far) = rows.items()
    conditions = rows | get_condition_scores(report)
    sections = [
        render_section(
            "distance.faces", model=AGE_MODEL, near=near, data=report.data, conditions=conditions
        ),
        build_folds_section(folds) if folds else None,
    ]
    if curves and (peta_curves := curves.attribute_models.get(model := PETA.models[-1])):
        by_height = peta_curves.by_height
        sections.append(render_section("distance.heights", model=model, by_height=by_height))
    return render_conclusion("distance.conclusion", sections, distance=distance, near=near, far=far)
