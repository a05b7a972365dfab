"""Detect faces in the head regions of person boxes, and assign each face to a person."""

from collections.abc import Iterable, Sequence

import numpy as np

from softbio.detection.mtcnn import Face, search_regions
from softbio.detection.settings import (
    FACE_SEARCH_FRACTION,
    HEAD_FRACTION,
    HEAD_MARGIN_FRACTION,
    MAX_BODY_TO_FACE_RATIO,
    MIN_BODY_TO_FACE_RATIO,
)
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels


def find_faces_in_head_regions(
    pixels: Pixels, people: Sequence[Box], min_height: int
) -> list[Face]:
    """Detect faces from about ``min_height`` pixels in the top of each box in ``people``.

    The regions are cropped from ``pixels`` at full resolution.
    """
    regions = []
    for person in people:
        longer_side, min_search_height = (
            max(person.width, person.height),
            FACE_SEARCH_FRACTION * min_height,
        )
        if (
            person.height >= 2 * person.width
            and person.height < MIN_BODY_TO_FACE_RATIO * min_height
        ):
            continue
        margin = HEAD_MARGIN_FRACTION * longer_side
        head_height = min(person.height, max(person.width, HEAD_FRACTION * person.height))
        corners = (
            person.x0 - margin,
            person.y0 - margin,
            person.x1 + margin,
            person.y0 + head_height + margin,
        )
        region = Box.clip(corners, pixels.shape[1], pixels.shape[0])
        regions.append((region, max(min_search_height, longer_side / MAX_BODY_TO_FACE_RATIO)))
    return search_regions(pixels, regions)


def assign_faces(people: Sequence[Box], faces: Sequence[Face]) -> list[Face | None]:
    """Assign each of ``people`` at most one of ``faces``: inside the box, nearest its head."""
    assigned: list[Face | None] = [None] * len(people)
    if not (people and faces):
        return assigned
    infeasible_cost = 1e6

    def compute_cost(person: Box, face: Box) -> float:
        x, y = face.centre
        if not person.contains_point(x, y):
            return infeasible_cost
        horizontal_offset = abs(x - person.centre[0]) / person.width
        return horizontal_offset + max(0, face.y0 - person.y0) / face.height / 2

    costs = np.array([[compute_cost(person, face.box) for face in faces] for person in people])
    for row, column in _match_min_cost(costs):
        if costs[row, column] < infeasible_cost:
            assigned[row] = faces[column]
    return assigned


def _match_min_cost(costs: np.ndarray) -> Iterable[tuple[int, int]]:
    if len(costs) == 1:  # Importing SciPy takes longer than processing one crop.
        return [(0, int(costs.argmin()))]
    from scipy.optimize import linear_sum_assignment

    return zip(*linear_sum_assignment(costs), strict=True)
