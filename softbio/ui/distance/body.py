"""The HTML and the chart of the Distance tab's Body view."""

from collections.abc import Sequence
from html import escape

import plotly.graph_objects as go

from softbio.explain.comparison import Comparison
from softbio.explain.distance_figure import format_distance
from softbio.explain.distance_sweep import BODY_DISTANCES_M, UNMODIFIED, AnySweep, iter_sweep_rows
from softbio.imaging.distance import CAMERA, compute_body_height
from softbio.imaging.encode import render_image_tag
from softbio.inference.overlay import draw_overlay, resize_crop
from softbio.inference.predictions import format_probability
from softbio.ui import theme
from softbio.ui.compare.titles import create_titles
from softbio.ui.downloads import attach_rows, render_figure_buttons
from softbio.ui.markup import NETWORK_CLASSES, render_heatmap_legend

_IMAGE_SIZE = 240
# The distances at which the summary counts the remaining findings.
_SUMMARY_DISTANCES_M = (40, 80)


def render_grid(sweeps: Sequence[AnySweep], name: str) -> str:
    """Render a column per distance: the crop, and each model's heatmap of attribute ``name``.

    A distance that ``sweeps`` do not have yet gets a placeholder.
    """
    first = sweeps[0]
    label = first.original.get_label(name)

    def render_crop(distance_m: float) -> str:
        size = f"{first.compute_pixel_count(distance_m)} px" if distance_m else "&nbsp;"
        image_tag = render_image_tag(
            resize_crop(first.get_result(distance_m), _IMAGE_SIZE), "The person"
        )
        return f"<b>{format_distance(distance_m)}</b><small>{size}</small>{image_tag}"

    def render_heatmap(sweep: AnySweep, distance_m: float) -> str:
        result = sweep.get_result(distance_m)
        attribute = result.attributes[name]
        verdict = "yes" if attribute.present else "no"
        image_tag = render_image_tag(
            draw_overlay(result, name, _IMAGE_SIZE), f"Evidence for {label}: {verdict}"
        )
        probability = escape(format_probability(attribute.probability))
        return f'{image_tag}<span class="verdict {verdict}">{probability}</span>'

    distances = [UNMODIFIED, *first.by_distance]
    rows = [("<h4>The camera sees</h4>", list(map(render_crop, distances)))]
    for sweep, title in zip(sweeps, _render_titles(sweeps), strict=True):
        threshold = escape(format_probability(sweep.original.attributes[name].threshold))
        heading = f"<h4>{title} <small>Green is yes, from {threshold}</small></h4>"
        rows.append((heading, [render_heatmap(sweep, distance_m) for distance_m in distances]))
    placeholders = ["…"] * (len(BODY_DISTANCES_M) - len(distances))
    rows_html = "".join(
        f'<div class="sweep-row">{heading}'
        f"{''.join(f'<figure>{cell}</figure>' for cell in [*cells, *placeholders])}</div>"
        for heading, cells in rows
    )
    nearest_m = BODY_DISTANCES_M[1]
    low_detail_note = ""
    if first.compute_pixel_count(nearest_m) < compute_body_height(nearest_m, first.parts):
        low_detail_note = " This person is already small, so the nearest steps only add noise."
    return f"""{rows_html}
<p class="hint legend">{render_heatmap_legend()} Grad-CAM: yellow marks the evidence for
<b>{escape(label)}</b>, and fades with its probability. <b>Distances are simulated</b>: the person
is shrunk, blurred and compressed as {CAMERA} would see someone 1.7 m tall.{low_detail_note}</p>
{render_figure_buttons("body")}"""


def render_summary(sweeps: Sequence[AnySweep]) -> str:
    """Render how many of each model's findings remain at ``_SUMMARY_DISTANCES_M``."""
    names, sentences = _create_comparison(sweeps).list_detected(), []
    for sweep, title in zip(sweeps, create_titles([sweep.model for sweep in sweeps]), strict=True):
        limits = [limit for name in names if (limit := sweep.find_max_distance(name)) is not None]
        counts = " and ".join(
            f"{sum(limit >= distance_m for limit in limits) or 'none'} "
            f"all the way to {distance_m} m"
            for distance_m in _SUMMARY_DISTANCES_M
        )
        findings = f"{len(limits)} finding{'' if len(limits) == 1 else 's'}"
        sentences.append(
            f"Of the {title.role} network's {findings}, it keeps {counts}."
            if limits
            else f"The {title.role} network finds nothing."
        )
    return (
        f'<p class="sentence">{escape(" ".join(sentences))}</p><p class="hint">One person cannot '
        "show which network is better. The Evidence tab measures that on many.</p>"
    )


def render_findings(sweeps: Sequence[AnySweep]) -> str:
    """Render the distance that each finding survives to, and those that distance adds."""
    comparison, farthest_m = _create_comparison(sweeps), BODY_DISTANCES_M[-1]

    def describe_survival(sweep: AnySweep, name: str) -> str:
        if (limit := sweep.find_max_distance(name)) is None:
            return "not found"
        return f"to {limit:g} m" if limit else "only in the original"

    def list_new_labels(sweep: AnySweep) -> list[str]:
        return [
            comparison.format_label(name)
            for name in comparison.get_default_names()
            if sweep.get_result(farthest_m).attributes[name].present
            and not sweep.original.attributes[name].present
        ]

    rows = "".join(
        f'<tr><th><button data-pick="{escape(name)}">{escape(comparison.format_label(name))}'
        f"</button></th>{''.join(f'<td>{describe_survival(sweep, name)}</td>' for sweep in sweeps)}"
        "</tr>"
        for name in comparison.list_detected()
    )
    header = "".join(f"<th>{title}</th>" for title in _render_titles(sweeps))
    new_cells = "".join(
        f"<td>{escape(', '.join(list_new_labels(sweep)) or 'nothing')}</td>" for sweep in sweeps
    )
    return f"""<h2>Which findings survive?</h2>
<table><thead><tr><th>Finding</th>{header}</tr></thead><tbody>{rows}</tbody>
<tfoot><tr><th>New at {farthest_m} m</th>{new_cells}</tr></tfoot></table>
<p class="hint legend">A finding survives while the answer is yes at every step. A yes that
is new far away is probably wrong.</p>"""


def plot_probabilities(sweeps: Sequence[AnySweep], name: str, file_stem: str) -> go.Figure:
    """Plot each model's probability of attribute ``name`` by distance, with its threshold."""
    figure, titles = go.Figure(), create_titles([sweep.model for sweep in sweeps])
    for index, (sweep, title) in enumerate(zip(sweeps, titles, strict=True)):
        colour = theme.get_colour(index)
        figure.add_scatter(
            x=BODY_DISTANCES_M,
            y=[sweep.get_result(step).attributes[name].probability for step in BODY_DISTANCES_M],
            name=escape(title.heading),
            line_color=colour,
            mode="lines+markers",
            hovertemplate="%{y:.0%}<extra></extra>",
        )
        threshold = sweep.original.attributes[name].threshold
        figure.add_hline(threshold, line={"color": colour, "dash": "dot", "width": 1.5})
    theme.apply_style(figure, 320, 30).update_xaxes(
        title="Simulated distance in metres (dotted: thresholds)",
        tickvals=BODY_DISTANCES_M,
        ticktext=["Sharp", *BODY_DISTANCES_M[1:]],
        tickangle=0,
    )
    label = escape(sweeps[0].original.get_label(name))
    figure.update_yaxes(title=label, range=[-0.04, 1.04], tickformat=".0%")
    rows = iter_sweep_rows(sweeps, BODY_DISTANCES_M)
    return attach_rows(figure, (row for row in rows if row["attribute"] == name), file_stem)


def is_complete(sweeps: Sequence[AnySweep]) -> bool:
    return BODY_DISTANCES_M[-1] in sweeps[0].by_distance


def _create_comparison(sweeps: Sequence[AnySweep]) -> Comparison:
    return Comparison([sweep.original for sweep in sweeps])


def _render_titles(sweeps: Sequence[AnySweep]) -> list[str]:
    titles = create_titles([sweep.model for sweep in sweeps])
    return [
        f'<span class="key {css_class}">{escape(title.heading)}</span>'
        for title, css_class in zip(titles, NETWORK_CLASSES, strict=True)
    ]
