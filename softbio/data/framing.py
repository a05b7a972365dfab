"""Estimate the framing of a user's images, so that inference inputs can match it."""

from dataclasses import replace

import numpy as np

from softbio.data import utkface
from softbio.data.dataset import AgeDataset, Dataset
from softbio.detection.mtcnn import find_faces
from softbio.errors import DataError
from softbio.imaging.align import FaceFrame
from softbio.imaging.preprocess import resize
from softbio.imaging.read import read_image
from softbio.progress import log_message

_SAMPLE_SIZE = 40
_FRAME_HEIGHT = 200
#: An image is a face crop if the face box spans at least this fraction of its height.
MIN_FACE_CROP_FRACTION = 0.3


def add_face_frame(dataset: Dataset) -> Dataset:
    """Set ``dataset.face_frame`` to the median landmarks if most images are face crops."""
    if dataset.kind not in ("own-bodies", "manifest"):
        return dataset
    train = dataset.get_split("train")
    order = np.argsort(train.people, kind="stable")
    if isinstance(train, AgeDataset) and train.metres is not None:
        # The nearest faces are the easiest to detect.
        order = order[train.metres[order] <= np.median(train.metres)]
    images = [read_image(train.paths[row]) for row in order[:: -(-len(order) // _SAMPLE_SIZE)]]
    aspect_ratio = np.median([image.shape[1] / image.shape[0] for image in images])
    width = round(_FRAME_HEIGHT * float(aspect_ratio))
    detections = [find_faces(resize(image, width, _FRAME_HEIGHT)) for image in images]
    faces = [
        max(candidates, key=lambda face: face.box.area) for candidates in detections if candidates
    ]
    large_landmarks = [
        face.landmarks
        for face in faces
        if face.box.height >= MIN_FACE_CROP_FRACTION * _FRAME_HEIGHT
    ]
    if len(large_landmarks) * 2 >= len(images):
        log_message("The images are face crops. Faces in photos will be aligned to match them.")
        landmarks = np.median(large_landmarks, 0).round(1).tolist()
        frame = FaceFrame(width=width, height=_FRAME_HEIGHT, landmarks=landmarks)
        return replace(
            dataset, kind=dataset.kind.replace("own-bodies", "own-faces"), face_frame=frame
        )
    if dataset.task == "attributes":
        log_message("The images are not face crops, so each is treated as one full-body crop.")
        return dataset
    if (len(faces) - len(large_landmarks)) * 2 >= len(images) or not 0.6 <= aspect_ratio <= 1.5:
        raise DataError(
            f"Most images of {dataset.source.name} show more than a face. Crop each to its face."
        )
    log_message(
        "Warning: few faces were detected. Assuming that the images are framed like UTKFace's."
    )
    return replace(dataset, face_frame=utkface.FRAME)
