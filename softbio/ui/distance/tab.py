"""The Distance tab: its layout, and the rendering of its state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired, override

import gradio as gr

from softbio.attributes import Part
from softbio.detection.detr import is_detector_cached
from softbio.detection.subjects import SearchOptions
from softbio.errors import PictureError, SoftbioError
from softbio.explain.comparison import Comparison
from softbio.explain.distance_figure import draw_sweeps
from softbio.explain.distance_sweep import (
    BODY_DISTANCES_M,
    DENSE_FACE_DISTANCES_M,
    AnySweep,
    DistanceSweep,
    find_people,
    iter_sweep_rows,
    select_faces,
)
from softbio.imaging.encode import render_image_tag
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import read_image
from softbio.inference.age_model import AgeModel
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import CroppedSubject
from softbio.resources import get_bundled_path
from softbio.ui import downloads
from softbio.ui.actions import Action, AppContext
from softbio.ui.controls import (
    DETECTION_PROGRESS_TEXT,
    ComponentValues,
    create_html_block,
    find_nearest_step,
)
from softbio.ui.distance import body, face
from softbio.ui.image_tab import ImageState, ImageTab
from softbio.ui.markup import list_attribute_choices, render_notices

# The Body view renders these first, and the other distances in a follow-up.
_FIRST_BODY_DISTANCES_M = BODY_DISTANCES_M[:2]
_THUMBNAIL_SIZE = 76
# An upper bound on the memory of one person's body and face sweeps.
_SWEEP_BYTES = 12_000_000


class DistanceState(ImageState):
    #: None selects the default view for the person.
    side: Literal["body", "face"] | None
    #: The Body view's attribute. None selects the default one for the person.
    attribute: str | None
    body_first: str | None
    body_second: str | None
    #: The pair position of the body model that was selected last.
    body_last_changed: NotRequired[str]
    #: The age model's name.
    model: str | None
    #: The distance of the Face view's slider.
    metres: float | None
    #: The figure to download, as "NAME.FORMAT", or False.
    download: str | bool


type DistanceAction = Action[DistanceState]


@dataclass
class _Cache:
    """A session's people, and the latest sweeps of the selected one."""

    path: Path
    age_model: AgeModel
    people: list[CroppedSubject] = field(repr=False)
    #: By view, the key and the value of its latest computation.
    sweeps: dict[str, tuple[object, Any]] = field(default_factory=dict, repr=False)


def build_tab(tab: gr.Tab, app_context: AppContext) -> None:
    _DistanceTab(app_context).build_tab()


class _DistanceTab(ImageTab[DistanceState]):
    name = "distance"
    example_files: ClassVar = {
        "Portrait": "portrait.jpg",
        "Pedestrian in a suit": "pedestrian-suit.png",
        "Pedestrian in red": "pedestrian-red.png",
        "Worker": "worker.jpg",
        "Street": "street.jpg",
    }
    resets: ClassVar = {
        "picture": {"person": 0, "side": None, "attribute": None},
        "model": {"side": "face"},
        "body_first": {"side": "body", "body_last_changed": "first"},
        "body_second": {"side": "body", "body_last_changed": "second"},
    }

    def build_tab(self) -> None:
        with self.create_column():
            with gr.Row():
                with gr.Column(scale=3, min_width=290, elem_classes="side"):
                    self.add_image_inputs("distance-")
                    self.people = self.create_picker("distance-people", "person")
                    with gr.Accordion(
                        "Options", open=False, elem_id="distance-options", elem_classes="options"
                    ):
                        controls = self._build_model_controls()
                with gr.Column(scale=8, min_width=290, elem_classes="side"):
                    with gr.Row(elem_id="distance-pickers"):
                        controls["side"] = gr.Radio(
                            [("Body", "body"), ("Face", "face")],
                            label="Body or face",
                            container=False,
                            min_width=180,
                            scale=0,
                        )
                        controls["attribute"] = gr.Dropdown(
                            label="Attribute to follow", container=False, min_width=240
                        )
                    self.message = create_html_block("distance-message")
                    self.summary = create_html_block("distance-summary")
                    self.lineup = create_html_block("distance-lineup")
            with gr.Row(visible=False) as self.body_details:
                with gr.Column(min_width=290):
                    self.findings = self.create_picker("distance-findings", "attribute")
                self.body_curve = downloads.add_chart("distance-body-curve", 290)
            with gr.Column(elem_id="distance-below") as self.face_details:
                controls["metres"] = self._build_face_details()
            self.connect_controls(
                controls,
                [*self._clear_outputs(), self.people, self.message],
                {"picture": next(iter(self.example_paths)), "person": 0, "download": False},
                self.lineup,
            )

    def _build_model_controls(self) -> dict[str, Any]:
        body_pair = zip(("first", "second"), self.registry.get_default_pair("body"), strict=True)
        return {
            f"body_{position}": gr.Dropdown(
                self.registry.list_names("body"),
                value=name,
                label=f"{position.title()} network for bodies",
                filterable=False,
            )
            for position, name in body_pair
        } | {
            "model": gr.Dropdown(
                self.registry.list_age_models(), label="Age network", filterable=False
            )
        }

    def _build_face_details(self) -> gr.Slider:
        create_html_block("distance-further", "<h2>Further away</h2>")
        with gr.Row():
            with gr.Column(min_width=290):
                slider = gr.Slider(
                    DENSE_FACE_DISTANCES_M[0],
                    DENSE_FACE_DISTANCES_M[-1],
                    14,
                    step=1,
                    label="Simulated distance in metres",
                    buttons=[],
                )
                self.selected_card = create_html_block("distance-chosen")
            self.face_curve = downloads.add_chart("distance-curve", 290)
        self.steps = create_html_block("distance-steps")
        return slider

    @override
    def render(self, action: DistanceAction) -> ComponentValues:
        state, people_buttons = action.state, ""
        try:
            cache = self._detect_people(action)
            index = self.select_person(state, [person.subject.box for person in cache.people])
            people_buttons = _render_people_buttons(cache.people, index)
            state["side"] = state["side"] or self._select_side(action, cache, index)
            render_view = self._render_face if state["side"] == "face" else self._render_body
            return render_view(action, cache, index) | {
                self.people: people_buttons,
                self.message: "",
            }
        except SoftbioError as error:  # Unlike the base class's handler, this keeps the cache.
            return self.render_error(action, str(error)) | {self.people: people_buttons}

    @override
    def render_error(self, action: DistanceAction, message: str) -> ComponentValues:
        action.rendered_state, action.needs_follow_up = None, False
        self._disable_attribute(action)
        return self._clear_outputs() | {self.people: "", self.message: render_notices([message])}

    def _clear_outputs(self) -> ComponentValues:
        html_blocks = self.summary, self.lineup, self.findings, self.selected_card, self.steps
        return (
            dict.fromkeys(html_blocks, "")
            | dict.fromkeys((self.body_curve, self.face_curve))
            | {block: gr.update(visible=False) for block in (self.body_details, self.face_details)}
        )

    def _disable_attribute(self, action: DistanceAction) -> None:
        action.state["attribute"] = None
        action.controls["attribute"] = {"choices": [], "interactive": False}

    def _render_body(self, action: DistanceAction, cache: _Cache, index: int) -> ComponentValues:
        state = action.state
        sweeps = self._get_body_sweeps(action, cache, index)
        comparison = Comparison([sweep.original for sweep in sweeps])
        if not (names := comparison.list_visible()):
            raise PictureError("Too little of this person's body is in view. Switch to Face.")
        name = state["attribute"] or ""
        name = state["attribute"] = name if name in names else comparison.select_default_attribute()
        choices = list_attribute_choices(comparison, names)
        action.controls["attribute"] = {"choices": choices, "interactive": True}
        stem = self.format_file_stem(state, len(cache.people), name, "distance")
        if file_format := downloads.parse_format(state["download"], "body"):
            action.file = downloads.create_download(
                f"{stem}.{file_format}",
                draw_sweeps(sweeps, [name], BODY_DISTANCES_M),
                iter_sweep_rows(sweeps, BODY_DISTANCES_M),
            )
        action.rendered_state, action.needs_follow_up = None, not body.is_complete(sweeps)
        values = self._clear_outputs() | {
            self.summary: '<p class="sentence placeholder">Moving this person away…</p>',
            self.lineup: body.render_grid(sweeps, name),
        }
        if action.needs_follow_up:
            return values
        return values | {
            self.summary: body.render_summary(sweeps),
            self.findings: body.render_findings(sweeps),
            self.body_curve: body.plot_probabilities(sweeps, name, f"{stem}-curve"),
            self.body_details: gr.update(visible=True),
        }

    def _render_face(self, action: DistanceAction, cache: _Cache, index: int) -> ComponentValues:
        state, model, person = action.state, cache.age_model, cache.people[index]
        if not person.subject.face and any(other.subject.face for other in cache.people):
            raise PictureError(
                "This person's face is hidden or too small, so no age is estimated. "
                "Pick another person, or switch to Body."
            )
        (aligned_face,) = select_faces([person], model)
        sweep = self._compute_sweeps(
            action,
            cache,
            "face",
            (person.subject.box, model.name),
            lambda: DistanceSweep.from_face(model, aligned_face),
        )
        self._disable_attribute(action)
        metres = find_nearest_step(state["metres"], DENSE_FACE_DISTANCES_M)
        stem = self.format_file_stem(state, len(cache.people), "age", "distance")
        action.file = face.create_download(sweep, metres, state["download"], stem)
        values: ComponentValues = {self.selected_card: face.render_selected_distance(sweep, metres)}
        rendered_state = repr((state["picture"], model.name, index))
        if action.rendered_state == rendered_state:
            return values
        action.rendered_state = rendered_state
        return {
            **self._clear_outputs(),
            **values,
            self.lineup: face.render_lineup(sweep),
            self.face_details: gr.update(visible=True),
            self.face_curve: face.plot_distance_curve(sweep, f"{stem}-curve"),
            self.steps: face.render_preprocessing_steps(sweep),
        }

    def _detect_people(self, action: DistanceAction) -> _Cache:
        """Return the session's cache, with the people detected again if the image has changed."""
        path = self.resolve_image_path(action.state["picture"])
        model, cache = self.registry.get_age_model(action.state["model"]), action.session.cache
        if cache and (cache.path, cache.age_model.name) == (path, model.name):
            return cache
        # The opening example shows one person, so it does not wait for the detector's download.
        is_crop = self.is_known_crop(path) or (
            path == get_bundled_path("assets") / "portrait.jpg" and not is_detector_cached()
        )

        def detect_people() -> list[CroppedSubject]:
            on_progress = action.create_progress_callback(DETECTION_PROGRESS_TEXT)
            search = SearchOptions("crop" if is_crop else "auto", on_progress=on_progress)
            with action.acquire_slot(self.app_context.analysis_semaphore):
                return find_people(read_image(path), model, search)

        if not (people := self.compute_shared(action, path, (model.name, is_crop), detect_people)):
            raise PictureError(
                "Nobody was found in this picture, so no age is estimated and nothing is predicted."
            )
        crop_bytes = sum(crop.nbytes for person in people for crop in person.crops.values())
        cache = _Cache(path, model, people)
        self.app_context.sessions.set_cache(action.session, cache, crop_bytes + _SWEEP_BYTES)
        return cache

    def _select_side(
        self, action: DistanceAction, cache: _Cache, index: int
    ) -> Literal["body", "face"]:
        """Return "face" for a person with a face and without legs in view, and else "body"."""
        if not cache.people[index].subject.face:
            return "body"
        return (
            "body" if Part.LEGS in self._get_body_sweeps(action, cache, index)[0].parts else "face"
        )

    def _get_body_sweeps(self, action: DistanceAction, cache: _Cache, index: int) -> list[AnySweep]:
        """Return a sweep per body model. Only a follow-up or a download completes them."""
        state, select_model = action.state, self.registry.select_compatible_model
        first: Any = state["body_first"]
        second: Any = state["body_second"]
        if state.get("body_last_changed") == "second":
            first = state["body_first"] = str(select_model(second, first))
        else:
            second = state["body_second"] = str(select_model(first, second))
        models = [self.registry.get_model(name) for name in (first, second)]
        person = cache.people[index]
        key = person.subject.box, first, second

        def start_sweeps() -> list[AnySweep]:
            (subject,) = predict_subjects([person], models)
            return [
                DistanceSweep(model, subject.results[model.name], {}, subject.parts).add_distances(
                    _FIRST_BODY_DISTANCES_M
                )
                for model in models
            ]

        sweeps = self._compute_sweeps(action, cache, "body", key, start_sweeps)
        cached_key, _ = cache.sweeps.get("complete body", (None, None))
        if not (action.is_follow_up or state["download"] or cached_key == key):
            return sweeps
        return self._compute_sweeps(
            action,
            cache,
            "complete body",
            key,
            lambda: [sweep.add_distances(BODY_DISTANCES_M) for sweep in sweeps],
        )

    def _compute_sweeps[T](
        self,
        action: DistanceAction,
        cache: _Cache,
        view: str,
        key: object,
        compute: Callable[[], T],
    ) -> T:
        """Return ``compute()``, or the cached value of ``view`` if its ``key`` is unchanged."""

        def compute_in_slot() -> T:
            with action.acquire_slot(self.app_context.analysis_semaphore):
                return compute()

        cached_key, value = cache.sweeps.get(view, (None, None))
        if cached_key != key:
            value = self.compute_shared(action, cache.path, (view, key), compute_in_slot)
            cache.sweeps[view] = key, value
        return value


def _render_people_buttons(people: Sequence[CroppedSubject], selected_index: int) -> str:
    if len(people) < 2:
        return ""
    thumbnails = (resize_to_fit(person.crops[None], _THUMBNAIL_SIZE) for person in people)
    buttons = "".join(
        f'<button data-pick="{index}" aria-pressed="{str(index == selected_index).lower()}">'
        f"{render_image_tag(thumbnail, f'Person {index + 1}')}</button>"
        for index, thumbnail in enumerate(thumbnails)
    )
    title = f"{len(people)} people found. Pick one"
    return f'<h3>{title}</h3><div class="examples faces">{buttons}</div>'
