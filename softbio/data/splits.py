"""Person-disjoint splits for data without predefined ones."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from softbio.errors import DataError

#: Added to the variant of a benchmark that softbio re-split.
CUSTOM_SPLIT_NOTE = "not the benchmark's split"

_VALIDATION_FRACTION = 0.1


def assign_person_ids(names: Sequence[object]) -> NDArray[np.int64]:
    """Return an integer id for each of ``names``, ordered by the name's hash.

    The order is pseudo-random, independent of row order and nearly independent of the other names,
    so two copies of a dataset get nearly the same split.
    """
    digests = [hashlib.sha256(str(name).encode(errors="replace")).hexdigest() for name in names]
    return np.unique(digests, return_inverse=True)[1].astype(np.int64)


def split_people(people: NDArray[np.int64], fold: int = 0, fold_count: int = 5) -> NDArray[np.str_]:
    """Assign ``people`` to splits: fold ``fold`` to test, 10% to validation, the rest to train.

    >>> np.unique(split_people(np.arange(100)), return_counts=True)[1].tolist()
    [20, 70, 10]
    """
    unique_people, rank = np.unique(people, return_inverse=True)
    person_count = len(unique_people)
    if person_count < fold_count:
        raise DataError(
            f"{person_count} people cannot be split for training. Give at least {fold_count}; "
            "identical images count as one person."
        )
    start, stop = person_count * fold // fold_count, person_count * (fold + 1) // fold_count
    index, test_count = (rank - start) % person_count, stop - start
    held_out_count = test_count + max(1, round(person_count * _VALIDATION_FRACTION))
    return np.where(
        index < test_count, "test", np.where(index < held_out_count, "validation", "train")
    )


def rank_splits(splits: NDArray[np.str_]) -> NDArray[np.int64]:
    """Return 0 for train, 1 for validation and 2 otherwise: the order in which a run uses them."""
    return np.select([splits == "train", splits == "validation"], [0, 1], 2)


def add_validation_split(splits: NDArray[np.str_], people: NDArray[np.int64]) -> NDArray[np.str_]:
    """If ``splits`` has no validation rows, move 10% of the train ``people`` to validation."""
    if "validation" in splits:
        return splits
    train_people = np.unique(people[splits == "train"])
    moved_mask = np.isin(
        people, train_people[: max(1, round(len(train_people) * _VALIDATION_FRACTION))]
    )
    return np.where(moved_mask & (splits == "train"), "validation", splits)
