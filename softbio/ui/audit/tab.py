"""The Audit tab: shows the errors of two models on uploaded labelled images."""

import re
import tempfile
from dataclasses import replace
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict, override
from weakref import WeakKeyDictionary

import gradio as gr
import numpy as np

from softbio.audit import html
from softbio.audit.corrections import Corrections, write_corrected_labels
from softbio.audit.crops import is_crop
from softbio.audit.report import render_ages
from softbio.audit.results import Audit
from softbio.audit.run import check_body_models
from softbio.audit.scores import OUTCOMES
from softbio.audit.summary import summarize_audit
from softbio.detection.face_hiding import HIDDEN_FACES_NOTE
from softbio.errors import PictureError
from softbio.inference.model import Model
from softbio.resources import get_bundled_path
from softbio.ui.actions import Action, AppContext, State
from softbio.ui.audit import uploads
from softbio.ui.audit.job import run_audit
from softbio.ui.audit.review import LabelFile
from softbio.ui.controls import (
    EXPIRED_MESSAGE,
    ComponentValues,
    create_html_block,
    find_nearest_step,
    parse_index,
)
from softbio.ui.downloads import format_file_stem, get_file_url
from softbio.ui.evidence.layout import render_caption, render_sentence
from softbio.ui.job_runner import ProgressCallback
from softbio.ui.job_tab import FileResult, JobTab
from softbio.ui.markup import render_notices, render_pager
from softbio.ui.retention import DISK_BUDGET_BYTES, evict_oldest_files

_PAGE_SIZE = 12
_EXAMPLE_HINT = (
    '<p class="hint">Add pictures and one CSV file or workbook, in any order or as a zip: a column '
    '<b>file</b>, and one for each attribute with yes or no. <button data-pick="example" '
    'class="link">Open the example</button>, which is model-labelled.</p>'
)
_LEGEND = (
    '<p class="hint">Yellow marks the strongest evidence for the answer under it. Click a picture '
    "to open it in Compare.</p>"
)
_GLOSSARY = render_caption("", "Threshold, precision, recall, AUC, ECE").replace(
    "ECE", "Calibration error"
)
_SLICE_DEFINITION = "A slice is a group of the pictures, such as the darkest, or one camera's."
_CANCELLED_MESSAGE = "Cancelled. Add pictures or labels, or open the example."
_MODEL_RESETS = {"threshold": None, "page": 0, "is_cancelled": False}
_INITIAL_VIEW = {"attribute": None, "cell": None, "download": False, **_MODEL_RESETS}


class AuditState(TypedDict):
    #: The paths of each drop that is not collected yet.
    drops: list[list[str]]
    #: The collected uploads, which avoids resending every path. None selects the example.
    directory: str | None
    is_example: NotRequired[bool]
    is_cancelled: bool
    first: str
    second: str
    #: The key of the model that was selected last.
    last_changed: NotRequired[str]
    #: An attribute, threshold or cell of None is selected automatically.
    attribute: str | None
    #: In percent.
    threshold: float | None
    #: Whether the user has set ``threshold``.
    moved: bool
    cell: str | None
    page: int | str
    #: True for the report, or "labels" for the corrected label file.
    download: bool | str
    hide_faces: bool
    #: The index of the row to open in Compare.
    open: NotRequired[str | None]


def build_tab(app_context: AppContext) -> None:
    _AuditTab(app_context).build()


class _AuditTab(JobTab[AuditState]):
    name = "audit"
    resets: ClassVar = {
        "drops": _INITIAL_VIEW,
        "example": {"directory": None, "drops": [], **_INITIAL_VIEW},
        "first": {**_MODEL_RESETS, "last_changed": "first"},
        "second": {**_MODEL_RESETS, "last_changed": "second"},
        "attribute": {"threshold": None, "cell": None, "page": 0},
        "threshold": {"page": 0, "moved": True},
        "cell": {"page": 0},
        "download": {"is_cancelled": False},
    }

    def build(self) -> None:
        # By a job's audit, its latest version with a session's corrections.
        self._corrected_audits: WeakKeyDictionary[Audit, Audit] = WeakKeyDictionary()
        model_names = [*self.registry.list_names("body"), *self.registry.list_names("face")]
        with self.create_column("audit"):
            with gr.Row():
                with gr.Column(scale=3, min_width=290):
                    files = gr.File(
                        file_count="multiple",
                        label=f"Up to {uploads.MAX_IMAGES:,} pictures, and their labels",
                        height=120,
                        elem_id="audit-upload",
                        interactive=True,
                    )
                    self.create_picker("audit-example", "example", _EXAMPLE_HINT)
                    controls: dict[str, Any] = {
                        key: gr.Dropdown(
                            model_names,
                            value=name,
                            label=f"{key.title()} network",
                            filterable=False,
                        )
                        for key, name in zip(
                            ("first", "second"), self.registry.get_default_pair("body"), strict=True
                        )
                    }
                    controls["hide_faces"] = gr.Checkbox(label="Hide faces")
                with gr.Column(scale=8, min_width=290):
                    self.summary = create_html_block("audit-summary")
                    self.message = create_html_block("audit-message")
                    with gr.Row(elem_id="audit-pickers"):
                        controls["attribute"] = gr.Dropdown(
                            label="Labelled attribute", min_width=200, scale=2
                        )
                        controls["threshold"] = gr.Slider(
                            1,
                            99,
                            50,
                            step=1,
                            label="Threshold of both, in percent",
                            buttons=[],
                            scale=3,
                        )
                        controls["download"] = gr.Button(
                            "Download audit", size="md", scale=0, min_width=150
                        )
                    self.matrices = self.create_picker("audit-matrices", "cell")
            self.heading = self.create_picker("audit-heading", "page")
            self.gallery = self.create_picker("audit-gallery", "open")
            self.review = create_html_block("audit-review")
            self.details = create_html_block("audit-details")
            self.blocks = [
                self.summary,
                self.matrices,
                self.heading,
                self.gallery,
                self.review,
                self.details,
            ]
            initial_state: State = {
                "drops": [],
                "directory": None,
                "moved": False,
                **_INITIAL_VIEW,
            }
            self.connect_controls(controls, [self.message, *self.blocks], initial_state)
        drops = "[...window.softbio.getState('audit').drops, values[0].map(file => file.path)]"
        self.bind_event(files.upload, f"{{drops: {drops}}}", files)
        # Clear the file list, since rendering thousands of entries slows the page.
        files.upload(None, None, files, js="() => null")
        self.bind_event(controls["download"].click, "{download: true}")

    @override
    def render_results(self, action: Action[AuditState]) -> ComponentValues:
        state = action.state
        directory, models = self._collect_uploads(state), self._select_models(state)
        path = uploads.find_label_file(directory)
        label_file = self.run_job(
            action, "labels", path, "Reading the labels", lambda *_: LabelFile.read(path, directory)
        )
        messages = [_CANCELLED_MESSAGE] if state["is_cancelled"] else []
        if not label_file:
            return self._clear_outputs(action, messages)
        corrections, hide_faces = label_file.get_corrections(state), bool(state["hide_faces"])
        if state["download"] == "labels":
            self._send_labels(action, label_file, corrections)
        if label_file.needs_review_first(models):
            values = self._clear_outputs(action, [HIDDEN_FACES_NOTE] if hide_faces else [])
        elif audit := self._get_audit(action, directory, path, models):
            if hide_faces:
                check_body_models(models)
            audit = self._correct_audit(audit, corrections, hide_faces)
            view = self._build_view(action, audit)
            values = self._render_view(action, view, label_file, corrections)
        else:
            return self._clear_outputs(action, messages)
        return values | {self.review: label_file.render_review(corrections, hide_faces)}

    @override
    def render_error(self, action: Action[AuditState], message: str) -> ComponentValues:
        # Strip the server-side directory, so that the message shows the uploaded file names.
        prefix = rf"{re.escape(str(self.app_context.directory))}[/\\]\w+[/\\]\d+[/\\]"
        return self._clear_outputs(action, [re.sub(prefix, "", message)])

    def _clear_outputs(self, action: Action[AuditState], messages: list[str]) -> ComponentValues:
        action.rendered_state = None
        action.controls |= {
            "attribute": {"choices": [], "value": None},
            "download": {"interactive": False},
        }
        return dict.fromkeys(self.blocks, "") | {self.message: render_notices(messages)}

    def _collect_uploads(self, state: AuditState) -> Path:
        """Collect the drops of ``state``, or copy the example. Return the directory."""
        root, has_upload = self.app_context.directory, self.app_context.has_upload
        drops, state["drops"] = state["drops"], []
        for paths in drops:
            if not all(map(has_upload, paths)):
                raise PictureError(EXPIRED_MESSAGE)
            can_extend = has_upload(state["directory"]) and not state.get("is_example")
            previous_directory = Path(str(state["directory"])) if can_extend else None
            directory = uploads.collect_uploads(list(map(Path, paths)), root, previous_directory)
            state.update({"directory": str(directory), "is_example": False})
            evict_oldest_files(root, DISK_BUDGET_BYTES)
        if not has_upload(state["directory"]):
            if state["directory"] and not state.get("is_example"):
                raise PictureError(EXPIRED_MESSAGE)
            directory = uploads.copy_example(get_bundled_path("assets") / "audit", root)
            state.update({"directory": str(directory), "is_example": True})
        return Path(str(state["directory"]))

    def _select_models(self, state: AuditState) -> list[Model]:
        if state["first"] == state["second"]:
            other_name = str(self.registry.select_compatible_model(state["first"], None))
            state["first" if state.get("last_changed") == "second" else "second"] = other_name
        return list(map(self.registry.get_model, dict.fromkeys((state["first"], state["second"]))))

    def _get_audit(
        self, action: Action[AuditState], directory: Path, labels_path: Path, models: list[Model]
    ) -> Audit | None:
        """Return the audit of ``models``, or None while its job is unfinished."""
        state, names = action.state, [model.name for model in models]
        previous_audit = self.get_finished_result(action, "audit")
        description = "the example" if state.get("is_example") else labels_path.name
        return self.run_job(
            action,
            "audit",
            (directory, names),
            f"Checking the pictures of {description}",
            lambda _, on_progress: run_audit(
                labels_path, directory, models, previous_audit, on_progress
            ),
        )

    def _correct_audit(self, audit: Audit, corrections: Corrections, hide_faces: bool) -> Audit:
        """Return the same object while nothing changes, since it is the key of the report's job."""
        corrected = self._corrected_audits.get(audit) or replace(audit)
        if corrected.hide_faces != hide_faces:
            corrected = replace(corrected, hide_faces=hide_faces)
        corrected = self._corrected_audits[audit] = corrected.apply_corrections(corrections)
        return corrected

    def _send_labels(
        self, action: Action[AuditState], label_file: LabelFile, corrections: Corrections
    ) -> None:
        stem = format_file_stem(label_file.sheet.path.stem, "corrected")
        path = Path(tempfile.mkdtemp(dir=self.app_context.directory), f"{stem}.csv")
        write_corrected_labels(label_file.sheet, corrections, path)
        action.file = {"href": get_file_url(path), "download": path.name}

    def _request_report(self, action: Action[AuditState], audit: Audit) -> None:
        """Set ``action.file`` to the report of ``audit``, once its job has written it."""

        def write_report(directory: Path, _: ProgressCallback) -> FileResult:
            stem = format_file_stem(Path(audit.labels.dataset.source.name).stem, "audit")
            audit.save(path := directory / f"{stem}.html")
            return FileResult(path)

        if report := self.run_job(action, "report", audit, "Writing the report", write_report):
            action.file = {"href": get_file_url(report.path), "download": report.path.name}

    def _build_view(self, action: Action[AuditState], audit: Audit) -> html.AttributeView:
        state = action.state
        attribute = state["attribute"]
        if attribute is None or attribute not in audit.columns:
            attribute = state["attribute"] = max(audit.columns, key=partial(_count_errors, audit))
        has_custom_threshold = state["moved"] = (
            bool(state["moved"]) and state["threshold"] is not None
        )
        percent = find_nearest_step(state["threshold"], range(1, 100))
        view = html.AttributeView(audit, attribute, percent / 100 if has_custom_threshold else None)
        state["threshold"] = (
            percent
            if has_custom_threshold
            else round(100 * view.scores[0].get_threshold(view.column))
        )
        choices = [(html.AttributeView(audit, column).label, column) for column in audit.columns]
        action.controls |= {"attribute": {"choices": choices}, "download": {"interactive": True}}
        return view

    def _render_view(
        self,
        action: Action[AuditState],
        view: html.AttributeView,
        label_file: LabelFile,
        corrections: Corrections,
    ) -> ComponentValues:
        state, audit = action.state, view.audit

        def render_action(row: int, label: bool) -> str:
            text = f"Change the label to {'no' if label else 'yes'}"
            number = audit.labels.row_numbers[row]
            return label_file.render_button(number, view.column, not label, text)

        cells = {
            f"{index}-{outcome.replace(' ', '-')}": (index, outcome)
            for outcome in (*html.ERROR_OUTCOMES, *OUTCOMES, html.DISAGREE)
            for index in range(len(view.scores))
        }
        if state["cell"] not in cells:
            state["cell"] = next(
                (key for key, cell in cells.items() if len(view.select_rows(*cell))), "0-missed"
            )
        cell = cells[str(state["cell"])]
        rows = view.select_rows(*cell)
        page_count = -(-len(rows) // _PAGE_SIZE)
        page = state["page"] = parse_index(state["page"], page_count)
        if state.get("open") is not None:
            self._open_in_compare(action, view, parse_index(state["open"], len(audit.labels.files)))
        if state["download"] is True:
            self._request_report(action, audit)

        values: ComponentValues = {self.message: _render_notes(audit)}
        view_key = repr(
            (state["directory"], state["first"], state["second"], view.column, view.threshold)
        )
        view_key += repr((audit.hide_faces, hash(frozenset(corrections.items()))))
        previous = action.rendered_state or [None, None]
        action.rendered_state = [view_key, [state["cell"], page]]
        if previous[0] != view_key:
            values[self.summary] = _render_summary(audit, bool(state.get("is_example")))
            values[self.details] = (
                view.render_mean_heatmaps() + view.render_slices() + render_ages(audit)
            )
        if previous != action.rendered_state:
            values |= {
                self.matrices: view.render_matrices(cell) + _GLOSSARY,
                self.heading: f"<h2>{escape(view.format_title(*cell))}</h2>{_LEGEND}"
                f"{render_pager(page, page_count)}",
                self.gallery: view.render_gallery(
                    rows[page * _PAGE_SIZE :][:_PAGE_SIZE].tolist(), render_action
                ),
            }
        return values

    def _open_in_compare(
        self, action: Action[AuditState], view: html.AttributeView, row: int
    ) -> None:
        labels, first_scores, last_scores = view.audit.labels, view.scores[0], view.scores[-1]
        side, box = first_scores.model.config.subject, labels.boxes[row]
        action.compare = {
            "picture": {"path": str(labels.dataset.paths[row])},
            "box": box.tolist() if np.isfinite(box).all() else None,
            "framing": "crop" if is_crop(labels.dataset.paths[row], box) else "auto",
            "attribute": first_scores.attributes[view.column],
            "side": side,
            f"{side}_last_changed": "first",
            f"{side}_first": first_scores.model.name,
            f"{side}_second": (
                last_scores if last_scores.model.config.subject == side else first_scores
            ).model.name,
        }


def _count_errors(audit: Audit, column: str) -> int:
    return sum(
        len(html.AttributeView(audit, column).select_rows(0, outcome))
        for outcome in html.ERROR_OUTCOMES
    )


def _render_summary(audit: Audit, is_example: bool) -> str:
    name = "The example" if is_example else audit.labels.dataset.source.name
    sentences = summarize_audit(audit)
    return (
        f'<h2 class="source">{escape(name)}: {len(audit.labels.files):,} pictures</h2>'
        + "".join(map(render_sentence, sentences))
        + render_caption(_SLICE_DEFINITION, *sentences)
    )


def _render_notes(audit: Audit) -> str:
    return "".join(f'<p class="notice quiet">{escape(note)}</p>' for note in audit.notes)
