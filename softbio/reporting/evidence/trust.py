"""Evidence on per-attribute reliability."""

from softbio.models.catalog import CELEBA, PEOPLE
from softbio.models.config import ModelConfig
from softbio.models.report import MIN_POSITIVES, AttributeScores
from softbio.reporting.evidence.photos import build_photos_section
from softbio.reporting.evidence.records import PhotoScores
from softbio.reporting.evidence.rendering import (
    render_conclusion,
    render_paragraphs,
    render_section,
)
from softbio.reporting.evidence.section import Conclusion
from softbio.reporting.evidence.shipped import Reports

QUESTION = "Can I trust this attribute?"
MOSTLY = "Mostly"
IN_PART = "Only in part"
NO = "No"
UNKNOWN = "Nobody knows"
GRADES = (MOSTLY, IN_PART, NO, UNKNOWN)

_MIN_RELIABLE_ACCURACY = 0.8
_MIN_RELIABLE_PRECISION = 0.7


def get_grade(scores: AttributeScores | None) -> str:
    if not scores or scores.balanced_accuracy is None or scores.has_too_few_positives:
        return UNKNOWN
    if scores.near_chance:
        return NO
    is_reliable = (
        scores.balanced_accuracy >= _MIN_RELIABLE_ACCURACY
        and (scores.precision or 0) >= _MIN_RELIABLE_PRECISION
    )
    return MOSTLY if is_reliable else IN_PART


def describe_reliability(model: str, label: str, scores: AttributeScores | None) -> str:
    """Summarise the ``scores`` of ``model`` for the attribute ``label`` on unseen people."""
    grade = get_grade(scores)
    context = {"model": model, "label": label, "scores": scores, "grade": grade}
    return render_paragraphs("trust.reliability", is_unknown=grade == UNKNOWN, **context)[0]


def build_trust_conclusion(reports: Reports, photos: PhotoScores | None) -> Conclusion:
    """Grade every attribute of the deeper default models."""
    graded = {
        name: _group_by_grade(config, report.reliability(config.calibration.rule))
        for name, (config, report) in reports.items()
        if name in (PEOPLE.compared_models[-1], CELEBA.compared_models[-1])
    }
    grades = render_section(
        "trust.grades",
        graded=graded,
        min_accuracy=_MIN_RELIABLE_ACCURACY,
        min_precision=_MIN_RELIABLE_PRECISION,
        min_positives=MIN_POSITIVES,
    )
    sections = [grades, build_photos_section(photos) if photos else None]
    return render_conclusion("trust.conclusion", sections, question=QUESTION, graded=graded)


def _group_by_grade(
    config: ModelConfig, scores: dict[str, AttributeScores]
) -> dict[str, list[str]]:
    labels: dict[str, list[str]] = {grade: [] for grade in GRADES}
    for name, spec in config.specs.items():
        if not spec.judgement:
            labels[get_grade(scores.get(name))].append(spec.label)
    return labels
