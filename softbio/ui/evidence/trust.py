"""The Evidence tab's reliability panel, for any model and attribute in the registry."""

import gradio as gr
import numpy as np

from softbio.errors import ModelError
from softbio.inference.model import Model
from softbio.inference.predictions import format_probability
from softbio.known_attributes import find_name
from softbio.reporting.evidence import trust
from softbio.reporting.evidence.records import AttributeCurves, Curves, Histogram
from softbio.ui.actions import Action
from softbio.ui.controls import ComponentValues, create_html_block, find_nearest_step
from softbio.ui.evidence import layout, plots
from softbio.ui.evidence.state import EvidenceState
from softbio.ui.markup import format_group, render_notices
from softbio.ui.registry import ModelRegistry

_PERCENTS = range(100)


class TrustPanel:
    """Grades one attribute. For a shipped model, also plots threshold and calibration curves."""

    def __init__(self, registry: ModelRegistry, curves: Curves | None) -> None:
        self.registry, self.curves = registry, curves.attribute_models if curves else {}
        models = [*registry.list_names("body"), *registry.list_names("face")]
        with gr.Row():
            with gr.Column(scale=5, min_width=290):
                with gr.Row():
                    model = gr.Dropdown(
                        models,
                        value=registry.get_default_pair("body")[-1],
                        label="Network",
                        filterable=False,
                        min_width=220,
                    )
                    attribute = gr.Dropdown(label="Attribute to check", min_width=220)
                self.sentence = create_html_block("trust-sentence")
            with gr.Column(scale=6, min_width=290):
                self.chart = layout.add_plot("trust")
        self.caption = create_html_block("trust-caption")
        with layout.create_accordion("Move the threshold") as self.threshold_accordion, gr.Row():
            with gr.Column(min_width=270):
                threshold = gr.Slider(0, 99, 50, step=1, label="Threshold in percent", buttons=[])
                self.rates = gr.Markdown(elem_id="evidence-rates")
                self.thresholds = layout.add_plot("thresholds")
                layout.add_caption("", "Threshold, precision, recall, false-positive rate")
            with gr.Column(min_width=270):
                self.reliability = layout.add_plot("reliability")
                layout.add_caption(
                    "Does 80% mean 80%? On the dotted line it does. These are all of the "
                    "network's attributes together.",
                    "Calibrated",
                )
        self.controls = {"model": model, "attribute": attribute, "threshold": threshold}
        self.outputs = [self.sentence, self.chart, self.caption, self.threshold_accordion]
        self.outputs += [self.rates, self.thresholds, self.reliability]

    def list_choices(self, model: object) -> list[tuple[str, str]]:
        """Return (label, name) for each attribute of ``model``, except subjective judgements."""
        specs = config.specs if (config := self.registry.configs.get(str(model))) else {}
        names = [name for name, spec in specs.items() if not spec.judgement]
        names.sort(key=lambda name: not specs[name].shown_by_default)
        return [(f"{specs[name].label}  ·  {format_group(specs[name])}", name) for name in names]

    def list_missing_choices(self, state: EvidenceState) -> list[tuple[str, str]]:
        """Return the choice for an attribute that the user selected and only other models have."""
        name, configs = state["attribute"] or "", self.registry.configs
        owners = [
            model
            for model, config in configs.items()
            if name in config.specs and not config.specs[name].judgement
        ]
        if not (state.get("is_attribute_selected") and owners) or state["model"] in owners:
            return []
        return [(configs[owners[0]].specs[name].label, name)]

    def render(self, action: Action[EvidenceState]) -> ComponentValues:
        state = action.state
        if state["rule"] not in self.registry.list_threshold_rules():
            state["rule"] = ""
        try:
            model = self.registry.get_model(state["model"], state["rule"])
        except ModelError as error:
            return self.render_error(str(error))
        if not (names := [name for _, name in self.list_choices(model.name)]):
            return self._clear_outputs()
        name = state["attribute"] if state["attribute"] in names else None
        if choices := self.list_missing_choices(state):  # The model may use another name for it.
            name = find_name(choices[0][0], {key: model.config.specs[key].label for key in names})
        if choices and not name:
            text = (
                f"{model.name} was not taught “{choices[0][0]}”. Pick another network or attribute."
            )
            return self._clear_outputs() | {self.sentence: layout.render_sentence(text)}
        name = state["attribute"] = name or names[0]
        config = model.config
        threshold = config.calibration.thresholds[model.rule][config.attributes.index(name)]
        percent = 100 * threshold if state["threshold"] is None else state["threshold"]
        percent = state["threshold"] = find_nearest_step(percent, _PERCENTS)
        values = self._clear_outputs() | self._render_grade(model, name, threshold)
        if (curves := self.curves.get(model.name)) and name in curves.histograms:
            values |= self._render_curves(curves, curves.histograms[name], percent)
        return values

    def render_error(self, message: str) -> ComponentValues:
        return self._clear_outputs() | {self.sentence: render_notices([message])}

    def _clear_outputs(self) -> ComponentValues:
        hidden = {
            component: gr.update(visible=False)
            for component in (self.chart, self.threshold_accordion)
        }
        return hidden | {self.sentence: "", self.caption: ""}

    def _render_grade(self, model: Model, name: str, threshold: float) -> ComponentValues:
        scores = model.report.reliability(model.rule).get(name) if model.report else None
        text = trust.describe_reliability(model.name, model.config.specs[name].label, scores)
        values: ComponentValues = {self.sentence: layout.render_sentence(text)}
        if not scores or trust.get_grade(scores) == trust.UNKNOWN:
            return values | {self.caption: layout.render_caption("", text)}
        caption = (
            f"On its own test pictures, at a threshold of {format_probability(threshold)}. "
            "Photos unlike those can fare worse."
        )
        return values | {
            self.chart: gr.update(value=plots.plot_prediction_rates(scores), visible=True),
            self.caption: layout.render_caption(caption, text),
        }

    def _render_curves(
        self, curves: AttributeCurves, histogram: Histogram, percent: int
    ) -> ComponentValues:
        rates = {
            name: values[percent]
            for name, values in plots.compute_threshold_rates(histogram).items()
        }
        rate_texts = (
            f"{name}: **{rate:.0%}**" if np.isfinite(rate) else f"{name}: none"
            for name, rate in rates.items()
        )
        return {
            self.threshold_accordion: gr.update(visible=True),
            self.rates: " · ".join(rate_texts),
            self.thresholds: plots.plot_threshold_rates(histogram, percent),
            self.reliability: plots.plot_reliability(curves.reliability),
        }
