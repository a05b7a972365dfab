"""Labeled Faces in the Wild (LFW): news photos of faces, with a label of gender."""

from collections.abc import Sequence
from pathlib import Path

from softbio.data.dataset import Dataset
from softbio.data.delimited import read_columns
from softbio.data.files import find_file, find_images
from softbio.data.splits import assign_person_ids
from softbio.models.config import DataSource

_SOURCE = DataSource(
    name="LFW",
    variant="one photo a person",
    credit="Gary Huang, Manu Ramesh, Tamara Berg and Erik Learned-Miller (2007), with gender "
    "lists attributed to Mahmoud Afifi and Abdelrahman Abdelhamed (2017)",
    terms="research only",
)


def read_dataset(files: Sequence[Path], allow_missing: bool = False) -> Dataset:
    """Read ``labels.csv``. The labelled face is the one nearest the centre."""
    columns = read_columns(find_file(files, ["labels.csv"]), "file", "male", "split")
    paths, rows = find_images(files, [Path(name).stem for name in columns["file"]], allow_missing)
    return Dataset(
        kind="lfw",
        source=_SOURCE,
        attributes=["Male"],
        paths=paths,
        labels=(columns["male"][rows] == "1")[:, None],
        people=assign_person_ids([path.stem for path in paths]),
        splits=columns["split"][rows],
    )
