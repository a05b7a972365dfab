"""Hash file contents, which identify an image wherever it is stored and whatever its name."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path

from softbio.files import hash_file

# One task per small file would spend more time in the executor than in hashing.
_FILES_PER_TASK = 256


def hash_files(paths: Iterable[Path]) -> list[str]:
    """Return the hexadecimal SHA-256 of each file. Timestamps are never trusted."""
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        batches = executor.map(_hash_batch, batched(paths, _FILES_PER_TASK))
        return list(chain.from_iterable(batches))


def _hash_batch(paths: Iterable[Path]) -> list[str]:
    return list(map(hash_file, paths))
