"""Evidence on heatmap faithfulness: the deletion and model randomisation tests."""

from statistics import fmean

from softbio.evaluation.uncertainty import Estimate
from softbio.reporting.evidence.depth import Families
from softbio.reporting.evidence.records import OVERALL, Randomisation
from softbio.reporting.evidence.rendering import render_conclusion, render_section
from softbio.reporting.evidence.section import (
    Conclusion,
    Section,
    get_backbone_name,
)

#: Maps each pixel ranking of the deletion test to the measure of its probability drop.
DELETIONS = {
    "Grad-CAM": "deletion",
    "Blob": "deletion, blob",
    "Random": "deletion, random",
}

_FULL_RESET = "Everything"


def get_estimates_by_network(families: Families, measure: str) -> dict[str, Estimate]:
    """Return the overall estimate of ``measure`` for every network in ``families``."""
    return {
        f"{family} {get_backbone_name(model)}": value
        for family, group in families.items()
        if (row := group.measures.get(measure, {}).get(OVERALL))
        for model, value in zip(group.models, row.networks, strict=True)
    }


def build_heatmaps_conclusion(families: Families) -> Conclusion | None:
    if not families:
        return None
    drops = {
        name: get_estimates_by_network(families, measure) for name, measure in DELETIONS.items()
    }
    random_leads, blob_leads, peaks = (
        get_estimates_by_network(families, measure)
        for measure in ("lead over random", "lead over blob", "peak in zone")
    )
    deletion = render_section("heatmaps.deletion", drops=drops, leads=blob_leads, peaks=peaks)
    return render_conclusion(
        "heatmaps.conclusion",
        [deletion, _build_randomisation_section(families)],
        near_random=[name for name, lead in random_leads.items() if lead.sign < 1],
        near_blob=[name for name, lead in blob_leads.items() if lead.sign < 1],
        points={
            name: round(100 * fmean(drop.value for drop in by_network.values()))
            for name, by_network in drops.items()
        },
    )


def _build_randomisation_section(families: Families) -> Section | None:
    by_network: dict[str, dict[str, Randomisation | None]] = {
        f"{family} {get_backbone_name(model)}": {
            scope: results[index] for scope, results in group.randomised.items()
        }
        for family, group in families.items()
        for index, model in enumerate(group.models)
        if group.randomised
    }
    full_resets = {
        name: result for name, by_scope in by_network.items() if (result := by_scope[_FULL_RESET])
    }
    if not full_resets:
        return None
    return render_section(
        "heatmaps.randomisation",
        full_resets=full_resets,
        above_control=[name for name, result in full_resets.items() if result.excess.sign > 0],
        cells={
            name: {scope: _format_cell(result) for scope, result in by_scope.items()}
            for name, by_scope in by_network.items()
        },
    )


def _format_cell(result: Randomisation | None) -> str:
    return f"{result.correlation.value:.2f}, {result.empty:.0%} empty" if result else "all empty"
