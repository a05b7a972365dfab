"""Keep byte-identical images out of different splits, where a model would be scored on recall."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from softbio.data.dataset import Dataset
from softbio.data.digests import hash_files
from softbio.data.splits import rank_splits
from softbio.progress import log_message


def group_duplicates(people: NDArray[np.int64], paths: Sequence[Path]) -> NDArray[np.int64]:
    """Merge the ids in ``people`` that share an image, transitively.

    A group takes the id of its first path. Ids decide the split, so taking the minimum would send
    large groups to test.
    """
    ids: list[int] = people.tolist()
    groups = DisjointSet(ids)
    id_by_digest: dict[str, int] = {}
    for person, digest in zip(ids, hash_files(paths), strict=True):
        groups.merge(person, id_by_digest.setdefault(digest, person))
    id_by_group: dict[int, int] = {}
    for _, person in sorted(zip(map(str, paths), ids, strict=True)):
        id_by_group.setdefault(groups[person], person)
    return np.array([id_by_group[groups[person]] for person in ids], np.int64)


def drop_leaked_duplicates(dataset: Dataset) -> Dataset:
    """Drop each row whose image is also in an earlier split, for splits that are already fixed."""
    indices = np.unique(hash_files(dataset.paths), return_inverse=True)[1]
    ranks = rank_splits(dataset.splits)
    min_ranks = np.full(len(dataset), ranks.max())
    np.minimum.at(min_ranks, indices, ranks)
    leak_mask = ranks > min_ranks[indices]
    if leak_mask.any():
        log_message(
            f"Left out {leak_mask.sum():,} validation or test images that have identical copies in "
            f"an earlier split, such as {dataset.paths[leak_mask.argmax()].name}."
        )
    return dataset.select_rows(np.flatnonzero(~leak_mask))
