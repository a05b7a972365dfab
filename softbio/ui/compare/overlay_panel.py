"""The two models' cards, with their heatmaps and captions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

import numpy as np

from softbio.explain import checks
from softbio.explain.context import HOT_REGION_FRACTION, occlude_region, select_hot_region
from softbio.explain.grid import Figure, draw_comparison
from softbio.explain.heatmap_metrics import compute_active_area
from softbio.explain.methods import CamOptions, compute_cam
from softbio.imaging.encode import render_image_tag
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.overlay import draw_overlay, draw_overlay_difference, resize_crop
from softbio.inference.predictions import Attribute, format_probability
from softbio.inference.results import Result
from softbio.models.cam_methods import OCCLUSION
from softbio.reporting.attributes import describe_heatmap_training
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.titles import create_titles
from softbio.ui.downloads import render_figure_buttons
from softbio.ui.markup import (
    NETWORK_CLASSES,
    render_heatmap_legend,
    render_model_legend,
    render_prediction,
)

_CONTEXT_LABELS = ("Whole picture", "Only the hot spot", "Without the hot spot")
_CONTEXT_IMAGE_SIZE = 240


@dataclass(frozen=True, eq=False)
class OverlayPanel:
    """Two models' heatmaps of one attribute, and their difference."""

    models: Sequence[Model]
    results: Sequence[Result]
    name: str
    options: CamOptions
    #: The results that the heatmaps were computed from.
    source_results: Sequence[Result] = ()

    @classmethod
    def compute_heatmaps(
        cls,
        models: Sequence[Model],
        results: Sequence[Result],
        name: str,
        options: CamOptions,
        on_progress: Callable[[float], object],
    ) -> "OverlayPanel":
        def explain_result(index: int) -> Result:
            return compute_cam(
                options,
                models[index],
                results[index],
                name,
                lambda fraction: on_progress((index + fraction) / 2),
            )

        return cls(models, [explain_result(0), explain_result(1)], name, options, results)

    def render_html(self) -> str:
        """Render a card per model with one heatmap, and a card with their difference."""
        cards = "".join(self._render_card(index, self._render_overlay(index)) for index in range(2))
        return f"""
<div class="overlays" data-attribute="{escape(self.name)}">{cards}
<figure class="card difference">
  <figcaption><b>Difference</b><span class="answer">Who looked where more</span></figcaption>
  {self._render_difference(self.results, self.options.title)}
  <p class="hint">{render_model_legend(self.results)}</p>
</figure></div>{self._render_legend()}"""

    def render_with_measurements(self, measurements: Measurements, swap_button: str = "") -> str:
        """Render a card per model with both heatmaps and the context, or their placeholders.

        ``swap_button`` is HTML for the second card's heading.
        """
        occlusion_results = measurements.get_occlusion_results(self.options.against)
        occlusion_label = "What holds it back" if self.options.against else "What it needs"
        cards = ""
        for index, result in enumerate(self.results):
            if occlusion_results:
                pixels = draw_overlay(occlusion_results[index], self.name)
                occlusion = render_image_tag(pixels, f"{occlusion_label}: {result.model}")
            else:
                occlusion = f"{render_image_tag(resize_crop(result), '')}<span>Measuring…</span>"
            body = f"""
<div class="maps">
  <div class="cam"><p>Where it looked<br><small>{self.options.title}</small></p>
  {self._render_overlay(index)}</div>
  <div class="{"occlusion" if occlusion_results else "placeholder"}">
  <p>{occlusion_label}<br><small>{OCCLUSION}</small></p>{occlusion}</div>
</div>{self._render_context(measurements, index)}"""
            cards += self._render_card(index, body, swap_button if index else "")
        explanation = (
            " Occlusion hides one patch at a time, and marks those that change the answer. The "
            "figures are the answer with parts greyed out. The hot spot is at most the hottest "
            f"{HOT_REGION_FRACTION:.0%} of that network's own {self.options.method} map."
        )
        return (
            f'<div class="overlays" data-attribute="{escape(self.name)}">{cards}</div>'
            + self._render_legend(explanation)
            + render_figure_buttons("tests", "Download the tests")
        )

    def render_difference_maps(self, measurements: Measurements) -> str:
        """Render the difference between the two models' heatmaps, for each available method."""
        images = "".join(
            f"<div><p>{method}</p>{self._render_difference(results, method)}</div>"
            for method, results in self._get_results_by_method(measurements).items()
        )
        return (
            f"<h2>Whose map is stronger where: {escape(self.results[0].get_label(self.name))}</h2>"
            f'<p class="hint">{render_model_legend(self.results)}</p>'
            f'<div class="maps difference-maps">{images}</div>'
        )

    def draw_figure(self, measurements: Measurements) -> Figure:
        """Draw a row for each available method, with the method's name under its crop."""
        results_by_method = self._get_results_by_method(measurements)
        title, rows = " and ".join(results_by_method), []
        for method, results in results_by_method.items():
            figure = draw_comparison(results, self.name, title)
            ((crop_panel, *panels),) = figure.rows
            rows.append([crop_panel._replace(caption=method), *panels])
        return Figure(rows, figure.note)

    def _get_results_by_method(self, measurements: Measurements) -> dict[str, Sequence[Result]]:
        results_by_method = {self.options.title: self.results}
        if occlusion_results := measurements.get_occlusion_results(self.options.against):
            results_by_method[OCCLUSION] = occlusion_results
        return results_by_method

    def _render_context(self, measurements: Measurements, index: int) -> str:
        """Render one model's context and the sentence's region, each with its occluded crop."""
        if (self.name, self.options) not in measurements.contexts:
            cells = "".join(f"<span><b>…</b>{label}</span>" for label in _CONTEXT_LABELS)
            return f'<p class="context">{cells}</p>'
        cells = "".join(
            f"<span>{render_image_tag(pixels, label)}"
            f"<b>{escape(format_probability(probability))}</b>{escape(label)}</span>"
            for label, probability, pixels in self.list_context_tests(measurements, index)
        )
        return f'<p class="context">{cells}</p>'

    def list_context_tests(
        self, measurements: Measurements, index: int
    ) -> list[tuple[str, float, Pixels]]:
        """Return the label, probability and occluded crop of each test of the model ``index``."""
        image = resize_crop(self.results[index], _CONTEXT_IMAGE_SIZE)
        hot_region = select_hot_region(self.results[index].heatmaps[self.name], image)
        masks = np.zeros_like(hot_region), ~hot_region, hot_region
        context = measurements.contexts[self.name, self.options][index]
        entries = list(zip(_CONTEXT_LABELS, context, masks, strict=True))
        if dependence := (measurements.differences or {})[self.name].dependence:
            _, region, probabilities = dependence
            entries.append((f"Without the {region.label}", probabilities[index], region.mask))
        return [
            (label, probability, occlude_region(image, mask, self.models[index]))
            for label, probability, mask in entries
        ]

    def _render_overlay(self, index: int) -> str:
        result = self.results[index]
        alt_text = f"Where {result.model} looked for {result.get_label(self.name)}"
        return render_image_tag(draw_overlay(result, self.name), alt_text)

    def _render_difference(self, results: Sequence[Result], method: str) -> str:
        pixels = draw_overlay_difference(results[0], results[1], self.name)
        return render_image_tag(pixels, f"Difference between the {method} maps")

    def _render_legend(self, explanation: str = "") -> str:
        direction, comparative = ("against", "more") if self.options.against else ("for", "less")
        return f"""
<p class="hint legend">{render_heatmap_legend()} {self.options.title}: yellow marks the strongest
evidence {direction} <b>{escape(self.results[0].get_label(self.name))}</b>.
The {comparative} probable it is, the fainter the map.{explanation}</p>"""

    def _render_card(self, index: int, body: str, button: str = "") -> str:
        model, result, css_class = self.models[index], self.results[index], NETWORK_CLASSES[index]
        attribute = result.attributes[self.name]
        if peak_location := checks.describe_misplaced_peak(model, result, self.name):
            cause = "so this may be a guess from context"
            if self.options != CamOptions():  # Only plain Grad-CAM is measured against zones.
                cause = "which may be this method's or layer's doing. Compare with plain Grad-CAM"
            body += (
                '<p class="hint odd"><b class="warning">Odd place.</b> '
                f"The heat peaks {peak_location}, {cause}.</p>"
            )
        return f"""
<figure class="card overlay {css_class}">
  <figcaption><span class="card-title">
  <b class="key {css_class}">{escape(create_titles(self.models)[index].heading)}</b>
  <small class="model-name">{escape(result.model)}</small>{button}</span>
  <span class="answer">{escape(attribute.label)}: {render_prediction(attribute)}</span>
  <span class="meter"><i style="width:{attribute.probability:.1%}"></i>
  <u style="left:{attribute.threshold:.1%}"></u></span></figcaption>
  {body}
  <p class="hint"><span class="map-area" title="The share of the crop above half of the map's peak"
  >Map covers <b>{compute_active_area(result.heatmaps[self.name]):.0%}</b></span> ·
  Threshold: {escape(format_probability(attribute.threshold))}<br>{_render_reliability(attribute)}
  {_render_evidence_link(model, attribute)}</p>
  <p class="hint training">{escape(describe_heatmap_training(model.config))}</p>
</figure>"""


def _render_evidence_link(model: Model, attribute: Attribute) -> str:
    state = json.dumps({"model": model.name, "attribute": attribute.name, "rule": model.rule})
    return f'<button class="link" data-evidence="{escape(state)}">Can I trust this?</button>'


def _render_reliability(attribute: Attribute) -> str:
    scores = attribute.reliability
    if not attribute.calibrated:
        return '<b class="warning">Uncalibrated.</b> This is the network\'s own probability.'
    if attribute.untested:
        return (
            '<b class="warning">Untested.</b> It was learned from another network\'s labels, and '
            "too few of people's exist to score it."
        )
    if not scores or scores.balanced_accuracy is None:
        return "Its reliability on unseen people was not measured."
    warning = '<b class="warning">Near chance.</b> ' if scores.near_chance else ""
    precision_text = ""
    if attribute.present and attribute.precision is not None:
        percentage = escape(format_probability(attribute.precision))
        precision_text = f"Such a finding is right <b>{percentage}</b> of the time. "
    return (
        f"{warning}{precision_text}Balanced accuracy on unseen people: "
        f"<b>{scores.balanced_accuracy:.0%}</b> (guessing: 50%)"
    )
