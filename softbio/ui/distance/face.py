"""The HTML and the chart of the Distance tab's Face view."""

from html import escape

import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots

from softbio.explain.distance_figure import draw_sweeps, orient_heatmap
from softbio.explain.distance_sweep import FACE_DISTANCES_M, AgeSweep, iter_sweep_rows
from softbio.explain.grid import Figure
from softbio.explain.panels import Panel
from softbio.imaging.distance import CAMERA, compute_face_width
from softbio.imaging.encode import render_image_tag
from softbio.imaging.read import Pixels
from softbio.inference.overlay import draw_overlay
from softbio.inference.predictions import format_probability
from softbio.inference.results import AGE, MAX_AGE_INTERVAL_WIDTH, AgeResult
from softbio.models.intervals import QuantileIntervals
from softbio.ui import downloads, theme
from softbio.ui.markup import render_heatmap_legend

_OVERLAY_SIZE = 200
# From this estimated distance on, an upload has little detail left for the simulation to remove.
_LOW_DETAIL_METRES = 5
# An interval that is this many years narrower than the original's is marked.
_MIN_NARROWING_YEARS = 2


def render_lineup(sweep: AgeSweep) -> str:
    """Render the original face and its simulations at the paper's four distances."""
    cards = "".join(_render_card(sweep, metres) for metres in FACE_DISTANCES_M)
    config, original = sweep.model.config, sweep.original
    camera = "the same camera" if config.simulated else "the camera of the model's training data"
    low_detail_note = ""
    if config.simulated and (original.distance_m or 0) >= _LOW_DETAIL_METRES:
        low_detail_note = (
            " This upload is already blurred or small, so nearer distances cannot look sharper."
        )
    legend = render_heatmap_legend()
    return f"""
<p class="simulated"><b>Distances are simulated</b>: the face is shrunk, blurred and compressed as
{CAMERA} would see it. An estimated distance assumes {camera}.{low_detail_note}</p>
<div class="lineup">{cards}</div>
<p class="hint legend">{legend} Grad-CAM: yellow marks the evidence that is named above each map.
Older and younger are measured from the training faces' mean age of {config.age_mean:.0f}.
The curve under an age is how likely each year is, with extra weight for the ages that the network
underrates. The shaded range is that curve without its two tails, and holds the true age for
90% of faces. If that range is wider than {MAX_AGE_INTERVAL_WIDTH} years,
no single age is given.</p>
{downloads.render_figure_buttons("faces")}"""


def render_selected_distance(sweep: AgeSweep, metres: int) -> str:
    buttons = downloads.render_figure_buttons("face")
    return f'<div class="chosen">{_render_card(sweep, metres)}</div>{buttons}'


def render_preprocessing_steps(sweep: AgeSweep) -> str:
    cells = "".join(
        f"<figure>{render_image_tag(pixels, name)}<figcaption><b>{number}. {name}</b><br>"
        f"{pixels.shape[1]} x {pixels.shape[0]}</figcaption></figure>"
        for number, (name, pixels) in enumerate(_compute_preprocessing_steps(sweep).items(), 1)
    )
    return (
        '<h2>What the network sees</h2><p class="hint">Every step of preprocessing, as in '
        f'training. The last picture is its input.</p><div class="strip">{cells}</div>'
        + downloads.render_figure_buttons("steps")
    )


def _compute_preprocessing_steps(sweep: AgeSweep) -> dict[str, Pixels]:
    return {"Aligned": sweep.original.crop, **sweep.model.stages(sweep.original.crop)}


def create_download(
    sweep: AgeSweep, metres: int, request: object, file_stem: str
) -> dict[str, str] | None:
    """Return the file that the state value ``request`` names. ``metres`` is the slider's value."""
    for name, distances in {"faces": FACE_DISTANCES_M, "face": [metres]}.items():
        if file_format := downloads.parse_format(request, name):
            return downloads.create_download(
                f"{file_stem}{f'-{metres}m' if name == 'face' else ''}.{file_format}",
                draw_sweeps([sweep], (), distances),
                iter_sweep_rows([sweep], distances),
            )
    if not (file_format := downloads.parse_format(request, "steps")):
        return None
    steps = _compute_preprocessing_steps(sweep).items()
    rows = [{"step": name, "width": step.shape[1], "height": len(step)} for name, step in steps]
    panels = [Panel(name, f"{step.shape[1]} x {len(step)}", step) for name, step in steps]
    figure = Figure([panels], "Each step of preprocessing. The last is the network's input.")
    return downloads.create_download(f"{file_stem}-steps.{file_format}", figure, rows)


def plot_distance_curve(sweep: AgeSweep, file_stem: str) -> go.Figure:
    metres, results = list(sweep.by_distance), list(sweep.by_distance.values())
    ages = [result.age for result in results]
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.62, 0.38], vertical_spacing=0.06)
    band = [age.high for age in ages] + [age.low for age in ages[::-1]]
    figure.add_scatter(
        x=metres + metres[::-1],
        y=band,
        name="90% interval",
        fill="toself",
        fillcolor=theme.get_colour(0, 0.2),
        line_width=0,
        mode="lines",
        hoverinfo="skip",
    )
    figure.add_scatter(
        x=metres,
        y=[age.years for age in ages],
        name="Age",
        line_color=theme.get_colour(0),
        mode="lines+markers",
        hovertext=[
            f"{distance} m: {age.summary}" for distance, age in zip(metres, ages, strict=True)
        ],
        hoverinfo="text",
    )
    figure.add_scatter(
        x=metres,
        y=[result.male.probability for result in results],
        name=sweep.original.male.label,
        line_color=theme.get_colour(1),
        mode="lines+markers",
        hovertemplate="%{x} m: %{y:.0%} male<extra></extra>",
        row=2,
        col=1,
    )
    figure.add_hline(
        0.5, line={"color": theme.TEXT_COLOUR, "dash": "dot", "width": 1}, row=2, col=1
    )
    theme.draw_untrained_range(figure, sweep.max_trained_distance_m, metres[-1])
    theme.apply_style(figure, 400)
    figure.update_xaxes(title="Simulated distance", ticksuffix=" m", row=2)
    figure.update_yaxes(title="Years", row=1)
    figure.update_yaxes(title="Male", range=[-0.06, 1.06], tickformat=".0%", row=2)
    return downloads.attach_rows(figure, iter_sweep_rows([sweep], metres), file_stem)


def _render_card(sweep: AgeSweep, metres: int) -> str:
    result = sweep.get_result(metres)
    age, male = result.age, result.male
    title = f"{metres} m <span>{compute_face_width(metres)} px</span>" if metres else "As uploaded"
    gender = "male" if male.present else "female"
    confidence = format_probability(male.probability if male.present else 1 - male.probability)
    headline, _, interval = age.summary.partition(" years")
    is_beyond_range = metres > sweep.max_trained_distance_m
    css_class, warning = "card distance", ""
    if is_beyond_range:
        css_class += " beyond"
        warning = (
            '<p class="hint"><b class="warning">Beyond the trained range of '
            f"{sweep.max_trained_distance_m:g} m.</b> Nothing is calibrated here.</p>"
        )
    extra_predictions = "".join(
        "<br>" + escape(f"{name}: {label}, {format_probability(probability)}")
        for name, (label, probability) in result.get_top_classes().items()
    )
    narrowing_note, original_age = "", sweep.original.age
    if (original_age.high - original_age.low) - (age.high - age.low) >= _MIN_NARROWING_YEARS:
        narrowing_note = (
            '<p class="hint narrower"><b class="warning">Narrower, but no surer.</b> Blur can hide '
            "signs of age, and the network then rules out too much.</p>"
        )
    distribution = _render_age_distribution(sweep, result)
    return f"""
<div class="{css_class}"><h4>{title}</h4>{warning}
<figure><span class="direction"><b>The face</b></span>{render_image_tag(result.crop, "The face")}
<figcaption class="hint">Seems
{_format_estimated_distance(sweep, result)}{extra_predictions}</figcaption></figure>
<figure>{_render_overlay(sweep, metres, male.name)}
<figcaption class="gender">{"Leans" if male.unsure else "Looks"} <b>{gender}</b>,
{escape(confidence)}</figcaption></figure>
<figure>{_render_overlay(sweep, metres, AGE)}
<figcaption class="age"><b>{headline} years</b>{interval}</figcaption>{distribution}
</figure>{narrowing_note}</div>"""


def _render_age_distribution(sweep: AgeSweep, result: AgeResult) -> str:
    """Render as SVG the weighted distribution whose quantiles are the interval, which is shaded."""
    intervals = sweep.model.config.intervals
    if not isinstance(intervals, QuantileIntervals):
        return ""
    estimates = sweep.model.decode_logits(result.logits)
    probabilities = intervals.apply_weights(
        torch.tensor(estimates.distribution), torch.tensor(estimates.distance)
    ).numpy()
    age, heights = result.age, 30 * (1 - probabilities / probabilities.max())
    points = " ".join(f"{year},{height:.1f}" for year, height in enumerate(heights))
    return (
        f'<svg class="distribution" viewBox="0 0 100 30" preserveAspectRatio="none" role="img" '
        f'aria-label="The probability of each age"><rect x="{age.low:.1f}" height="30" '
        f'width="{age.high - age.low:.1f}"/><polygon points="0,30 {points} 100,30"/></svg>'
        '<span class="axis"><span>0</span><span>50</span><span>100</span></span>'
    )


def _format_estimated_distance(sweep: AgeSweep, result: AgeResult) -> str:
    """Format ``result.distance_m``, which is bounded by the model's distance classes."""
    metres, classes = result.distance_m or 0, sweep.model.config.distances
    if metres < classes[0] + 0.5:
        return f"{classes[0]:g} m or closer"
    return f"{classes[-1]:g} m or further" if metres > classes[-1] - 0.5 else f"{metres:.0f} m away"


def _render_overlay(sweep: AgeSweep, metres: int, name: str) -> str:
    """Render heatmap ``name`` under the label of its direction."""
    result, direction = orient_heatmap(sweep, metres, name)
    label = direction.capitalize()
    image_tag = render_image_tag(draw_overlay(result, name, _OVERLAY_SIZE), label)
    row_label = "Age" if name == AGE else "Gender"
    return f'<span class="direction"><b>{row_label}</b> {label}</span>{image_tag}'
