"""Evidence on network depth. Verdicts derive from intervals that include seed variance."""

from collections.abc import Mapping
from statistics import stdev
from typing import Any

from softbio.evaluation.uncertainty import Estimate, add_seed_variance
from softbio.models import catalog
from softbio.reporting.evidence.records import (
    OCCLUSION_OUTSIDE,
    OVERALL,
    DepthGroup,
    Seeds,
)
from softbio.reporting.evidence.rendering import (
    render_conclusion,
    render_paragraphs,
    render_section,
)
from softbio.reporting.evidence.section import (
    Conclusion,
    Section,
    format_estimate,
    get_backbone_name,
)
from softbio.reporting.markdown import format_percent

#: Sets of networks that differ only in depth, by name.
type Families = Mapping[str, DepthGroup]
PEOPLE = "People"
PETA = "PETA"
PLAIN = "Plain"
CUSTOM = "Custom"

MEASURES = {
    "accuracy": "Balanced accuracy",
    "coverage": "Crop covered by the map",
    "outside": "Heat outside the zone",
    "context shift": "Shift when all but the zone is hidden",
    OCCLUSION_OUTSIDE: "Occlusion's effect outside the body part",
    "peak in zone": "Peak in zone",
    "deletion": "Drop when Grad-CAM's hottest pixels are hidden",
    "deletion, random": "The same for a random map",
    "deletion, blob": "The same for a centred blob",
    "lead over random": "Grad-CAM's lead over the random map",
    "lead over blob": "Grad-CAM's lead over the blob",
}
CONTEXT_MEASURES = ("coverage", "outside", "context shift")


def get_family_name(group: DepthGroup) -> str:
    """Return the family name for ``group``: ``PETA`` for the shipped models, else ``CUSTOM``."""
    return PETA if set(group.models) <= set(catalog.PETA.models) else CUSTOM


def summarise_families(families: Families) -> str:
    """Return a sentence that describes each of ``families``, for a chart caption."""
    return render_paragraphs("depth.families", families=families)[0]


def compute_gains(families: Families, measure: str, seeds: Seeds | None) -> dict[str, Estimate]:
    """Return each deeper network's change in ``measure`` from the shallowest of its family."""
    runs = seeds.values.get(measure, []) if seeds else []
    return {
        f"{family} {get_backbone_name(model)}": add_seed_variance(gain, runs)
        for family, group in families.items()
        if (row := group.measures.get(measure, {}).get(OVERALL))
        for model, gain in zip(group.models[1:], row.gains, strict=True)
    }


def build_depth_conclusion(families: Families, seeds: Seeds | None) -> Conclusion | None:
    if not families:
        return None
    gains = compute_gains(families, "accuracy", seeds)
    better, worse = (
        [name for name, gain in gains.items() if gain.sign == sign] for sign in (1, -1)
    )
    sections = [build_depth_section(families, seeds), build_occlusion_section(families, seeds)]
    return render_conclusion(
        "depth.conclusion", sections, gains=gains, better=better, worse=worse, seeds=seeds
    )


def build_depth_section(families: Families, seeds: Seeds | None) -> Section:
    gains_by_measure = {
        measure: compute_gains(families, measure, seeds)
        for measure in ("accuracy", *CONTEXT_MEASURES)
    }
    networks_by_signs: dict[tuple[int, ...], list[str]] = {}
    for name in gains_by_measure["accuracy"]:
        gains = (gains_by_measure[measure].get(name) for measure in CONTEXT_MEASURES)
        signs = {gain.sign for gain in gains if gain and gain.sign}
        networks_by_signs.setdefault(tuple(sorted(signs)), []).append(name)
    return render_section(
        "depth.context",
        families=families,
        networks_by_signs=networks_by_signs,
        seeds=seeds,
        seed_runs=seeds.values["accuracy"] if seeds else [],
        stdev=stdev,
        header=[MEASURES[measure] for measure in gains_by_measure],
        rows=[row for item in families.items() for row in _format_rows(*item, gains_by_measure)],
    )


def build_occlusion_section(families: Families, seeds: Seeds | None) -> Section | None:
    """Compare each change in ``OCCLUSION_OUTSIDE`` with the control's. None if it is unmeasured."""
    rows = []
    comparisons: dict[str, Any] = {}
    for family, group in families.items():
        if not (gains := compute_gains({family: group}, OCCLUSION_OUTSIDE, seeds)):
            continue
        control = group.control.gains[0] if group.control else None
        shallowest, *deeper = _format_rows(family, group, {OCCLUSION_OUTSIDE: gains})
        rows.append(shallowest)
        if control:
            rows.append([f"{shallowest[0]}, second seed", format_estimate(control, "+")])
        rows += deeper
        comparisons |= {name: (gain, control) for name, gain in gains.items()}
    if not rows:
        return None
    header = MEASURES[OCCLUSION_OUTSIDE]
    return render_section("depth.occlusion", gains=comparisons, header=header, rows=rows)


def list_attributes(group: DepthGroup, measure: str) -> list[str]:
    return [name for name in group.specs if name in group.measures[measure]]


def _format_rows(
    family: str, group: DepthGroup, gains_by_measure: dict[str, dict[str, Estimate]]
) -> list[list[str]]:
    shallowest, *deeper = (f"{family} {get_backbone_name(model)}" for model in group.models)
    rows = {name: [name] for name in (shallowest, *deeper)}
    for measure, gains in gains_by_measure.items():
        overall = group.measures.get(measure, {}).get(OVERALL)
        rows[shallowest].append(format_percent(overall.networks[0].value if overall else None))
        for name in deeper:
            rows[name].append(format_estimate(gains[name], "+") if name in gains else "-")
    return list(rows.values())
