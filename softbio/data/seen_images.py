"""Record the user images that a model was fitted on, so that it is never scored on them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from softbio.data.dataset import Dataset
from softbio.data.digests import hash_files
from softbio.data.splits import rank_splits
from softbio.errors import DataError
from softbio.models.config import Config
from softbio.progress import log_message

_DIGEST_LENGTH = 12


def record_seen_images(config: Config, dataset: Dataset, *splits: str) -> Config:
    """Add the digests of the user images in ``splits`` to ``config.seen``.

    Benchmark images are not recorded, because their splits are fixed.
    """
    if not dataset.user_mask.any() or not config.is_seen_complete:
        return config
    digests_by_split = dict(config.seen)
    for split in splits:
        rows = np.flatnonzero(dataset.user_mask & (dataset.splits == split))
        digests = {
            *digests_by_split.get(split, "").split(),
            *_hash_images(dataset.select_rows(rows).paths),
        }
        digests_by_split[split] = " ".join(sorted(digests))
    return config.model_copy(update={"seen": digests_by_split})


def restore_splits(config: Config, dataset: Dataset, unseen_split: str | None) -> Dataset:
    """Assign each image in ``config.seen`` to its recorded split.

    If ``dataset`` has a hashed split and ``unseen_split`` is set, all other images go to
    ``unseen_split``.
    """
    recorded_splits, fallback_splits = _get_recorded_splits(config, dataset), dataset.splits
    if dataset.has_hashed_split and config.is_seen_complete:
        if config.origin == "imported":  # It trains on none of them.
            fallback_splits = np.where(fallback_splits == "train", "validation", fallback_splits)
        if unseen_split:
            fallback_splits = np.full(len(dataset), unseen_split)
    return replace(
        dataset, splits=np.where(recorded_splits == "", fallback_splits, recorded_splits)
    )


def remove_parent_leakage(parent: Config, dataset: Dataset) -> Dataset:
    """Remove people whose images ``parent`` has seen from splits later than the recorded one.

    A hashed split moves them to the recorded split. An explicit split drops their rows instead, so
    that no image that the user held out is trained on.
    """
    recorded_splits, splits = _get_recorded_splits(parent, dataset), dataset.splits
    for split in ("validation", "train"):
        splits = np.where(
            np.isin(dataset.people, dataset.people[recorded_splits == split]), split, splits
        )
    leak_mask = rank_splits(splits) < rank_splits(dataset.splits)
    if not leak_mask.any():
        return dataset
    if dataset.has_hashed_split:
        result = replace(dataset, splits=splits)
    else:
        result = dataset.select_rows(np.flatnonzero(~leak_mask))
    if empty_splits := set(dataset.splits) - set(result.splits):
        raise DataError(
            f"The start model has seen every {min(empty_splits)} image of {dataset.source.name}. "
            "Add images that it has not seen, or start from another model."
        )
    log_message(
        f"{leak_mask.sum():,} images are left out of validation and test: the start model has "
        "seen them, or other images of the same people."
    )
    return result


def _get_recorded_splits(config: Config, dataset: Dataset) -> NDArray[np.str_]:
    """Return the earliest split in which the model saw each row's image, or "" if it never did."""
    if not config.is_seen_complete and dataset.user_mask.any():
        log_message(
            "Warning: this model does not record its images, so the file is split as for "
            "training. If the file or its images have moved, train the model again."
        )
    split_by_digest = {
        digest: split
        for split in ("validation", "train")
        for digest in config.seen.get(split, "").split()
    }
    if not split_by_digest:
        return np.full(len(dataset), "")
    return np.array([split_by_digest.get(digest, "") for digest in _hash_images(dataset.paths)])


def _hash_images(paths: Sequence[Path]) -> list[str]:
    return [digest[:_DIGEST_LENGTH] for digest in hash_files(paths)]
