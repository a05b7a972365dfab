"""Decode a split's images once, into a memory-mapped cache file."""

import hashlib
import io
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from softbio.batching import map_batches
from softbio.data.dataset import Dataset
from softbio.files import write_atomically
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import Pixels, read_image
from softbio.progress import show_progress

# Each thread holds one full-size image.
_MAX_THREADS = 16
_CHUNK_SIZE = 256


def load_canvases(dataset: Dataset, preprocessing: Preprocessing, work_directory: Path) -> Pixels:
    """Return N x H x W x 3 canvases."""

    def read_canvas(row: int) -> Pixels:
        return preprocessing.to_canvas(dataset.read_image(row))

    return load_cached_images(dataset, preprocessing, read_canvas, work_directory)


def check_readable(dataset: Dataset, work_directory: Path) -> None:
    """Decode every image of ``dataset``, so that a corrupt file fails before training."""
    load_cached_images(
        dataset, None, lambda row: read_image(dataset.paths[row])[0, 0], work_directory
    )


def load_cached_images(
    dataset: Dataset, settings: object, decode: Callable[[int], Pixels], work_directory: Path
) -> Pixels:
    """Stack the result of ``decode`` for each row, cached in ``work_directory`` for resuming.

    The cache key covers ``dataset`` and ``settings``. ``decode`` is called from several threads.
    """
    key = hashlib.sha256(repr((dataset.compute_fingerprint(), settings)).encode()).hexdigest()[:16]
    cache_path = work_directory / f"pictures-{key}.npy"
    if not cache_path.exists():
        with write_atomically(cache_path) as temporary_path:
            _decode_to_file(decode, len(dataset), temporary_path)
    return np.asarray(np.load(cache_path, mmap_mode="r"))


def save_array(path: Path, array: np.ndarray) -> None:
    """Write ``array`` to ``path`` atomically. NumPy's own writer omits a full disk's errno."""
    np.save(buffer := io.BytesIO(), array)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def _decode_to_file(decode: Callable[[int], Pixels], row_count: int, path: Path) -> None:
    """Write a .npy file sequentially: on a full disk, writing to a memory map raises SIGBUS."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (row_count, *decode(0).shape)}
    executor = ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1))
    # One chunk is decoded at a time, which bounds memory if the disk is slow.
    images = map_batches(lambda rows: executor.map(decode, rows), range(row_count), _CHUNK_SIZE)
    try:
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for image in show_progress(images, "Decoding", total=row_count, unit="image"):
                file.write(np.asarray(image, np.uint8).tobytes())
    finally:
        executor.shutdown(cancel_futures=True)
