"""Charts of the studies: depth, the heatmaps, the replication and the ablations."""

from collections.abc import Sequence
from html import escape, unescape

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from softbio.evaluation.uncertainty import Estimate
from softbio.models.report import Scores
from softbio.reporting.evidence import ablation_and_folds, depth, heatmaps, replication
from softbio.reporting.evidence.depth_distance import DepthDistance
from softbio.reporting.evidence.records import OVERALL, Ablation, DepthGroup, Seeds
from softbio.reporting.evidence.section import get_backbone_name
from softbio.ui import theme
from softbio.ui.downloads import attach_rows
from softbio.ui.evidence.plots import plot_bars


def plot_depth_gains(families: depth.Families, seeds: Seeds | None) -> go.Figure:
    """Plot the mA gain of each deeper network in ``families``, with two confidence intervals.

    The thick interval covers the sampling of test people. The thin one adds the seed variance from
    ``seeds``.
    """
    figure, rows = go.Figure(), []
    for seed_variance, thickness in ((seeds, 1.5), (None, 6)):
        gains = depth.compute_gains(families, "accuracy", seed_variance)
        rows += [
            {"network": name, "includes_seed_variance": bool(seed_variance), **dict(gain)}
            for name, gain in gains.items()
        ]
        trace = _build_interval_trace(list(gains.values()), 0, thickness)
        figure.add_trace(trace.update(y=list(map(theme.wrap_label, gains)), showlegend=False))
    theme.apply_row_style(figure.update_traces(marker_size=12), len(gains), 48, 10)
    figure.update_xaxes(zeroline=True, zerolinecolor=theme.TEXT_COLOUR, nticks=7)
    return attach_rows(figure.update_xaxes(title="mA less ResNet18's", hoverformat="+.1f"), rows)


def plot_depth_distance(record: DepthDistance) -> go.Figure:
    """Plot both models' mean AUC by distance and, below it, their paired difference."""
    scores = record.auc.by_distance
    shallow, deep = (escape(get_backbone_name(model)) for model in record.models)
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.6, 0.4], vertical_spacing=0.06)
    series = {
        "shallow": (shallow, 1),
        "deep": (deep, 1),
        "gain": (f"{deep} less {shallow}", 2),
    }
    rows: list[dict[str, object]] = []
    for index, (key, (name, row)) in enumerate(series.items()):
        estimates = [getattr(paired, key) for paired in scores.values()]
        trace = _build_interval_trace(estimates, index, 1.5, "y")
        trace.update(x=list(scores), name=name, mode="markers" if row == 2 else "lines+markers")
        figure.add_trace(trace.update(showlegend=row == 1), row, 1)
        rows += [
            {"series": unescape(name), "distance": distance_m, **dict(estimate)}
            for distance_m, estimate in zip(scores, estimates, strict=True)
        ]
    theme.apply_style(figure, 360, 30).update_yaxes(title="Mean AUC", hoverformat=".1f", row=1)
    figure.update_yaxes(
        title="Gain", hoverformat="+.1f", zeroline=True, zerolinecolor=theme.TEXT_COLOUR, row=2
    )
    ticks = ["Sharp", *(f"{distance_m:g}" for distance_m in list(scores)[1:])]
    figure.update_xaxes(tickvals=list(scores), ticktext=ticks, tickangle=0)
    figure.update_xaxes(title="Simulated distance in metres", row=2)
    return attach_rows(figure, rows)


def plot_deletion(families: depth.Families) -> go.Figure:
    figure, rows = go.Figure(), []
    markers = (
        ("circle", theme.get_colour(0)),
        ("diamond", theme.get_colour(1)),
        ("x", theme.TEXT_COLOUR),
    )
    for (name, measure), (symbol, colour) in zip(heatmaps.DELETIONS.items(), markers, strict=True):
        drops = heatmaps.get_estimates_by_network(families, measure)
        rows += [{"map": name, "network": network, **dict(drop)} for network, drop in drops.items()]
        figure.add_scatter(
            x=[100 * drop.value for drop in drops.values()],
            y=list(map(escape, drops)),
            name=name,
            mode="markers",
            marker={"symbol": symbol, "color": colour, "size": 11},
            hovertemplate="%{x:.1f} points<extra></extra>",
        )
    theme.apply_row_style(figure, len(drops), 28, 34).update_yaxes(showgrid=True)
    figure.update_xaxes(title="Probability lost, points", rangemode="tozero")
    return attach_rows(figure, rows)


def plot_replication(recipes: dict[str, list[Scores]]) -> go.Figure:
    """Plot the depth paper's best scores and ``recipes``, on all images and on unseen people."""
    rows = {replication.PAPER: replication.get_paper_scores(replication.HEADLINE_BACKBONE)}
    colour_indices: list[int | None] = [None]
    for index, subset in enumerate(("all pictures", "unseen people")):
        for recipe, scores in recipes.items():
            rows[f"{recipe}, {subset}"] = scores[index].mean_accuracy or 0, scores[index].f1 or 0
            colour_indices.append(index)
    panels = {
        metric: ([100 * values[metric_index] for values in rows.values()], ".1f")
        for metric_index, metric in enumerate(("mA", "F1"))
    }
    return plot_bars(list(rows), panels, 40, colour_indices)


def plot_depth_by_attribute(group: DepthGroup, measure: str) -> go.Figure:
    names, figure = [OVERALL, *depth.list_attributes(group, measure)], go.Figure()
    for index, model in enumerate(group.models):
        estimates = [group.measures[measure][name].networks[index] for name in names]
        positions = np.arange(len(names)) + 0.24 * (index - (len(group.models) - 1) / 2)
        trace = _build_interval_trace(estimates, index, 1.2)
        figure.add_trace(trace.update(y=positions, name=escape(get_backbone_name(model))))
    labels = [
        theme.wrap_label(group.specs[name].label if name in group.specs else name) + " "
        for name in names
    ]
    theme.apply_style(figure, 30 * len(names) + 70, 52)
    figure.update_xaxes(
        hoverformat=".1f", side="top", zeroline=True, zerolinecolor=theme.TEXT_COLOUR
    )
    ticks = {"tickvals": list(range(len(names))), "ticktext": labels}
    figure.update_yaxes(ticks, range=[len(names) - 0.5, -0.5], showgrid=False)
    rows = (
        {"measure": measure, "attribute": name, "model": model, **dict(estimate)}
        for name in names
        for model, estimate in zip(
            group.models, group.measures[measure][name].networks, strict=True
        )
    )
    return attach_rows(figure, rows)


def plot_ablation(record: Ablation) -> go.Figure:
    metrics = ablation_and_folds.get_headline_metrics(record)
    figure = theme.create_subplot_row([metric.key.replace(" ", "<br>", 1) for metric in metrics])
    rows: list[dict[str, object]] = []
    for column, metric in enumerate(metrics, 1):
        deltas = ablation_and_folds.compute_deltas(record, metric)
        noise_limit = ablation_and_folds.compute_noise_threshold(record, metric)
        significant_deltas = ablation_and_folds.find_significant_deltas(record, metric)
        rows += [
            {"metric": metric.key, "variant": variant, "change": delta, "noise": noise_limit}
            for variant, delta in deltas.items()
        ]
        scale = metric.unit.scale
        colours = [
            theme.get_colour(not significant_deltas[variant])
            if variant in significant_deltas
            else theme.TEXT_COLOUR
            for variant in deltas
        ]
        values = [delta * scale for delta in deltas.values()]
        trace = go.Bar(
            y=list(map(theme.wrap_label, deltas)), x=values, orientation="h", marker_color=colours
        )
        trace.update(showlegend=False, hovertemplate="%{y}: %{x:+.2f}<extra></extra>")
        figure.add_trace(trace, 1, column)
        band = {"fillcolor": theme.GRID_COLOUR, "line_width": 0, "layer": "below"}
        figure.add_vrect(-noise_limit * scale, noise_limit * scale, row=1, col=column, **band)
    theme.apply_row_style(figure, len(record.variants), 46, 42)
    return attach_rows(figure.update_xaxes(nticks=4, tickangle=0), rows)


def _build_interval_trace(
    estimates: Sequence[Estimate], colour_index: int, thickness: float, axis: str = "x"
) -> go.Scatter:
    """Return a scatter trace of ``estimates`` in percent, with error bars, along ``axis``."""
    errors = {
        "array": [100 * (estimate.high - estimate.value) for estimate in estimates],
        "arrayminus": [100 * (estimate.value - estimate.low) for estimate in estimates],
        "thickness": thickness,
        "width": 0,
    }
    return go.Scatter(
        {axis: [100 * estimate.value for estimate in estimates], f"error_{axis}": errors},
        mode="markers",
        line_color=theme.get_colour(colour_index),
        hoverinfo=axis,
    )
