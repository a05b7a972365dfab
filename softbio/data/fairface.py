"""FairFace: faces from everyday photos, with perceived gender and one of nine age bands."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from softbio.data.dataset import AgeDataset
from softbio.data.delimited import read_columns
from softbio.data.files import describe_variant, find_file, find_images
from softbio.errors import DataError
from softbio.models.config import DataSource

LABEL_FILES = ("fairface_label_train.csv",)

_TEST_LABEL_FILE = "fairface_label_val.csv"
_OFFICIAL_SIZE = 97_698
# Every so many rows of the training file are held out for validation.
_VALIDATION_STRIDE = 16
# Each band's first and last year. A spreadsheet saves "3-9" and "10-19" as dates.
_BOUNDS_BY_BAND = {
    "0-2": (0, 2),
    "3-9": (3, 9),
    "03-Sep": (3, 9),
    "Oct-19": (10, 19),
    **{f"{start}-{start + 9}": (start, start + 9) for start in range(10, 70, 10)},
    "more than 70": (70, np.inf),
}


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> AgeDataset:
    """Read both label files. The published validation split becomes the test split."""
    paths: list[Path] = []
    tables = []
    for name, directory in ((LABEL_FILES[0], "train"), (_TEST_LABEL_FILE, "val")):
        columns = read_columns(find_file(files, [name]), "file", "age", "gender", "race")
        split_paths, rows = find_images(
            [file for file in files if file.parent.name == directory],
            [Path(file).stem for file in columns["file"]],
            allow_missing,
        )
        splits = np.where(np.array(rows) % _VALIDATION_STRIDE, "train", "validation")
        columns = {key: values[rows] for key, values in columns.items()}
        tables.append(columns | {"split": np.where(directory == "val", "test", splits)})
        paths += split_paths
    columns = {key: np.concatenate([table[key] for table in tables]) for key in tables[0]}
    if unknown_bands := set(columns["age"].tolist()) - _BOUNDS_BY_BAND.keys():
        raise DataError(
            f"FairFace's labels have the age {min(unknown_bands)!r}, expected a band such as "
            "20-29. Download them again, and do not save them from a spreadsheet."
        )
    return AgeDataset(
        kind="fairface",
        source=DataSource(
            name="FairFace",
            variant=describe_variant(paths, _OFFICIAL_SIZE),
            credit="Kimmo Karkkainen and Jungseock Joo (2021)",
            terms="CC BY 4.0",
        ),
        attributes=["Male"],
        paths=paths,
        labels=(columns["gender"] == "Male")[:, None],
        people=np.arange(len(paths)),
        splits=columns["split"],
        ages=np.full(len(paths), np.nan),
        age_bounds=np.array([_BOUNDS_BY_BAND[band] for band in columns["age"]], float),
        groups={"FairFace group": np.char.replace(columns["race"], "_", " or ")},
    )
