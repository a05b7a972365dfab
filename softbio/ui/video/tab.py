"""The Video tab: tracks each person through a clip."""

from functools import partial
from html import escape
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict, override

import gradio as gr

from softbio.detection.face_hiding import MISSED_FACES_NOTE
from softbio.errors import VideoError
from softbio.explain.annotated_clip import predict_tracks
from softbio.explain.comparison import Comparison
from softbio.explain.methods import CamOptions
from softbio.imaging.video import Clip
from softbio.inference.model import Model
from softbio.inference.tracks import Track, Tracks
from softbio.resources import get_bundled_path
from softbio.ui.actions import Action, AppContext
from softbio.ui.compare.overlay_panel import OverlayPanel
from softbio.ui.controls import ComponentValues, create_html_block, parse_index
from softbio.ui.downloads import add_chart, format_file_stem
from softbio.ui.job_runner import ProgressCallback
from softbio.ui.job_tab import JobTab
from softbio.ui.markup import list_attribute_choices, render_notices
from softbio.ui.video import job, panels

_EXAMPLE = "example"
_EXAMPLE_HINT = (
    f'<p class="hint">MP4, MOV, WebM, MKV, AVI, TS or GIF, up to {job.LIMITS}. People are '
    "followed by position alone. "
    f'<button data-pick="{_EXAMPLE}" class="link">Open the example</button></p>'
)
_INTRODUCTION = (
    '<p class="sentence">Add a clip, or open the example. Everyone in it is followed and '
    "described, and you can download the results.</p>"
)
_INITIAL_VIEW = {
    "is_cancelled": False,
    "person": 0,
    "attribute": None,
    "moment": None,
    "annotate": None,
}


class VideoState(TypedDict):
    #: ``_EXAMPLE``, or an upload: ``{"path": path}`` or ``{"failed": file_name}``.
    clip: str | dict[str, str] | None
    first: str | None
    second: str | None
    #: The key of the model that was selected last.
    last_changed: NotRequired[str]
    is_cancelled: bool
    #: The index of the selected track.
    person: int | str
    #: An attribute or moment of None is selected automatically.
    attribute: str | None
    #: In seconds.
    moment: float | None
    #: The layout of the annotated clip's panels, "row" or "column". None requests no such clip.
    annotate: str | None
    hide_faces: bool


def build_tab(app_context: AppContext) -> None:
    _VideoTab(app_context).build()


class _VideoTab(JobTab[VideoState]):
    name = "video"
    resets: ClassVar = {
        "clip": _INITIAL_VIEW,
        "first": {**_INITIAL_VIEW, "last_changed": "first"},
        "second": {**_INITIAL_VIEW, "last_changed": "second"},
        "person": {"moment": None},
        "attribute": {"annotate": None},
        "hide_faces": {"annotate": None},
        "annotate": {"is_cancelled": False},
        "is_cancelled": {"annotate": None},
    }

    def build(self) -> None:
        #: The example clip's tracks by model names, shared by all sessions.
        self._example_tracks: dict[object, Tracks] = {}
        with self.create_column():
            with gr.Row():
                with gr.Column(scale=3, min_width=290, elem_classes="side"):
                    gr.File(
                        label="A clip",
                        height=120,
                        elem_id="video-upload",
                        elem_classes="clip",
                        interactive=True,
                    )
                    self.create_picker("video-example", "clip", _EXAMPLE_HINT)
                    with gr.Accordion("Options", open=False, elem_classes="options"):
                        controls: dict[str, Any] = {
                            key: gr.Dropdown(
                                self.registry.list_names("body"),
                                value=name,
                                label=f"{key.title()} network of the clip",
                                filterable=False,
                            )
                            for key, name in zip(
                                ("first", "second"),
                                self.registry.get_default_pair("body"),
                                strict=True,
                            )
                        }
                with gr.Column(scale=11, min_width=290, elem_classes="side"):
                    self.message = create_html_block("video-message", _INTRODUCTION)
                    with gr.Row():
                        with gr.Column(scale=6, min_width=290):
                            self.source = create_html_block("video-source")
                        with gr.Column(scale=5, min_width=290):
                            self.people = self.create_picker("video-people", "person")
                    with gr.Column(elem_id="video-details"):
                        self._build_details(controls)
            self.html_blocks = [self.source, self.people, self.pooled, self.overlays]
            self.html_blocks += [self.player, self.age]
            outputs = [self.message, *self.html_blocks, self.chart, self.age_chart]
            self.connect_controls(controls, outputs, {"clip": None, **_INITIAL_VIEW})
        self.bind_event(self.draw_button.click, "{annotate: innerWidth > 720 ? 'row' : 'column'}")

    def _build_details(self, controls: dict[str, Any]) -> None:
        self.pooled = create_html_block("video-pooled")
        with gr.Row(elem_id="video-pickers"):
            controls["attribute"] = gr.Dropdown(label="Attribute to follow", min_width=260, scale=2)
            controls["moment"] = gr.Slider(
                0, job.MAX_SECONDS, 0, step=0.1, label="Moment in seconds", buttons=[], scale=3
            )
        self.chart = add_chart("video-chart")
        self.overlays = create_html_block("video-overlays")
        controls["hide_faces"] = gr.Checkbox(
            label="Hide faces in the clip with heat", info=MISSED_FACES_NOTE
        )
        self.draw_button = gr.Button("Play the clip with this attribute's heat", size="md")
        self.player = create_html_block("video-player")
        self.age = create_html_block("video-age")
        self.age_chart = add_chart("video-ages")

    @override
    def render_results(self, action: Action[VideoState]) -> ComponentValues:
        state = action.state
        if state.get("last_changed") == "second":
            state["first"] = self.registry.select_compatible_model(state["second"], state["first"])
        else:
            state["second"] = self.registry.select_compatible_model(state["first"], state["second"])
        if not state["clip"]:
            return self._clear_outputs(action, _INTRODUCTION)
        path = self._resolve_clip_path(state["clip"])
        pair = list(map(self.registry.get_model, (state["first"], state["second"])))
        age_models = map(self.registry.get_model, self.registry.list_age_models()[:1])
        models = list(dict.fromkeys([*pair, *age_models]))
        key = path, *(model.name for model in models)

        def track_people(output_directory: Path, on_progress: ProgressCallback) -> job.TrackedClip:
            cached_tracks = self._example_tracks.get(key)
            result = job.track_people(path, models, output_directory, on_progress, cached_tracks)
            if state["clip"] == _EXAMPLE:
                self._example_tracks[key] = result.tracks
            return result

        description = f"Following the people in {path.name}"
        if result := self.run_job(action, "tracks", key, description, track_people):
            return self._render_tracks(action, result, pair)
        if state["is_cancelled"]:
            raise VideoError("Cancelled. Upload a clip, or open the example.")
        return self._clear_outputs(action, f'<p class="sentence">{escape(description)}…</p>')

    @override
    def render_error(self, action: Action[VideoState], message: str) -> ComponentValues:
        return self._clear_outputs(action, render_notices([message]))

    def _clear_outputs(self, action: Action[VideoState], message_html: str) -> ComponentValues:
        action.rendered_state = None
        charts = dict.fromkeys((self.chart, self.age_chart))
        return dict.fromkeys(self.html_blocks, "") | charts | {self.message: message_html}

    def _resolve_clip_path(self, source: str | dict[str, str]) -> Path:
        if source == _EXAMPLE:
            return get_bundled_path("assets") / "corridor.mp4"
        return self.resolve_upload(source, "clip")

    def _render_tracks(
        self, action: Action[VideoState], result: job.TrackedClip, pair: list[Model]
    ) -> ComponentValues:
        state, clip, tracks = action.state, result.clip, result.tracks
        if not tracks:
            raise VideoError(" ".join([f"Nobody was found in {clip.path.name!r}.", *tracks.notes]))
        person = state["person"] = parse_index(state["person"], len(tracks))
        track = tracks.tracks[person]
        comparison = Comparison([track.results[model.name] for model in pair])
        names = comparison.list_visible() or comparison.names
        name = state["attribute"] = (
            state["attribute"]
            if state["attribute"] is not None and state["attribute"] in names
            else comparison.select_default_attribute()
        )
        requested_time = (
            state["moment"]
            if isinstance(state["moment"], int | float)
            else track.timelines[pair[0].name].best_time
        )
        timestamp = min(max(requested_time, track.start), track.end)
        state["moment"] = round(timestamp, 1)
        action.controls |= {
            "attribute": {"choices": list_attribute_choices(comparison, names)},
            "moment": {
                "minimum": round(track.start, 1),
                "maximum": max(round(track.end, 1), round(track.start, 1) + 0.1),
            },
        }
        stem = format_file_stem(clip.path.stem, f"person{person + 1}")
        values: ComponentValues = {
            self.message: render_notices(tracks.notes),
            self.pooled: panels.render_pooled_predictions(person + 1, track, comparison, name),
            self.chart: panels.plot_timeline(track, comparison, name, timestamp, stem),
            self.overlays: _render_overlays(clip, track, timestamp, pair, name),
            self.people: panels.render_track_table(result, pair, person, name),
        }
        # A video element is replaced only if its file changes, so that it keeps playing.
        player = self._render_player(action, result, pair, name)
        keys = [str(result.preview_path), player, repr((result.preview_path, person))]
        previous_keys, action.rendered_state = action.rendered_state or [None] * 3, keys
        if previous_keys[0] != keys[0]:
            values[self.source] = panels.render_source(result)
        if previous_keys[1] != keys[1]:
            values[self.player] = player
        if previous_keys[2] != keys[2]:
            age_model = next((model for model, pooled in track.results.items() if pooled.age), None)
            values |= {
                self.age: panels.render_age_summary(track, age_model),
                self.age_chart: age_model
                and panels.plot_age_by_face_height(track, age_model, stem),
            }
        return values

    def _render_player(
        self, action: Action[VideoState], result: job.TrackedClip, pair: list[Model], name: str
    ) -> str:
        if not (layout := action.state["annotate"]):
            return ""
        hide_faces = action.state["hide_faces"]
        output = self.run_job(
            action,
            "annotation",
            (result.preview_path, name, layout, hide_faces),
            "Drawing the heat on the clip",
            partial(job.annotate_clip, result, pair, name, layout == "column", hide_faces),
        )
        return panels.render_annotated_player(output.path) if output else ""


def _render_overlays(
    clip: Clip, track: Track, timestamp: float, pair: list[Model], name: str
) -> str:
    frame = clip.read_frame_at(timestamp)
    (results_by_model,) = predict_tracks(frame, [track], dict.fromkeys(pair, name))
    results = [results_by_model[model.name] for model in pair]
    if hidden_reason := results[0].attributes[name].hidden:
        return f'<p class="hint">At {frame.time:.1f} s: {hidden_reason}.</p>'
    return OverlayPanel(pair, results, name, CamOptions()).render_html()
