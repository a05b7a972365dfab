"""Label correction on the Audit tab, and the gallery of a file's soft labels.

Each correction is a key of its own in the tab's state, so that quick clicks all count.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from softbio.audit import html
from softbio.audit.corrections import Corrections, parse_label_columns
from softbio.data.box_columns import find_box_columns
from softbio.data.digests import hash_files
from softbio.data.sheet import Sheet, read_sheet
from softbio.detection.face_hiding import cover_faces
from softbio.errors import PictureError
from softbio.imaging.encode import render_image_tag
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import read_image
from softbio.inference.model import Model
from softbio.known_attributes import match_column
from softbio.ui.audit.job import find_uploaded_images

_QUEUE_SIZE = 12
_THUMBNAIL_SIZE = 190
_DOWNLOAD_BUTTON = (
    """<button class="link" data-overrides='{"download": "labels"}'>Download labels</button>"""
)


@dataclass(frozen=True, eq=False)
class LabelFile:
    """An uploaded label file."""

    sheet: Sheet
    digest: str
    values: dict[str, np.ndarray]
    #: The row index and column of each soft label that has an image, the least confident first.
    soft_labels: list[tuple[int, str]]
    paths: list[Path | None]

    @classmethod
    def read(cls, path: Path, upload_root: Path) -> "LabelFile":
        sheet = read_sheet(path)
        values, paths = parse_label_columns(sheet), find_uploaded_images(sheet, upload_root)
        # With boxes, an image does not show whom a label is about.
        soft_labels = sorted(
            (abs(column[row] - 0.5), row, name)
            for name, column in ({} if find_box_columns(sheet) else values).items()
            for row in np.flatnonzero((column > 0) & (column < 1)).tolist()
            if paths[row]
        )
        return cls(
            sheet, hash_files([path])[0][:12], values, [key[1:] for key in soft_labels], paths
        )

    @property
    def nbytes(self) -> int:
        return 100 * len(self.paths) * len(self.sheet.columns)

    def needs_review_first(self, models: Sequence[Model]) -> bool:
        """Return whether it has soft labels, and no yes or no for one of ``models``."""
        names = [name for name, column in self.values.items() if np.isin(column, (0, 1)).any()]
        return bool(self.soft_labels) and not all(
            any(match_column(name, model.config.specs) for name in names) for model in models
        )

    def get_corrections(self, state: Mapping[str, Any]) -> Corrections:
        """Return the corrections in ``state`` that belong to this file."""
        corrections, row_numbers = {}, {str(number) for number in self.sheet.row_numbers}
        for key, label in state.items():
            match key.split(":", 2):
                case [self.digest, number, column] if (
                    number in row_numbers and column in self.values
                ):
                    corrections[int(number), column] = bool(label)
        return corrections

    def render_button(self, row_number: int, column: str, label: bool, text: str) -> str:
        overrides = escape(json.dumps({f"{self.digest}:{row_number}:{column}": label}))
        return f'<button class="link relabel" data-overrides="{overrides}">{text}</button>'

    def render_review(self, corrections: Corrections, hide_faces: bool) -> str:
        """Render the link to the corrected file, and the next soft labels to decide."""
        content = ""
        if corrections:
            content = f"<p>Labels that you have set: {len(corrections):,}. {_DOWNLOAD_BUTTON}</p>"
        numbers = self.sheet.row_numbers
        pending = [
            (row, name) for row, name in self.soft_labels if (numbers[row], name) not in corrections
        ]
        if pending:
            cards = "".join(self._render_card(*key, hide_faces) for key in pending[:_QUEUE_SIZE])
            content += (
                f"<h2>Model-labelled, the least sure first: {len(pending):,} left</h2>"
                f'<div class="cases">{cards}</div>'
            )
        return content

    def _render_card(self, row: int, column: str, hide_faces: bool) -> str:
        name, image = self.sheet.columns[self.sheet.image_column][row], ""
        with suppress(PictureError):
            pixels = read_image(str(self.paths[row]))
            pixels = resize_to_fit(cover_faces(pixels) if hide_faces else pixels, _THUMBNAIL_SIZE)
            image = render_image_tag(pixels, name)
        buttons = " ".join(
            self.render_button(self.sheet.row_numbers[row], column, label, text)
            for label, text in ((True, "Yes"), (False, "No"))
        )
        caption = f"{escape(column)}, {self.values[column][row]:.0%}: {buttons}"
        return html.render_card([f"<span>{image}{caption}</span>"], name)
