"""Render the Compare tab's state."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast, override

import gradio as gr

from softbio.errors import SoftbioError
from softbio.explain.methods import POSITIVE_ONLY_METHODS, CamOptions
from softbio.imaging.encode import to_data_url
from softbio.ui import downloads
from softbio.ui.actions import Action, AppContext, State
from softbio.ui.compare import brush, panels
from softbio.ui.compare.layout import CompareLayout
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.occlusion_export import export_tests
from softbio.ui.compare.overlay_panel import OverlayPanel
from softbio.ui.compare.plots import plot_probabilities
from softbio.ui.compare.stage_grid import render_stage_grid
from softbio.ui.compare.state import MODEL_KEYS, PAIR_POSITIONS, CompareState
from softbio.ui.compare.view import AnalysisOptions, CompareView, create_view
from softbio.ui.controls import DETECTION_PROGRESS_TEXT, ComponentValues
from softbio.ui.markup import list_attribute_choices, render_notices
from softbio.ui.sessions import Session

type CompareAction = Action[CompareState]


@dataclass
class _Cache:
    """A session's analysed image and its displayed heatmaps."""

    view: CompareView
    panel: OverlayPanel | None = None


def build_tab(app_context: AppContext) -> None:
    _CompareTab(app_context).build_tab()


class _CompareTab(CompareLayout):
    resets: ClassVar = {
        "picture": {
            "person": 0,
            "box": None,
            "framing": "auto",
            "attribute": None,
            "side": None,
            "paint": None,
            "only_differences": False,
        },
        "framing": {"person": 0, "person_box": None, "box": None, "attribute": None, "side": None},
        "person": {"side_must_show": True},
        "side": {"side_must_show": False},
        **{
            f"{subject_type}_{position}": {
                "side": subject_type,
                f"{subject_type}_last_changed": position,
            }
            for subject_type in MODEL_KEYS
            for position in PAIR_POSITIONS
        },
    }

    def build_tab(self) -> None:
        with self.create_column():
            self.build_layout()
            keys = "side attribute against method layer framing rule download"
            controls = {key: getattr(self, key) for key in keys.split()} | self.model_dropdowns
            html_blocks = [self.scene, self.message, self.description, *self._list_result_blocks()]
            state_overrides: State = {
                "picture": next(iter(self.example_paths)),
                "person": 0,
                "download": False,
                "paint": None,
                "only_differences": False,
            }
            state = {key: control.value for key, control in controls.items()} | state_overrides
            action, values = self._render_opening_example(cast("CompareState", state))
            state_overrides["picture"] = action.state["picture"]
            for block in html_blocks:
                block.value = values[block]
            self.attribute.choices = action.controls["attribute"]["choices"]
            self.attribute.value = action.state["attribute"]

            self.connect_controls(
                controls,
                [*html_blocks, self.results_row, self.chart],
                state_overrides,
                self.overlays,
            )
        self.bind_event(self.download.click, "{download: true}")

    def _render_opening_example(self, state: CompareState) -> tuple[CompareAction, ComponentValues]:
        """Render, with all measurements, the example and attribute of ``_select_opening_state``."""
        state, session = self._select_opening_state(state), Session()
        while True:
            values = self.render(action := Action(0, state, session, is_follow_up=True))
            if not action.needs_follow_up:
                return action, values

    def _select_opening_state(self, state: CompareState) -> CompareState:
        """Select the first example crop on which the models differ, and its top attribute.

        Without one, return ``state``. Other examples are skipped, since they need the detector.
        """
        for label, path in self.example_paths.items():
            if not self.is_known_crop(path):
                continue
            candidate = state.copy()
            candidate["picture"] = label
            try:
                view = self._analyze_image(Action(0, candidate, Session())).view
                candidate["attribute"] = view.get_measurements("body").select_opening_attribute()
            except SoftbioError:  # ``render`` reports it.
                break
            if candidate["attribute"]:
                return candidate
        return state

    @override
    def render(self, action: CompareAction) -> ComponentValues:
        state = action.state
        messages = self.registry.load_errors if action.number <= 1 else []
        self._resolve_options(action)
        scene = ""
        try:
            cache = self._analyze_image(action)
            view = self._select_person(cache.view, state)
            scene = panels.render_scene(view)
            messages = [*messages, *view.subject.notes]
            measurements = view.get_measurements(str(state["side"]))
        except SoftbioError as error:
            return self._clear_results(action) | {
                self.scene: scene,
                self.description: panels.render_person_buttons(view) if scene else "",
                self.message: render_notices([*messages, str(error)]),
            }

        comparison = measurements.comparison
        names = comparison.list_visible()
        if (name := state["attribute"]) is None or name not in names:
            name = state["attribute"] = comparison.select_default_attribute()
        attribute_choices = list_attribute_choices(comparison, names)
        action.controls["attribute"] = {"choices": attribute_choices, "interactive": True}
        action.controls["download"] = {"interactive": True}
        try:
            panel = self._get_overlay_panel(action, cache, measurements)
        except SoftbioError as error:
            messages = [*messages, f"{error} Grad-CAM is shown instead."]
            defaults = CamOptions()
            state.update({"method": defaults.method, "layer": defaults.layer, "against": False})
            self._resolve_options(action)
            panel = self._get_overlay_panel(action, cache, measurements)
        if action.is_follow_up and not measurements.is_complete(name, panel.options):
            self._run_next_measurement(action, measurements, panel)
        stem = self.format_file_stem(state, len(view.people), name)
        if file_format := downloads.parse_format(state["download"], "tests"):
            while (name, panel.options) not in measurements.contexts:
                self._run_next_measurement(action, measurements, panel)
            strokes = brush.parse_strokes(state["paint"], comparison.results[0].crop)
            figure, rows = export_tests(panel, measurements, strokes)
            action.file = downloads.create_download(f"{stem}-tests.{file_format}", figure, rows)
        elif state["download"]:
            href = to_data_url(panel.draw_figure(measurements).to_image(), "png")
            action.file = {"href": href, "download": f"{stem}.png"}
        action.needs_follow_up = not measurements.is_complete(name, panel.options)
        # A follow-up retains the messages of the action that requested it.
        values: ComponentValues = {}
        if not (action.is_follow_up and action.rendered_state):
            values[self.message] = render_notices(messages)
        return values | self._render_changed_blocks(action, view, scene, measurements, panel)

    def _run_next_measurement(
        self, action: CompareAction, measurements: Measurements, panel: OverlayPanel
    ) -> None:
        with (
            action.acquire_slot(measurements.lock),
            action.acquire_slot(self.app_context.measurement_semaphore),
        ):
            measurements.run_next_step(
                panel.name, panel.options, panel.results, lambda _: action.raise_if_superseded()
            )

    def _render_changed_blocks(
        self,
        action: CompareAction,
        view: CompareView,
        scene: str,
        measurements: Measurements,
        panel: OverlayPanel,
    ) -> ComponentValues:
        """Render each group of blocks whose key differs from that in ``action.rendered_state``."""
        state, comparison, models = action.state, measurements.comparison, measurements.models
        strokes = brush.parse_strokes(state["paint"], comparison.results[0].crop)
        view_key = repr((state["picture"], view.options, view.person_index, state["side"]))
        has_context = (panel.name, panel.options) in measurements.contexts
        completed_steps = measurements.has_occlusion, has_context
        has_stages = panel.name in measurements.stage_cams
        keys = {
            "view": view_key,
            "panel": repr((view_key, panel.name, panel.options, completed_steps)),
            "stages": repr((view_key, panel.name, panel.options.against, has_stages)),
            "brush": repr((view_key, panel.name, hash(repr(state["paint"])))),
        }
        previous_keys = action.rendered_state if isinstance(action.rendered_state, dict) else {}
        action.rendered_state = keys
        values: ComponentValues = {
            self.findings: panels.render_findings(
                measurements, panel.name, bool(state["only_differences"])
            ),
            self.sentence: panels.render_sentence(measurements, panel.name),
        }
        if previous_keys.get("panel") != keys["panel"]:
            swap_button = panels.render_swap_button(self.registry, [model.name for model in models])
            values[self.overlays] = panel.render_with_measurements(measurements, swap_button)
            values[self.difference_maps] = panel.render_difference_maps(measurements)
        if previous_keys.get("stages") != keys["stages"]:
            values[self.stages] = render_stage_grid(measurements, panel.name, panel.options.against)
        if previous_keys.get("brush") != keys["brush"]:
            values[self.brush_results] = brush.render_painted_predictions(
                comparison, models, panel.name, strokes
            )
        if previous_keys.get("view") != keys["view"]:
            values |= {
                self.scene: scene,
                self.description: panels.render_person_buttons(view)
                + panels.render_description(view, comparison),
                self.brush_canvas: brush.render_canvas(comparison.results[0]),
                self.results_row: gr.update(visible=True),
                self.chart_title: panels.render_chart_title(comparison),
                self.chart: plot_probabilities(
                    comparison, self.format_file_stem(state, len(view.people), "attributes")
                ),
                self.details: panels.render_details(comparison, models),
            }
        return values

    def render_error(self, action: CompareAction, message: str) -> ComponentValues:
        blocks = {self.scene: "", self.description: "", self.message: render_notices([message])}
        return self._clear_results(action) | blocks

    def _resolve_options(self, action: CompareAction) -> None:
        """Resolve conflicts in ``action.state`` in favour of the option that was selected last."""
        state = action.state
        for subject_type, (selected, other) in MODEL_KEYS.items():
            if state.get(f"{subject_type}_last_changed") == PAIR_POSITIONS[1]:
                selected, other = other, selected
            state[other] = self.registry.select_compatible_model(state[selected], state[other])
        supports_against = state["method"] not in POSITIVE_ONLY_METHODS
        state["against"] = supports_against and bool(state["against"])
        action.controls["against"] = {"interactive": supports_against}

    def _analyze_image(self, action: CompareAction) -> _Cache:
        state, cache = action.state, action.session.cache
        path = self.resolve_image_path(state["picture"])
        model_pairs = {
            subject_type: [state[key] for key in keys] for subject_type, keys in MODEL_KEYS.items()
        }
        framing = state["framing"]
        if framing == "auto" and self.is_known_crop(path):
            framing = "crop"
        options = AnalysisOptions(model_pairs, state["rule"], framing, state.get("box"))
        if cache and (cache.view.path, cache.view.options) == (path, options):
            return cache

        def compute_view() -> CompareView:
            with action.acquire_slot(self.app_context.analysis_semaphore):
                on_progress = action.create_progress_callback(DETECTION_PROGRESS_TEXT)
                return create_view(path, options, self.registry, on_progress)

        view = self.compute_shared(action, path, options, compute_view)
        self.app_context.sessions.set_cache(action.session, cache := _Cache(view), view.nbytes)
        return cache

    def _select_person(self, view: CompareView, state: CompareState) -> CompareView:
        boxes = [subject.box for subject in view.subjects]
        view = replace(view, person_index=self.select_person(state, boxes))
        if state.get("side_must_show") and view.people and not view.subject.has_detailed_face:
            state["side"] = "body"
        elif state["side"] not in MODEL_KEYS:
            state["side"] = view.get_default_subject_type()
        state["side_must_show"] = False
        return view

    def _clear_results(self, action: CompareAction) -> ComponentValues:
        """Reset the controls in ``action``, and return output values that clear all results."""
        action.rendered_state, action.state["attribute"] = None, None
        action.controls["attribute"] = {"choices": [], "interactive": False}
        action.controls["download"] = {"interactive": False}
        action.controls["side"] = {"value": action.state["side"] or "body"}
        return dict.fromkeys(self._list_result_blocks(), "") | {
            self.results_row: gr.update(visible=False),
            self.chart: None,
        }

    def _list_result_blocks(self) -> list[gr.HTML]:
        return [
            self.findings,
            self.sentence,
            self.overlays,
            self.brush_canvas,
            self.brush_results,
            self.chart_title,
            self.stages,
            self.difference_maps,
            self.details,
        ]

    def _get_overlay_panel(
        self, action: CompareAction, cache: _Cache, measurements: Measurements
    ) -> OverlayPanel:
        """Return ``cache.panel``, recomputed if the results, attribute or CAM options changed."""
        state, panel = action.state, cache.panel
        options = CamOptions(state["method"], state["layer"], state["against"])
        cache_key = list(measurements.comparison.results), str(state["attribute"]), options
        if not panel or (panel.source_results, panel.name, panel.options) != cache_key:
            on_progress = action.create_progress_callback(options.method)
            compute_panel = partial(
                OverlayPanel.compute_heatmaps, measurements.models, *cache_key, on_progress
            )
            if options.title == CamOptions().title:  # The prediction has computed these maps.
                panel = compute_panel()
            else:
                shared_key = cache.view.options, state["person"], state["side"], cache_key[1:]
                panel = self.compute_shared(action, cache.view.path, shared_key, compute_panel)
            cache.panel = panel
        return panel
