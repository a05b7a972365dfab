"""Write a batch's rows as CSV or JSON Lines, and its overlays as files."""

import csv
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Literal, TextIO

from PIL import Image

from softbio.detection.face_hiding import cover_faces
from softbio.files import to_safe_filename
from softbio.inference.batch import OVERLAY_MARKER, Row
from softbio.inference.model import Model
from softbio.inference.overlay import draw_overlay
from softbio.inference.tracks import Track

Format = Literal["csv", "jsonl"]

_LEADING_COLUMNS = (
    "file",
    "person",
    "status",
    "error",
    "x0",
    "y0",
    "x1",
    "y1",
    "score",
    "description",
)


class RowLayout:
    """The columns of tabular output, and a row's cells."""

    def __init__(self, models: Sequence[Model]) -> None:
        self._columns = {model.name: model.get_columns() for model in models}
        model_columns = (
            f"{model}.{name}" for model, names in self._columns.items() for name in names
        )
        self.header = [
            *_LEADING_COLUMNS,
            *model_columns,
            "untested",
            "overlays",
            "notes",
            "first_s",
            "last_s",
        ]

    def build_cells(self, row: Row) -> list[object]:
        cells: list[object] = [row.file, row.person, row.status, row.error]
        if not (subject := row.subject):
            cells += [None] * (len(self.header) - len(cells))
            cells[self.header.index("notes")] = " ".join(row.notes)
            return cells
        cells += [*subject.box, subject.score and round(subject.score, 4), subject.description]
        for model, names in self._columns.items():
            result = subject.results.get(model)
            values, skip_reason = (
                (result.format_cells(), "") if result else ({}, subject.missing_face_reason)
            )
            cells += [
                values.get(name, skip_reason if name.endswith(".verdict") else "") for name in names
            ]
        predictions = (
            prediction
            for result in subject.results.values()
            for prediction in result.attributes.values()
        )
        untested = dict.fromkeys(
            prediction.name for prediction in predictions if prediction.untested
        )
        times = (
            (round(subject.start, 3), round(subject.end, 3))
            if isinstance(subject, Track)
            else (None, None)
        )
        calibration_notes = (
            f"{name} is uncalibrated."
            for name, result in subject.results.items()
            if not all(prediction.calibrated for prediction in result.attributes.values())
        )
        return [
            *cells,
            "; ".join(untested),
            row.overlays,
            " ".join([*row.notes, *calibration_notes]),
            *times,
        ]


class RowWriter:
    """Streams rows as CSV or JSON Lines."""

    def __init__(self, stream: TextIO, output_format: Format, models: Sequence[Model]) -> None:
        self._stream = stream
        self._layout = RowLayout(models)
        self._csv_writer = csv.writer(stream) if output_format == "csv" else None
        if self._csv_writer:
            self._csv_writer.writerow(map(escape_formula, self._layout.header))

    def write(self, row: Row) -> None:
        if self._csv_writer:
            self._csv_writer.writerow(map(escape_formula, self._layout.build_cells(row)))
            return
        record: dict[str, object] = {
            "file": row.file,
            "person": row.person,
            "status": row.status,
            "error": row.error,
        }
        record |= row.subject.to_dict() if row.subject else {}
        record |= {"notes": row.notes} if row.notes else {}
        record |= {"overlays": row.overlays} if row.overlays else {}
        self._stream.write(json.dumps(record) + "\n")


def save_overlays(
    row: Row, output_directory: Path, job_id: str = "", hide_faces: bool = False
) -> Row:
    """Save the overlay of each positive prediction in ``row``.

    The files go in a new subdirectory of ``output_directory``, whose name is set as ``overlays`` in
    the returned row. With a ``job_id``, a subdirectory that an interrupted run of that job wrote
    for the same row is replaced. ``hide_faces`` covers faces, and skips face models.
    """
    if not row.subject:
        return row
    stem = f"{to_safe_filename(Path(row.file).stem)}-person{row.person}"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    marker = (
        hashlib.sha256(repr((job_id, row.file, row.person)).encode()).digest() if job_id else b""
    )
    person_directory = next(
        output_directory / name for name in names if _is_available(output_directory / name, marker)
    )
    person_directory.mkdir(parents=True, exist_ok=True)
    for stale_path in person_directory.glob("*.jpg"):
        stale_path.unlink()
    (person_directory / OVERLAY_MARKER).write_bytes(marker)
    for model, result in row.subject.results.items():
        if hide_faces and result.of_face:
            continue
        if hide_faces:
            result = replace(result, crop=cover_faces(result.crop))
        for name in result.list_positive_names():
            path = person_directory / f"{to_safe_filename(name)}-{to_safe_filename(model)}.jpg"
            Image.fromarray(draw_overlay(result, name, 320)).save(path, quality=90)
    return replace(row, overlays=person_directory.name)


def _is_available(directory: Path, marker: bytes) -> bool:
    """Return whether ``directory`` does not exist, or its marker file contains ``marker``."""
    marker_path = directory / OVERLAY_MARKER
    is_same_row = bool(marker) and marker_path.is_file() and marker_path.read_bytes() == marker
    return is_same_row or not directory.exists()


def escape_formula(cell: object) -> object:
    """Prefix ``cell`` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell
