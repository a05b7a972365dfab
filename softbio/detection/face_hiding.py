"""Cover the faces in an image that is shown or saved. Models never receive the covered image."""

from collections.abc import Sequence

from softbio.detection.mtcnn import search_regions
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels

MISSED_FACES_NOTE = "A face that was not found stays visible."
HIDDEN_FACES_NOTE = f"Faces are covered. {MISSED_FACES_NOTE}"

_MIN_FACE_HEIGHT = 8
# Faces are searched from this fraction of a person's height.
_MIN_FACE_FRACTION = 1 / 16
# And from this fraction of a scene's longer side, which is 16 pixels of an annotated clip.
_MIN_SCENE_FACE_FRACTION = 1 / 48
# The cover extends this fraction of the face's size beyond each side.
_MARGIN_FRACTION = 0.15
_COVER_VALUE = 128


def cover_faces(pixels: Pixels, people: Sequence[Box] | None = None) -> Pixels:
    """Return a copy of ``pixels`` with an opaque box over each face. A blur could be inverted.

    Without ``people``, the image is one person's crop. With them it is a scene, which is searched
    in full for anyone whom the boxes miss, and inside each box for smaller faces.
    """
    full_fraction = _MIN_FACE_FRACTION if people is None else _MIN_SCENE_FACE_FRACTION
    fractions = [(box, _MIN_FACE_FRACTION) for box in people or ()]
    regions = [
        (box, max(_MIN_FACE_HEIGHT, fraction * max(box.width, box.height)))
        for box, fraction in [(Box.from_image(pixels), full_fraction), *fractions]
    ]
    covered = pixels.copy()
    for face in search_regions(pixels, regions):
        x0, y0, x1, y1 = face.box
        x, y = _MARGIN_FRACTION * face.box.width, _MARGIN_FRACTION * face.box.height
        cover = Box.clip((x0 - x, y0 - y, x1 + x, y1 + y), pixels.shape[1], pixels.shape[0])
        cover.crop_image(covered)[:] = _COVER_VALUE
    return covered
