"""The dataset that every reader returns."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, override

import numpy as np
from numpy.typing import NDArray

from softbio.attributes import VISIBILITY_OUTPUTS
from softbio.data.digests import hash_files
from softbio.data.garments import GarmentMask, Garments
from softbio.errors import DataError
from softbio.imaging.align import FaceFrame, align_face
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels, read_image
from softbio.models.config import DataSource, Origin
from softbio.progress import show_progress
from softbio.tasks import TaskName

_DATASET_LEVEL_FIELDS = (
    "kind",
    "source",
    "attributes",
    "face_frame",
    "sources",
    "specs",
    "has_hashed_split",
)
# Excluded from the fingerprint. The names of all other fields are hashed, so renaming one
# invalidates caches and checkpoints.
_PROVENANCE_FIELDS = ("kind", "source", "sources", "has_hashed_split")


class PersonMask(NamedTuple):
    """A mask file whose nonzero pixels are people, and the image region to use."""

    path: Path
    region: Box | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """A table with one row per image."""

    #: The reader's name, which is also that of the default recipe.
    kind: str
    source: DataSource
    attributes: list[str]
    paths: list[Path]
    #: Images x attributes. False wherever ``label_mask`` is false.
    labels: NDArray[np.bool_]
    #: The person id of each image.
    people: NDArray[np.int64]
    #: "train", "validation" or "test".
    splits: NDArray[np.str_]
    face_frame: FaceFrame | None = None
    #: N x 5 x 2: the landmarks that ``read_image`` aligns to ``face_frame``. NaN if pre-aligned.
    landmarks: NDArray[np.float64] | None = None
    #: Images x attributes, true where a label is missing. None if no label is missing.
    unknown: NDArray[np.bool_] | None = None
    #: Columns used only to slice results, never as training targets.
    groups: dict[str, NDArray[np.str_]] = field(default_factory=dict)
    outlines: list[PersonMask] | None = None
    #: Each image's garment regions, keyed by the names in ``attributes``, where annotated.
    garments: Sequence[Garments | None] | None = None
    #: Images x attributes in [0, 1] or NaN, if there are pseudo-labels. Used only in training.
    soft_labels: NDArray[np.float32] | None = None
    #: For a combined dataset: its sources, and each row's index into them.
    sources: tuple[DataSource, ...] = ()
    source_index: NDArray[np.int64] | None = None
    #: Each row's sampling weight within its source, and its calibration weight.
    sampling_weights: NDArray[np.float64] | None = None
    calibration_weights: NDArray[np.float64] | None = None
    #: Whether softbio assigned the splits, by a hash that depends on the file paths.
    has_hashed_split: bool = False
    #: The ``AttributeSpec`` fields that the label file defines, by attribute.
    specs: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def task(self) -> TaskName:
        return "segmentation" if self.outlines else "attributes"

    @property
    def label_mask(self) -> NDArray[np.bool_]:
        return np.ones_like(self.labels) if self.unknown is None else ~self.unknown

    @property
    def targets(self) -> NDArray[np.float32]:
        """Each label from 0 to 1, and NaN where it is unknown."""
        if self.soft_labels is not None:
            return self.soft_labels.copy()
        return np.where(self.label_mask, self.labels, np.nan).astype(np.float32)

    @property
    def source_indices(self) -> NDArray[np.int64]:
        """Each row's index in ``source_names``, or 0 for a single data set."""
        return np.zeros(len(self), np.int64) if self.source_index is None else self.source_index

    @property
    def user_mask(self) -> NDArray[np.bool_]:
        """The rows that come from a user's file of labels."""
        sources = self.sources or (self.source,)
        return np.array([source.is_custom for source in sources])[self.source_indices]

    @property
    def origin(self) -> Origin:
        """The ``origin`` of a model that is trained on this dataset."""
        if not self.source.is_custom:
            return "public"
        return "mixed" if self.sources else "custom"

    @property
    def benchmark_mask(self) -> NDArray[np.bool_]:
        """The rows used for a model's headline metrics. For faces, those of the first source."""
        return self.source_indices == 0 if self.face_frame else np.ones(len(self), bool)

    @property
    def benchmark_title(self) -> str:
        return (self.sources[0] if self.face_frame and self.sources else self.source).title

    @property
    def source_names(self) -> tuple[str, ...]:
        return tuple(source.name for source in self.sources)

    def require_ages(self) -> "AgeDataset":
        """Return ``self`` if it is an ``AgeDataset``, and otherwise raise ``DataError``."""
        if not isinstance(self, AgeDataset):
            raise DataError(f"{self.source.name} has no age labels. Pass UTKFace or a manifest.")
        return self

    def read_image(self, row: int) -> Pixels:
        """Read the image at ``row``, aligned to ``face_frame`` if it has landmarks."""
        pixels = read_image(self.paths[row])
        if self.face_frame and self.landmarks is not None and self.landmarks[row].max() >= 0:
            return align_face(pixels, self.landmarks[row], self.face_frame)
        return pixels

    def iter_images(self, description: str) -> Iterator[Pixels]:
        """Yield every image, with a progress bar labelled ``description``."""
        return map(self.read_image, show_progress(range(len(self)), description, unit="image"))

    def compute_fingerprint(self) -> str:
        """Return a cache key that changes with any image, mask, box, label or split.

        Files are hashed by content, so the key survives moving or renaming them.
        """
        files: list[Path] = []

        def encode_value(value: Any) -> Any:
            if isinstance(value, Path):
                files.append(value)
                return "file"
            if isinstance(value, np.ndarray):
                if value.dtype.kind == "U":  # Its bytes depend on the dtype's width.
                    return value.tolist()
                return value.shape, hashlib.sha256(value.tobytes()).hexdigest()
            if isinstance(value, GarmentMask):
                return value.path, value.classes
            return repr(value)

        content = {k: v for k, v in vars(self).items() if k not in _PROVENANCE_FIELDS}
        digest = hashlib.sha256(json.dumps(content, default=encode_value).encode())
        digest.update("".join(hash_files(files)).encode())
        return digest.hexdigest()

    def select_rows(self, rows: NDArray[np.intp]) -> Self:
        def select_values(column: Any) -> Any:
            if isinstance(column, dict):
                return {name: values[rows] for name, values in column.items()}
            if isinstance(column, list):
                return [column[row] for row in rows]
            return None if column is None else column[rows]

        names = [name for name in vars(self) if name not in _DATASET_LEVEL_FIELDS]
        return replace(self, **{name: select_values(getattr(self, name)) for name in names})

    def get_split(self, name: str) -> Self:
        rows = np.flatnonzero(self.splits == name)
        if not len(rows):
            raise DataError(f"The {name} split of {self.source.name} is empty. Add images to it.")
        return self.select_rows(rows)

    def get_unseen_mask(self, name: str) -> NDArray[np.bool_]:
        """Return, for each row of split ``name``, whether its person is in no earlier split."""
        earlier_splits = ["train", "validation"] if name == "test" else ["train"]
        seen_people = self.people[np.isin(self.splits, earlier_splits)]
        return ~np.isin(self.people[self.splits == name], seen_people)

    def select_attributes(self, attributes: list[str]) -> Self:
        """Select the columns ``attributes``, in order. Absent visibility labels are masked."""
        missing = [
            name for name in attributes if name not in (*self.attributes, *VISIBILITY_OUTPUTS)
        ]
        if missing:
            raise DataError(
                f"{self.source.name} has no labels for {len(missing)} of the model's attributes, "
                f"such as {missing[0]}. Pass the dataset that the model was trained on."
            )
        columns = [
            self.attributes.index(name) if name in self.attributes else -1 for name in attributes
        ]

        def select_columns(values: np.ndarray, fill_value: float) -> Any:
            return np.pad(values, ((0, 0), (0, 1)), constant_values=fill_value)[:, columns]

        soft_labels = None if self.soft_labels is None else select_columns(self.soft_labels, np.nan)
        return replace(
            self,
            attributes=attributes,
            labels=select_columns(self.labels, False),
            unknown=select_columns(~self.label_mask, True),
            soft_labels=soft_labels,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class AgeDataset(Dataset):
    """Faces with age labels."""

    #: In years, and NaN where unknown.
    ages: NDArray[np.float64]
    #: N x 2: the first and last year of each age band, and NaN for a face without one.
    age_bounds: NDArray[np.float64] | None = None
    #: Measured distances. Without them, distance is simulated.
    metres: NDArray[np.float64] | None = None
    #: Categorical training targets, by column; "" where unknown.
    categories: dict[str, NDArray[np.str_]] = field(default_factory=dict)

    @property
    @override
    def task(self) -> TaskName:
        return "age"

    @property
    def age_bands(self) -> NDArray[np.float64]:
        """``age_bounds``, also if no face has a band."""
        return np.full((len(self), 2), np.nan) if self.age_bounds is None else self.age_bounds
