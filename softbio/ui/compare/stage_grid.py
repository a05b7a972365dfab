"""The grid of Grad-CAM maps, with a row per model and a column per stage."""

from dataclasses import replace
from html import escape

from softbio.explain.stages import RECEPTIVE_FIELD_FRACTION
from softbio.imaging.encode import render_image_tag
from softbio.inference.overlay import draw_overlay
from softbio.models.gradcam import Heatmaps
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.titles import create_titles
from softbio.ui.markup import NETWORK_CLASSES

_EXPLANATION = (
    "Grad-CAM from early to last stage, each scaled to its own peak. <b>Sees</b> is how much of "
    "this picture reaches the map's middle cell: the height and width that hold "
    f"{RECEPTIVE_FIELD_FRACTION:.0%} of its gradient. Click any heatmap to enlarge it."
)


def render_stage_grid(measurements: Measurements, name: str, against: bool) -> str:
    """Render the grid for the attribute ``name``, or its placeholder."""
    label = escape(measurements.comparison.results[0].get_label(name))
    heading = f'<h2>Stage by stage: {label}</h2><p class="hint">{_EXPLANATION}</p>'
    if name not in measurements.stage_cams:
        return f'{heading}<p class="stages placeholder">Measuring…</p>'
    rows = "".join(_render_row(measurements, index, name, against) for index in range(2))
    return f'{heading}<div class="stages" data-attribute="{escape(name)}">{rows}</div>'


def _render_row(measurements: Measurements, index: int, name: str, against: bool) -> str:
    result = measurements.comparison.results[index]
    preprocessing = measurements.models[index].config.preprocessing
    title = create_titles(measurements.models)[index].heading
    cams, cells = measurements.stage_cams[name][index], ""
    fields = measurements.receptive_fields[result.model]
    for number, (cam, (height, width)) in enumerate(zip(cams, fields, strict=True), 1):
        heatmaps = Heatmaps({name: cam}, preprocessing, result.crop.shape[:2])
        pixels = draw_overlay(
            replace(result, heatmaps=heatmaps.against if against else heatmaps), name
        )
        stage = "Last stage" if number == len(cams) else f"Stage {number}"
        cells += (
            f"<figure>{render_image_tag(pixels, f'{title}, {stage.lower()}')}"
            f"<figcaption><b>{stage}</b><span>Map {cam.shape[0]} &times; {cam.shape[1]}</span>"
            f"<span>Sees {height} &times; {width}</span></figcaption></figure>"
        )
    return (
        f'<p><b class="key {NETWORK_CLASSES[index]}">{escape(title)}</b> <small>input '
        f"{preprocessing.height} &times; {preprocessing.width} pixels</small></p>"
        + (cells or '<p class="hint">This network has no separate stages to show.</p>')
    )
