"""The Evidence tab: question cards, each with a one-sentence conclusion and a chart."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, override

import gradio as gr
import plotly.graph_objects as go

from softbio.errors import SoftbioError
from softbio.models.catalog import AGE_MODEL
from softbio.reporting.evidence import ablation_and_folds, depth, distance, groups, replication
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.section import Conclusion
from softbio.ui.actions import Action, ActionTab, AppContext
from softbio.ui.controls import ComponentValues, create_html_block
from softbio.ui.evidence import layout, plots, study_plots
from softbio.ui.evidence.state import EvidenceState
from softbio.ui.evidence.trust import TrustPanel
from softbio.ui.markup import render_notices

_CAPTIONS = {
    "depth": "A line that crosses zero is no clear gain. Its thick part allows for the choice of "
    "test people, and the rest for seed luck.",
    "heatmaps": "The further right, the more the hidden pixels mattered, so Grad-CAM should lead.",
    "distance": "The age model, on UTKFace. Guessing gets 50% of genders right.",
    "depth-distance": "Lines allow for the choice of test people, but not for seed luck. Below, "
    "one that crosses zero is no clear gain for the deeper network.",
    "papers": "Most of PETA's test pictures show someone from training, so the orange bars say "
    "more about your own photos. Shipped is the ResNet50 on this page.",
}
_TRUST_KEYS = ("model", "rule", "attribute", "threshold")


def build_tab(tab: gr.Tab, app_context: AppContext, evidence_directory: Path | None) -> None:
    try:
        evidence = Evidence.from_directory(evidence_directory)
    except SoftbioError as error:
        if evidence_directory:
            raise
        create_html_block("evidence-message", render_notices([str(error)]))
        return
    _EvidenceTab(app_context).build(evidence)


class _EvidenceTab(ActionTab[EvidenceState]):
    name = "evidence"
    has_link = True
    link_parameters: ClassVar = {"rule": "rule"}
    resets: ClassVar = {"model": {"threshold": None, "rule": ""}, "attribute": {"threshold": None}}

    def build(self, evidence: Evidence) -> None:
        self.evidence, conclusions = evidence, evidence.conclusions
        #: Section title -> ablation record.
        self.ablations = {
            ablation_and_folds.build_ablation_section(record).title: record
            for record in evidence.ablations
        }
        self.controls: dict[str, Any] = {}
        #: Output component -> (render function, state keys passed as its arguments).
        self.renderers: dict[Any, tuple[Callable[..., object], tuple[str, ...]]] = {}
        with self.create_column():
            with layout.create_question_card("trust", trust_conclusion := conclusions.pop("trust")):
                self.trust = TrustPanel(self.registry, evidence.curves)
                self._add_details(trust_conclusion)
            with gr.Row(elem_id="questions"):
                for key, conclusion in conclusions.items():
                    with layout.create_question_card(key, conclusion):
                        if key == "groups":
                            self._add_groups()
                        else:
                            self._add_conclusion(key, conclusion)
                        self._add_details(conclusion)
                        if key == "depth":
                            self._add_depth_by_attribute()
            self.connect_controls(
                self.controls | self.trust.controls,
                [*self.renderers, *self.trust.outputs],
                {"rule": "", "threshold": None},
            )

    @override
    def render(self, action: Action[EvidenceState]) -> ComponentValues:
        state: Mapping[str, Any] = action.state
        previous_state = action.rendered_state

        def has_changed(keys: tuple[str, ...]) -> bool:
            return previous_state is None or any(state[key] != previous_state[key] for key in keys)

        values = self.trust.render(action) if has_changed(_TRUST_KEYS) else {}
        action.controls["attribute"] = {
            "choices": self.trust.list_missing_choices(action.state)
            + self.trust.list_choices(state["model"])
        }
        action.rendered_state = state
        return values | {
            output: draw(*(state[key] for key in keys))
            for output, (draw, keys) in self.renderers.items()
            if has_changed(keys)
        }

    def render_error(self, action: Action[EvidenceState], message: str) -> ComponentValues:
        return dict.fromkeys(self.renderers) | self.trust.render_error(message)

    def _add_chart(self, name: str, draw: Callable[..., go.Figure], *keys: str) -> None:
        """Add a chart that calls ``draw`` with the state values of ``keys`` when one changes."""
        self.renderers[layout.add_plot(name)] = draw if keys else cache(draw), keys

    def _add_conclusion(self, key: str, conclusion: Conclusion) -> None:
        evidence = self.evidence
        charts: dict[str, Callable[[], go.Figure]] = {
            "depth": lambda: study_plots.plot_depth_gains(evidence.families, evidence.seeds),
            "heatmaps": lambda: study_plots.plot_deletion(evidence.families),
            "distance": lambda: plots.plot_distance_scores(
                distance.get_scores_by_distance(evidence.reports[AGE_MODEL][1], evidence.curves)
            ),
            "papers": lambda: study_plots.plot_replication(
                replication.collect_peta_scores(evidence.reports, evidence.replications)[
                    replication.HEADLINE_BACKBONE
                ]
            ),
        }
        if record := evidence.depth_distance:
            charts["depth-distance"] = partial(study_plots.plot_depth_distance, record)
        create_html_block(f"{key}-sentence", layout.render_sentence(conclusion.sentence))
        self._add_chart(key, charts[key])
        caption = _CAPTIONS[key]
        if key in ("depth", "heatmaps"):
            caption += " " + depth.summarise_families(evidence.families)
        layout.add_caption(caption, conclusion.sentence, "" if key == "distance" else "ResNet18")

    def _add_details(self, conclusion: Conclusion) -> None:
        for section in conclusion.sections:
            with layout.create_accordion(section.title):
                if record := self.ablations.get(section.title):
                    self._add_chart(
                        f"ablation-{record.recipe}", partial(study_plots.plot_ablation, record)
                    )
                    layout.add_caption(
                        "Each variant's change from the baseline: blue is better, orange worse, "
                        "and grey within the noise of seed luck."
                    )
                layout.add_section_text(section)

    def _add_depth_by_attribute(self) -> None:
        families = self.evidence.families
        common_measures = [
            measure
            for measure in depth.MEASURES
            if all(measure in family.measures for family in families.values())
        ]
        with layout.create_accordion("Attribute by attribute"):
            with gr.Row():
                self.controls["family"] = gr.Dropdown(
                    list(families), label="Networks", filterable=False
                )
                self.controls["measure"] = gr.Dropdown(
                    [(depth.MEASURES[key], key) for key in common_measures],
                    label="Measure",
                    filterable=False,
                )
            self._add_chart(
                "attributes",
                lambda family, measure: study_plots.plot_depth_by_attribute(
                    families[family], measure
                ),
                "family",
                "measure",
            )
            layout.add_caption(
                "In percent. Lines allow for the choice of test people, but not for seed luck.",
                *depth.MEASURES.values(),
            )

    def _add_groups(self) -> None:
        report, curves = self.evidence.reports[AGE_MODEL][1], self.evidence.curves
        curves_by_model = curves.attribute_models.items() if curves else ()
        by_model = {
            name: model_curves.by_group
            for name, model_curves in curves_by_model
            if len(model_curves.by_group) > 1
        }

        def describe_groups(name: str) -> str:
            if name in by_model:
                return groups.summarise_attribute_errors(name, by_model[name])
            return groups.summarise_age_errors(report)

        def plot_groups(name: str) -> go.Figure:
            if name in by_model:
                return plots.plot_attribute_groups(by_model[name])
            return plots.plot_age_groups(groups.get_age_group_scores(report))

        def render_caption(name: str) -> str:
            source_note = "Groups are the data's own labels, and differ in clothes and cameras too."
            if name not in by_model:
                source_note = "Groups are UTKFace's own labels. No model predicts the last five."
            return layout.render_caption(source_note, describe_groups(name))

        self.controls["errors_of"] = gr.Dropdown(
            [AGE_MODEL, *by_model], label="Errors of", filterable=False, container=False
        )
        keys = ("errors_of",)
        self.renderers[create_html_block("groups-sentence")] = (
            lambda name: layout.render_sentence(describe_groups(name)),
            keys,
        )
        self._add_chart("groups", plot_groups, *keys)
        self.renderers[create_html_block("groups-caption")] = render_caption, keys
