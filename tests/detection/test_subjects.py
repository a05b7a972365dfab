import numpy as np
import pytest

from softbio.attributes import Part
from softbio.detection.faces import assign_faces
from softbio.detection.mtcnn import Face
from softbio.detection.visibility import estimate_visible_parts
from softbio.imaging.boxes import Box


@pytest.mark.parametrize(
    ("person", "face", "parts"),
    [
        (Box(0, 100, 250, 900), None, set(Part)),
        (Box(0, 100, 500, 900), None, set(Part)),  # striding
        (Box(0, 400, 180, 900), Box(60, 410, 130, 500), set(Part)),  # a child
        (Box(0, 600, 330, 1000), None, {Part.HEAD, Part.TORSO}),  # to the chest, from behind
        (Box(0, 600, 330, 1000), Box(110, 620, 210, 750), {Part.HEAD, Part.TORSO}),
        (Box(0, 300, 330, 700), Box(110, 320, 210, 450), {Part.HEAD, Part.TORSO}),  # at a desk
        (Box(0, 250, 300, 1000), None, {Part.HEAD, Part.TORSO, Part.LEGS}),  # to the knees
        (Box(0, 0, 800, 1000), Box(150, 150, 650, 850), {Part.HEAD}),
        (Box(0, 0, 300, 450), None, {Part.LEGS, Part.FEET}),
    ],
)
def test_estimate_visible_parts(person, face, parts):
    assert estimate_visible_parts(person, face, 1000) == parts


def test_assign_faces_selects_nearest_head():
    adult, child, faceless = Box(0, 0, 200, 600), Box(50, 250, 170, 600), Box(300, 0, 400, 600)
    child_face, adult_face = (
        Face(Box(80, y, 130, y + 60), 1.0, np.zeros((5, 2))) for y in (260, 10)
    )
    assert assign_faces([adult, child, faceless], [child_face, adult_face]) == [
        adult_face,
        child_face,
        None,
    ]
    assert assign_faces([adult, child], [child_face]) == [None, child_face]
