"""Align a dataset's faces to a model's ``FaceFrame``, as ``analyze`` does for a photo."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from softbio.data.dataset import Dataset
from softbio.detection.mtcnn import find_faces
from softbio.errors import DataError
from softbio.files import write_atomically
from softbio.imaging.align import FaceFrame
from softbio.imaging.read import read_image
from softbio.progress import show_progress
from softbio.resources import get_cache_directory


def align_dataset(dataset: Dataset, frame: FaceFrame) -> Dataset:
    """Add the landmarks that align each image to ``frame``. Drop images without a usable face.

    A label applies to the face nearest the centre. An unlabelled image must contain exactly one
    face, because the teacher labels the full image.
    """
    if dataset.face_frame:
        points = np.nan if dataset.face_frame == frame else np.array(dataset.face_frame.landmarks)
        landmarks = np.full((len(dataset), 5, 2), points)
        return replace(dataset, face_frame=frame, landmarks=landmarks)
    landmarks, face_counts = _find_central_faces(dataset)
    rows = np.flatnonzero((face_counts == 1) | ((face_counts > 1) & dataset.label_mask.any(1)))
    if not len(rows):
        raise DataError(f"No face was detected in {dataset.source.name}. Remove that source.")
    return replace(dataset, face_frame=frame, landmarks=landmarks).select_rows(rows)


def _find_central_faces(dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return N x 5 x 2 landmarks and the face count per image. The result is cached on disk."""
    cache_path = get_cache_directory() / f"faces-{dataset.compute_fingerprint()[:16]}.npz"
    if not cache_path.exists():
        paths = show_progress(dataset.paths, f"Finding the faces of {dataset.source.name}")
        landmarks, face_counts = zip(*map(_find_central_face, paths), strict=True)
        with write_atomically(cache_path) as temporary_path:
            np.savez(temporary_path, landmarks=landmarks, counts=face_counts)
    with np.load(cache_path) as arrays:
        return arrays["landmarks"], arrays["counts"]


def _find_central_face(path: Path) -> tuple[np.ndarray, int]:
    pixels = read_image(path)
    centre, faces = np.array(pixels.shape[1::-1]) / 2, find_faces(pixels)
    face = min(faces, key=lambda face: np.hypot(*(face.box.centre - centre)), default=None)
    return face.landmarks if face else np.zeros((5, 2)), len(faces)
