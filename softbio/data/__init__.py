"""Dataset readers, one module per dataset. Each returns a ``Dataset``."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from softbio.data import (
    ccp,
    celeba,
    cfpd,
    crops,
    custom,
    fairface,
    fashionpedia,
    hard_hats,
    lfw,
    masks,
    pa100k,
    peta,
    peta_original,
    utkface,
    voc,
)
from softbio.data.dataset import Dataset
from softbio.data.duplicates import drop_leaked_duplicates
from softbio.data.sources import Source, combine_sources
from softbio.errors import DataError
from softbio.files import list_files
from softbio.known_attributes import match_column
from softbio.models.config import Config, ModelConfig
from softbio.progress import log_message
from softbio.tasks import TaskName

_READERS_BY_DATASET = {
    "PETA": (peta, peta_original),
    "CelebA": (celeba,),
    "PA-100K": (pa100k,),
    "CCP": (ccp,),
    "CFPD": (cfpd,),
    "VOC": (voc,),
    "FairFace": (fairface,),
    "Fashionpedia": (fashionpedia,),
    "Hard Hat Workers": (hard_hats,),
}


def read_dataset(
    source: Path,
    task: TaskName | None = None,
    *,
    allow_missing: bool = False,
    ignore: Collection[str] = (),
) -> Dataset:
    """Read ``source``: a CSV file, or a directory whose dataset is detected from its file names."""
    if source.is_file():
        dataset = custom.read_dataset(source, allow_missing, ignore)
    elif source.is_dir():
        if ignore:
            raise DataError(f"--ignore applies to CSV columns, but {source} is a directory.")
        files = list_files(source)
        reader = masks if task == "segmentation" else _detect_reader(source, files)
        dataset = reader.read_dataset(files, allow_missing)
    else:
        raise DataError(
            f"{source} does not exist. Pass an extracted dataset directory or a CSV file."
        )
    if task and dataset.task != task:
        raise DataError(
            f"{source} has labels for {dataset.task}, but this model or recipe is for {task}. "
            "Pass other data, or another model or recipe."
        )
    return dataset


def read_sources(
    root: Path, sources: Sequence[Source], attributes: list[str], allow_missing: bool = False
) -> Dataset:
    """Read a recipe's ``sources`` from the directory ``root`` and combine them."""
    if missing := [source.path for source in sources if not (root / source.path).exists()]:
        raise DataError(
            f"{root} does not contain {missing[0]}. Set --data to the directory that contains "
            f"{', '.join(source.path for source in sources)}."
        )
    datasets = [
        _read_all_labels(root / source.path, allow_missing or source.allow_missing)
        for source in sources
    ]
    combined = combine_sources(sources, datasets, attributes)
    # A user's file may repeat another source's images. Benchmarks keep their published splits.
    return drop_leaked_duplicates(combined) if combined.user_mask.any() else combined


def read_for_model(
    source: Path, config: Config, *, allow_missing: bool = False, ignore: Collection[str] = ()
) -> Dataset:
    """Read evaluation data from ``source``: the sources of ``config.recipe``, or one dataset."""
    sources = [Source.model_validate(entry) for entry in config.recipe.get("sources", ())]
    if sources and isinstance(config, ModelConfig) and not source.is_file():
        scored_sources = [entry for entry in sources if entry.calibration_weight]
        missing = [entry.path for entry in scored_sources if not (source / entry.path).exists()]
        # A face model's first source has all of its labels, so it is sufficient alone.
        if not (config.face_frame and sources[0].path in missing):
            if 0 < len(missing) < len(scored_sources):
                log_message(
                    f"Warning: {source} does not contain {', '.join(missing)}. "
                    "Using the other sources."
                )
                scored_sources = [entry for entry in scored_sources if entry.path not in missing]
            return read_sources(source, scored_sources, config.outputs, allow_missing)
    dataset = read_dataset(source, config.task, allow_missing=allow_missing, ignore=ignore)
    if source.is_file() and isinstance(config, ModelConfig):
        column_names = dataset.attributes
        matched_names = (match_column(name, config.specs) or name for name in column_names)
        names = [
            matched_name if matched_name not in column_names else name
            for name, matched_name in zip(column_names, matched_names, strict=True)
        ]
        dataset = replace(dataset, attributes=names)
    return dataset


def _read_all_labels(path: Path, allow_missing: bool) -> Dataset:
    if path.is_dir() and _detect_reader(path, files := list_files(path)) is peta:
        return peta.read_dataset(files, allow_missing, peta.TOTAL_LABEL_COUNT)
    return read_dataset(path, allow_missing=allow_missing)


def _detect_reader(root: Path, files: list[Path]) -> ModuleType:
    names = {file.name.lower() for file in files}
    matches: dict[str, ModuleType] = {"UTKFace": utkface} if utkface.has_images(files) else {}
    for name, readers in _READERS_BY_DATASET.items():
        for reader in readers:
            if names & set(reader.LABEL_FILES):
                matches.setdefault(name, reader)
    if not matches and crops.INDEX_FILE in names:
        return crops
    if not matches and root.name.lower() == "lfw":
        return lfw
    if not matches:
        raise DataError(
            f"{root} contains neither PETA.mat nor PETA's Label.txt, CelebA's list_attr_celeba, "
            "PA-100K's annotation.mat or UTKFace's images. Pass an extracted dataset directory "
            "or a CSV file."
        )
    if len(matches) > 1:
        raise DataError(
            f"{root} contains {' and '.join(matches)}. Pass the directory of one dataset."
        )
    return next(iter(matches.values()))
