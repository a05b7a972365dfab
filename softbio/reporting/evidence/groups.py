"""Evidence on error rates by demographic group."""

from collections.abc import Mapping, Sequence

from scipy.special import bdtr

from softbio.models.catalog import AGE_MODEL, CELEBA, PEOPLE, PETA, UTKFACE
from softbio.models.intervals import COVERAGE
from softbio.models.report import UNDEGRADED, AgeReport, AgeScores, AttributeScores, Scores
from softbio.reporting.attributes import get_gender_scores_by_source
from softbio.reporting.card_template import format_gender_table, format_group_tables
from softbio.reporting.evidence.records import Curves
from softbio.reporting.evidence.rendering import (
    render_conclusion,
    render_paragraphs,
    render_section,
)
from softbio.reporting.evidence.section import Conclusion, Section
from softbio.reporting.evidence.shipped import Reports, get_family_reports

_LFW = "LFW"
_ALPHA = 0.05


def get_age_group_scores(report: AgeReport, distance: str = UNDEGRADED) -> dict[str, AgeScores]:
    return {
        f"Age {group.lower()}" if slice_name == "Age" else group: by_distance[distance]
        for slice_name, groups in report.slices.items()
        for group, by_distance in groups.items()
    }


def summarise_age_errors(report: AgeReport) -> str:
    return _render_age_conclusion(report, []).sentence


def _render_age_conclusion(report: AgeReport, sections: list[Section]) -> Conclusion:
    groups = get_age_group_scores(report)
    return render_conclusion(
        "groups.conclusion",
        sections,
        groups=groups,
        overall=report.by_distance[UNDEGRADED],
        gender_group=min(groups, key=lambda name: groups[name].gender.accuracy or 0),
        age_group=max(groups, key=lambda name: groups[name].mae or 0),
    )


def summarise_attribute_errors(model: str, groups: Mapping[str, Scores]) -> str:
    error_rates = {name: 1 - scores.plain_accuracy for name, scores in groups.items()}
    best, *_, worst = sorted(error_rates, key=error_rates.__getitem__)
    return render_paragraphs(
        "groups.attribute_errors", model=model, best=best, worst=worst, error_rates=error_rates
    )[0]


def build_groups_conclusion(reports: Reports, curves: Curves | None) -> Conclusion | None:
    if AGE_MODEL not in reports:
        return None
    report = reports[AGE_MODEL][1]
    sections = [_build_age_section(report), _build_gender_section(reports)]
    if curves and curves.attribute_models:
        deepest = [PEOPLE.compared_models[-1], PETA.models[-1], CELEBA.models[-1]]
        sections.append(render_section("groups.attributes", curves=curves, models=deepest))
    return _render_age_conclusion(report, sections)


def get_lfw_gender_scores(reports: Reports) -> dict[str, AttributeScores]:
    """Return the gender scores on LFW of each face model in ``reports``."""
    by_model = {
        name: get_gender_scores_by_source(*reports[name]).get(_LFW)
        for name in get_family_reports(reports, CELEBA)
    }
    for name, report in get_family_reports(reports, UTKFACE).items():
        by_model[name] = report.by_source[_LFW].gender if _LFW in report.by_source else None
    return {name: scores for name, scores in by_model.items() if scores}


def _build_gender_section(reports: Reports) -> Section:
    table = format_gender_table(
        {f"`{name}`": scores for name, scores in get_lfw_gender_scores(reports).items()}
    )
    tables = {"Gender on LFW's test faces, in percent": table}
    tables |= {
        f"`{name}` by group, in percent with 95% intervals": format_group_tables(report.by_group)
        for family in (UTKFACE, CELEBA)
        for name, report in get_family_reports(reports, family).items()
        if report.by_group
    }
    return Section("Women and men, and everyday faces by group", [], tables)


def _has_undercoverage(groups: Sequence[AgeScores]) -> bool:
    """Test each group's coverage against ``COVERAGE``: one-sided binomial, Bonferroni-corrected."""
    return any(
        bdtr(round(group.coverage * group.faces), group.faces, COVERAGE) < _ALPHA / len(groups)
        for group in groups
        if group.coverage is not None
    )


def _build_age_section(report: AgeReport) -> Section:
    distance = list(report.by_distance)[-1]
    near, far = get_age_group_scores(report), get_age_group_scores(report, distance)
    return render_section(
        "groups.ages",
        distance=distance,
        near=near,
        far=far,
        worst=min(far, key=lambda name: far[name].coverage or 0),
        has_undercoverage=_has_undercoverage([*near.values(), *far.values()]),
        coverage=COVERAGE,
    )
