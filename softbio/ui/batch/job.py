"""Run the Batch tab's job, and write its output files."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from softbio.detection.subjects import Framing
from softbio.files import to_safe_filename
from softbio.imaging.boxes import Box
from softbio.imaging.encode import render_image_tag
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels
from softbio.inference.batch import Row, analyze_files
from softbio.inference.model import Model
from softbio.inference.results import Subject
from softbio.reporting.batch_output import Format, RowWriter, save_overlays

_FORMAT_LABELS: dict[Format, str] = {"csv": "CSV", "jsonl": "JSON Lines"}
_THUMBNAIL_SIZE = 170
_BOX_COLOUR = (240, 228, 66)

# GPU lease duration: model loading time plus a per-image time, up to a maximum. ZeroGPU requires
# 1.5 times the requested duration, and an anonymous user's quota is 120 seconds per day.
_STARTUP_SECONDS = 15
_SECONDS_PER_IMAGE = 0.3
_MAX_GPU_SECONDS = 75


@dataclass(frozen=True)
class BatchRequest:
    files: list[Path]
    models: list[str]
    rule: str
    overlays: bool
    hide_faces: bool
    framing: Framing

    @property
    def gpu_seconds(self) -> int:
        return min(_MAX_GPU_SECONDS, round(_STARTUP_SECONDS + _SECONDS_PER_IMAGE * len(self.files)))


class PersonCard(NamedTuple):
    """The display data of one output row."""

    #: Index into ``BatchRequest.files``.
    file_index: int
    file: str
    number: int
    text: str
    #: Labels of the attributes that at least one model predicts as present.
    positive_labels: frozenset[str]
    #: An HTML image tag that shows the person's box in the photo.
    thumbnail: str


@dataclass
class BatchResult:
    people: list[PersonCard] = field(default_factory=list)
    #: Names of the files without detections.
    empty_files: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    #: Output paths by label.
    downloads: dict[str, Path] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(len(person.thumbnail) + 1_000 for person in self.people)


def make_unique_names(files: Sequence[Path]) -> list[str]:
    """Return a unique name for each of ``files``. Duplicates are numbered in input order.

    >>> make_unique_names([Path("a/x.png"), Path("b/x.png"), Path("x (2).png")])
    ['x.png', 'x (3).png', 'x (2).png']
    """
    names: list[str] = []
    original_names = {file.name for file in files}
    for file in files:
        numbered = (f"{file.stem} ({number}){file.suffix}" for number in count(2))
        available = (name for name in numbered if name not in original_names and name not in names)
        names.append(next(available) if file.name in names else file.name)
    return names


def open_tables(
    stack: ExitStack, output_stem: Path, models: Sequence[Model]
) -> tuple[dict[str, Path], list[RowWriter]]:
    """Open a table in each format on ``stack``. Return their paths by label, and their writers."""
    paths, writers = {}, []
    for output_format, label in _FORMAT_LABELS.items():
        path = paths[label] = Path(f"{output_stem}.{output_format}")
        stream = stack.enter_context(path.open("w", encoding="utf-8", newline=""))
        writers.append(RowWriter(stream, output_format, models))
    return paths, writers


def run_batch(
    request: BatchRequest,
    models: Sequence[Model],
    output_directory: Path,
    on_progress: Callable[[float], None],
) -> BatchResult:
    """Write the tables of ``request`` and any overlay archive to the empty ``output_directory``."""
    files, result = request.files, BatchResult()
    paths_by_name = dict(zip(make_unique_names(files), files, strict=True))
    suffix = f"-and-{len(files) - 1}-more" if len(files) > 1 else ""
    output_stem = output_directory / f"{to_safe_filename(files[0].stem)}{suffix}-people"
    overlay_directory = output_directory / "overlays"

    def iter_files() -> Iterator[tuple[Path, str]]:
        for index, (name, path) in enumerate(paths_by_name.items()):
            on_progress(index / len(files))
            yield path, name

    with ExitStack() as stack:
        result.downloads, writers = open_tables(stack, output_stem, models)
        for row in analyze_files(iter_files(), models, request.framing):
            if row.error:  # The message has the stored name, which other files may share.
                stored_name = paths_by_name.get(row.file, Path(row.file)).name
                message = row.error.replace(repr(stored_name), repr(row.file))
                result.errors.append(message)
                row = replace(row, error=message)
            elif row.subject and row.photo is not None:
                result.people.append(_build_person_card(row, row.subject, row.photo))
            else:
                result.empty_files.append(
                    " ".join([row.file, *(f"({note})" for note in row.notes)])
                )
            if request.overlays:
                row = save_overlays(row, overlay_directory, hide_faces=request.hide_faces)
            for writer in writers:
                writer.write(row)
    if overlay_directory.exists():
        archive = shutil.make_archive(f"{output_stem}-overlays", "zip", overlay_directory)
        result.downloads["Overlays"] = Path(archive)
        shutil.rmtree(overlay_directory)
    return result


def _build_person_card(row: Row, subject: Subject, photo: Pixels) -> PersonCard:
    results = subject.results.values()
    ages = [
        "age unclear" if result.age.has_wide_interval else result.age.summary
        for result in results
        if result.age
    ]
    regression_summaries = [
        f"{result.get_label(name)} {result.format_prediction(name)}"
        for result in results
        for name in result.regression
    ]
    description = (
        "; ".join(filter(None, [subject.description, *ages, *regression_summaries]))
        or "no clear description"
    )
    text = ". ".join(
        [description[0].upper() + description[1:], *(row.notes if row.person == 1 else ())]
    )
    predictions = (prediction for result in results for prediction in result.attributes.values())
    positive_labels = frozenset(
        prediction.label
        for prediction in predictions
        if prediction.verdict == "yes" and prediction.spec.shown_by_default
    )
    thumbnail = render_image_tag(
        _draw_thumbnail(photo, subject.box), f"Person {row.person} of {row.file}"
    )
    return PersonCard(row.index, row.file, row.person or 1, text, positive_labels, thumbnail)


def _draw_thumbnail(photo: Pixels, box: Box) -> Pixels:
    """Return a thumbnail of the region of ``photo`` around ``box``, with the box drawn on it."""
    (x, y), radius = box.centre, 0.75 * max(box.width, box.height)
    region = Box.clip(
        (x - radius, y - radius, x + radius, y + radius), photo.shape[1], photo.shape[0]
    )
    thumbnail = resize_to_fit(region.crop_image(photo), _THUMBNAIL_SIZE).copy()
    corners = (
        np.reshape(box.shift_by(-region.x0, -region.y0), (2, 2)) * len(thumbnail) // region.height
    )
    cv2.rectangle(
        thumbnail,
        corners[0].tolist(),
        (corners[1] - 1).tolist(),
        _BOX_COLOUR,
        2 if len(thumbnail) > 120 else 1,
    )
    return thumbnail
