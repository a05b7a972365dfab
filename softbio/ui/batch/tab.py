"""The Batch tab: runs models on multiple uploads and produces one table."""

from collections import Counter
from contextvars import ContextVar
from html import escape
from pathlib import Path
from typing import ClassVar, NotRequired, TypedDict, get_args, override

import gradio as gr

from softbio.detection.face_hiding import MISSED_FACES_NOTE
from softbio.detection.subjects import Framing
from softbio.errors import SoftbioError
from softbio.models.catalog import DEFAULT_MODELS
from softbio.models.device import with_leased_gpu
from softbio.ui.actions import Action, AppContext, State
from softbio.ui.batch.job import BatchRequest, BatchResult, PersonCard, run_batch
from softbio.ui.controls import (
    EXPIRED_MESSAGE,
    ComponentValues,
    create_framing_control,
    create_html_block,
    create_thresholds_control,
    parse_index,
)
from softbio.ui.downloads import render_file_links
from softbio.ui.job_runner import ProgressCallback
from softbio.ui.job_tab import JobTab
from softbio.ui.markup import render_notices, render_pager

MAX_FILES = 200
_PAGE_SIZE = 60

_INPUT_KEYS = ("files", "models", "rule", "overlays", "hide_faces", "framing", "is_cancelled")
_HINT = '<p class="hint">Add pictures and run the batch, to get a row for each person.</p>'


class BatchState(TypedDict):
    #: The paths of the uploads.
    files: list[str]
    models: list[str]
    #: The threshold rule. Empty selects each model's default.
    rule: str
    overlays: bool
    hide_faces: bool
    framing: Framing
    #: Whether the job is requested. Changing one of its inputs clears this.
    run: bool
    #: An attribute's label. Empty shows everyone.
    filter: str
    page: int | str
    #: The index of the person to open in Compare.
    open: NotRequired[str | None]


# A leased GPU's worker process receives only picklable arguments, so it reports no progress.
_progress_callback: ContextVar[ProgressCallback] = ContextVar("on_progress")


def build_tab(app_context: AppContext) -> None:
    _BatchTab(app_context).build()


class _BatchTab(JobTab[BatchState]):
    name = "batch"
    # Changing any job input invalidates the results and cancels the run.
    resets: ClassVar = {key: {"run": False} for key in _INPUT_KEYS} | {
        "filter": {"page": 0},
        "run": {"page": 0, "is_cancelled": False},
    }

    def build(self) -> None:
        def run_request(request: BatchRequest, output_directory: Path) -> BatchResult:
            models = [self.registry.get_model(name, request.rule) for name in request.models]
            on_progress = _progress_callback.get(lambda _: None)
            return run_batch(request, models, output_directory, on_progress)

        self._run_with_gpu_lease = with_leased_gpu(
            run_request, lambda request, output_directory: request.gpu_seconds
        )
        model_names = self.registry.list_names()
        with self.create_column():
            with gr.Row():
                with gr.Column(scale=2, min_width=290):
                    files = gr.File(
                        file_count="multiple",
                        label=f"Up to {MAX_FILES} pictures",
                        height=220,
                        elem_id="batch-upload",
                        interactive=True,
                    )
                    default_models = [name for name in DEFAULT_MODELS if name in model_names]
                    controls = {
                        "models": gr.CheckboxGroup(
                            model_names, value=default_models, label="Networks"
                        ),
                        "overlays": gr.Checkbox(label="Include overlays"),
                        "hide_faces": gr.Checkbox(
                            label="Hide faces in overlays", info=MISSED_FACES_NOTE
                        ),
                    }
                    with gr.Accordion("Options", open=False):
                        controls["framing"] = create_framing_control()
                        controls["rule"] = create_thresholds_control(self.registry)
                    run_button = gr.Button("Run batch", variant="primary")
                with gr.Column(scale=3, min_width=290):
                    self.downloads = create_html_block("batch-download")
                    controls["filter"] = gr.Dropdown(
                        [("Everyone", "")], value="", label="Show only"
                    )
                    self.summary = self.create_picker("batch-summary", "page", _HINT)
                    self.people = self.create_picker("batch-people", "open")
            self.connect_controls(
                controls,
                [self.summary, self.people, self.downloads],
                {"files": [], "run": False, "page": 0},
            )
        paths_script = "files: (values[0] ?? []).map(file => file.path)"
        self.bind_event(files.change, f"{{{paths_script}}}", files)
        # After a reload, the file list is empty and the restored state has the paths.
        files_script = f"...(values[0]?.length && {{{paths_script}}})"
        self.bind_event(run_button.click, f"{{{files_script}, run: true}}", files)

    @override
    def render_results(self, action: Action[BatchState]) -> ComponentValues:
        state = action.state
        if not state["run"]:
            return self._clear_outputs(action, _HINT)
        request = self._build_request(state)

        def compute_result(output_directory: Path, on_progress: ProgressCallback) -> BatchResult:
            self.registry.wait_for_warmup()  # A fork would inherit the warmup thread's locks.
            _progress_callback.set(on_progress)
            return self._run_with_gpu_lease(request, output_directory)

        job_result = self.run_job(action, "batch", request, "Reading the pictures", compute_result)
        if not job_result:
            return self._clear_outputs(action, "")
        counts = Counter(label for person in job_result.people for label in person.positive_labels)
        filter_label = state["filter"] = state["filter"] if state["filter"] in counts else ""
        choices = [
            ("Everyone", ""),
            *((f"{label} ({counts[label]})", label) for label in sorted(counts)),
        ]
        action.controls["filter"] = {"choices": choices, "interactive": True}
        filtered_people = [
            (index, person)
            for index, person in enumerate(job_result.people)
            if not filter_label or filter_label in person.positive_labels
        ]
        page_count = -(-len(filtered_people) // _PAGE_SIZE)
        page = state["page"] = parse_index(state["page"], page_count)
        if state.get("open") is not None and job_result.people:
            action.compare = self._build_compare_state(
                request,
                job_result.people[parse_index(state["open"], len(job_result.people))],
                filter_label,
            )
        cards = "".join(
            f'<button class="card" data-pick="{index}" title="Open in Compare">{person.thumbnail}'
            f"<b>{escape(person.text)}</b>"
            f"<small>{escape(person.file)}, person {person.number}</small></button>"
            for index, person in filtered_people[page * _PAGE_SIZE :][:_PAGE_SIZE]
        )
        empty_notice = ""
        if job_result.empty_files:
            file_names = escape(", ".join(job_result.empty_files))
            empty_notice = f'<p class="hint">Nobody found in: {file_names}</p>'
        return {
            self.summary: f"<h2>People: {len(job_result.people)}. "
            f"Files: {len(request.files)}, of which {len(job_result.errors)} failed.</h2>"
            f"{render_notices(job_result.errors)}{empty_notice}{render_pager(page, page_count)}",
            self.people: f'<div class="gallery people-cards">{cards}</div>',
            self.downloads: render_file_links(job_result.downloads),
        }

    @override
    def render_error(self, action: Action[BatchState], message: str) -> ComponentValues:
        return self._clear_outputs(action, render_notices([message]))

    def _clear_outputs(self, action: Action[BatchState], summary: str) -> ComponentValues:
        action.state["filter"] = ""
        action.controls["filter"] = {"choices": [("Everyone", "")], "interactive": False}
        return {self.summary: summary, self.people: "", self.downloads: ""}

    def _build_compare_state(self, request: BatchRequest, person: PersonCard, label: str) -> State:
        """Return the Compare state for ``person``, with the models and rule of ``request``.

        The attribute ``label``, if any, is selected, and a model that has it comes first.
        """
        state: State = {"picture": {"path": str(request.files[person.file_index])}}
        selection: State = {"side": None, "attribute": None}
        for side in ("body", "face"):
            models = [name for name in request.models if name in self.registry.list_names(side)]
            matches = {
                model: name
                for model in models
                for name, spec in self.registry.configs[model].specs.items()
                if spec.label == label
            }
            if matches and not selection["side"]:
                selection = {"side": side, "attribute": next(iter(matches.values()))}
            models.sort(key=lambda model: model not in matches)
            state |= dict(zip((f"{side}_first", f"{side}_second"), models, strict=False))
            state[f"{side}_last_changed"] = "first"
        options = {"person": person.number - 1, "framing": request.framing, "rule": request.rule}
        return state | options | selection

    def _build_request(self, state: BatchState) -> BatchRequest:
        """Validate ``state`` and build a request from it, before any GPU lease is requested."""
        files, names = state["files"], state["models"]
        if not files or not names:
            raise SoftbioError("Add at least one picture, and tick at least one network.")
        if len(files) > MAX_FILES:
            raise SoftbioError(
                f"That is {len(files)} files, and the page takes {MAX_FILES} at a time. "
                "Split them up, or run `softbio predict FOLDER`."
            )
        if not all(map(self.app_context.has_upload, files)):
            raise SoftbioError(EXPIRED_MESSAGE)
        if state["framing"] not in get_args(Framing):
            raise SoftbioError("That framing is not on offer. Pick one from the list.")
        models = [self.registry.get_model(name, state["rule"]).name for name in names]
        options = state["rule"], state["overlays"], state["hide_faces"], state["framing"]
        return BatchRequest(list(map(Path, files)), models, *options)
