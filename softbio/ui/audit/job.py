"""Run the Audit tab's job."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from gradio_client.utils import strip_invalid_filename_characters

from softbio.audit.labels import read_labels
from softbio.audit.results import Audit
from softbio.audit.run import build_slices, score_model
from softbio.data.custom import find_uploads
from softbio.data.sheet import Sheet
from softbio.errors import DataError
from softbio.inference.model import Model
from softbio.ui.audit.uploads import check_count
from softbio.ui.job_runner import ProgressCallback


def find_uploaded_images(sheet: Sheet, upload_root: Path) -> list[Path | None]:
    return find_uploads(sheet, upload_root, strip_invalid_filename_characters)


def run_audit(
    labels_path: Path,
    upload_root: Path,
    models: Sequence[Model],
    previous_audit: Audit | None,
    on_progress: ProgressCallback,
) -> Audit:
    """Score ``models`` on ``labels_path``. Scores of ``previous_audit`` on it are reused."""
    find_images = partial(find_uploaded_images, upload_root=upload_root)
    labels = read_labels(labels_path, models, allow_missing=True, find_images=find_images)
    if not labels.dataset.attributes:
        raise DataError("The labels have only ages. Add gender, or run `softbio evaluate`.")
    check_count(len(labels.files), "labelled rows")
    slices: dict[str, np.ndarray] = {}
    for column in labels.unmatched:
        with suppress(DataError):  # The column has more than MAX_SLICES values.
            slices |= build_slices(labels, [column])
    reusable_scores = {
        scores.model.name: scores
        for scores in (previous_audit.scores if previous_audit else [])
        if previous_audit and previous_audit.labels.dataset.paths == labels.dataset.paths
    }
    counter = count()

    def on_image() -> None:
        on_progress(next(counter) / len(labels.files) / len(models))

    scores = [
        reusable_scores.get(model.name) or score_model(model, labels, on_image) for model in models
    ]
    return Audit(labels, scores, slices)
