"""Evidence sections for the ablation and cross-validation studies."""

from statistics import fmean

from softbio.evaluation.uncertainty import compute_seed_margin
from softbio.reporting.evidence.metrics import Metric
from softbio.reporting.evidence.records import Ablation, Folds
from softbio.reporting.evidence.rendering import render_section
from softbio.reporting.evidence.section import Section, format_estimate


def compute_deltas(ablation: Ablation, metric: Metric) -> dict[str, float]:
    """Return ``metric`` minus its baseline mean for each variant, baseline runs included."""
    if len(baseline_values := ablation.get_baseline_values(metric)) < 2:
        return {}
    return {
        name: value - fmean(baseline_values)
        for name, variant in ablation.variants.items()
        if (value := variant.metrics.get(metric.key)) is not None
    }


def compute_noise_threshold(ablation: Ablation, metric: Metric) -> float:
    """Return the largest delta in ``metric`` that is attributed to seed variance.

    A few baseline runs often underestimate the variance, so it is pooled over all metrics with the
    same unit.
    """
    runs = [
        ablation.get_baseline_values(other)
        for other in ablation.metrics
        if other.unit == metric.unit
    ]
    return compute_seed_margin(runs, len(ablation.get_baseline_values(metric)))


def get_headline_metrics(ablation: Ablation) -> list[Metric]:
    """Return the metrics of ``ablation`` to plot: those of its last, hardest condition."""
    metrics = [metric for metric in ablation.metrics if compute_deltas(ablation, metric)]
    return [metric for metric in metrics if metric.condition == metrics[-1].condition]


def find_significant_deltas(ablation: Ablation, metric: Metric) -> dict[str, bool]:
    """Map each variant whose delta in ``metric`` exceeds the noise to whether it improves."""
    threshold = compute_noise_threshold(ablation, metric)
    return {
        name: (delta < 0) == metric.is_lower_better
        for name, delta in compute_deltas(ablation, metric).items()
        if abs(delta) > threshold
    }


def build_ablation_section(ablation: Ablation) -> Section:
    metrics, verdicts = ablation.metrics, {}
    for metric in metrics:
        if deltas := compute_deltas(ablation, metric):
            outcomes: dict[bool, dict[str, float]] = {True: {}, False: {}}
            for name, is_better in find_significant_deltas(ablation, metric).items():
                outcomes[is_better][name] = deltas[name]
            verdicts[metric] = compute_noise_threshold(ablation, metric), outcomes
    return render_section(
        "ablation_and_folds.ablation",
        ablation=ablation,
        metrics=metrics,
        verdicts=verdicts,
        skipped=[name for name, variant in ablation.variants.items() if variant.not_run],
        cells={
            name: [metric.unit.format_value(variant.metrics.get(metric.key)) for metric in metrics]
            for name, variant in ablation.variants.items()
        },
    )


def build_folds_section(folds: Folds) -> Section:
    units = {key: Metric.from_key(key).unit for key in folds.means}
    values = next(iter(folds.values.values()))
    cells = {
        distance: [format_estimate(folds.means[key][distance], "", units[key]) for key in units]
        for distance in values
    }
    fold_count = len(values[folds.near])
    return render_section(
        "ablation_and_folds.folds", folds=folds, units=units, cells=cells, fold_count=fold_count
    )
