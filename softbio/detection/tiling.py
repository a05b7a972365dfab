"""Multi-scale person detection at any aspect ratio, with finer tiles only where needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from softbio.detection.detector import Detection, Detector
from softbio.detection.settings import (
    DUPLICATE_FRACTION,
    DUPLICATE_IOU,
    INPUT_SIDE,
    MAX_ASPECT,
    MAX_BLANK_RANGE,
    MAX_CONTENT_FRACTION,
    MAX_TILE_SIDE,
    MAX_UPSCALE,
    MAX_ZOOM,
    MIN_CANDIDATE_SCORE,
    MIN_CROWD_COUNT,
    MIN_HEIGHT,
    MIN_MAIN_SUBJECT_FRACTION,
    MIN_OVERLAP,
    MIN_UNCERTAIN_COUNT,
    MIN_ZOOM,
    SMALL_HEIGHT,
    TILE_ASPECT,
    UNCERTAIN_HEIGHT_FACTOR,
)
from softbio.imaging.boxes import Box
from softbio.imaging.read import Pixels

# The smallest side that fills the detector's input. Blank regions are found at this resolution.
_SAMPLE_SIDE = INPUT_SIDE // MAX_UPSCALE


@dataclass(frozen=True, eq=False)
class _DetectionPass:
    """One window and its detections, in image coordinates."""

    window: Box
    detections: list[Detection]
    #: The area in which a box is not truncated by the window.
    interior: Box

    @cached_property
    def people(self) -> list[Detection]:
        return [
            detection
            for detection in self.detections
            if detection.is_person and detection.score >= MIN_CANDIDATE_SCORE
        ]

    @cached_property
    def is_crowded(self) -> bool:
        uncertain_count = sum(not person.is_certain for person in self.people)
        return len(self.people) >= MIN_CROWD_COUNT or uncertain_count >= MIN_UNCERTAIN_COUNT

    def is_small(self, person: Detection, factor: float = 1) -> bool:
        scale = INPUT_SIDE / max(self.window.width, self.window.height)
        return person.box.height * scale < factor * SMALL_HEIGHT

    def needs_finer_pass(self, person: Detection) -> bool:
        """Return whether ``person`` is small enough to be detected better in a finer tile."""
        is_reliable = person.is_certain and not self.is_crowded
        return self.is_small(person, 1 if is_reliable else UNCERTAIN_HEIGHT_FACTOR)

    def find_unresolved_people(self) -> list[Detection]:
        """Return the untruncated people that need a finer pass, except implausible candidates."""
        return [
            person
            for person in self.people
            if self.interior.contains_box(person.box)
            and self.needs_finer_pass(person)
            and (person.is_confident or person.is_standing)
        ]

    def select_finer_tiles(self, tiles: Sequence[Box]) -> list[Box]:
        """Return those of ``tiles`` that this pass's detections require."""
        people = self.find_unresolved_people()
        selected = [_find_nearest_tile(tiles, person.box) for person in people]
        if any(
            self.is_crowded or (person.is_confident and self.is_small(person)) for person in people
        ):
            # Other people may have been missed anywhere in the window.
            selected += [tile for tile in tiles if self.window.contains_point(*tile.centre)]
        return selected


@dataclass(frozen=True)
class TiledDetector:
    """Runs ``detector`` once on a typical image, and on overlapping tiles if people are small."""

    detector: Detector
    #: Called with the completed fraction of the current tiles. It may raise to cancel the search.
    on_progress: Callable[[float], None] = lambda fraction: None

    def __call__(self, pixels: Pixels, /) -> list[Detection]:
        area = _find_content_box(pixels)
        is_panorama = area.width > MAX_ASPECT * area.height
        size = TILE_ASPECT * area.height if is_panorama else max(area.width, area.height)
        passes = latest_passes = self._run_passes(pixels, area, _make_tiles(area, size, size))
        coarse_detections = [*chain(*(detection_pass.detections for detection_pass in passes))]
        needs_full_scan = is_inconclusive(coarse_detections, area)
        for tile_side in _compute_tile_sides(size):
            tiles = _make_tiles(area, tile_side, tile_side / TILE_ASPECT)
            if not needs_full_scan:
                tiles = [*chain(*(parent.select_finer_tiles(tiles) for parent in latest_passes))]
            latest_passes, needs_full_scan = self._run_passes(pixels, area, tiles), False
            passes = passes + latest_passes
        people = _merge_passes(passes)
        if len(passes) > 1 and (tiles := _select_upscaled_tiles(area, latest_passes, people)):
            people = _merge_passes(passes + self._run_passes(pixels, area, tiles))
        other_objects = [detection for detection in coarse_detections if not detection.is_person]
        return sorted(people + other_objects, key=lambda detection: -detection.score)

    def _run_passes(
        self, pixels: Pixels, area: Box, windows: Sequence[Box]
    ) -> list[_DetectionPass]:
        passes, windows = [], list(dict.fromkeys(windows))
        for index, window in enumerate(windows):
            self.on_progress(index / len(windows))
            if _is_blank(window.crop_image(pixels)):
                continue
            detections = [
                replace(detection, box=detection.box.shift_by(window.x0, window.y0))
                for detection in self.detector(window.crop_image(pixels))
            ]
            margin = max(window.width, window.height) // 100
            insets = margin, margin, -margin, -margin
            sides = zip(window, area, insets, strict=True)
            interior = Box(
                *(side if side == outer else side + inset for side, outer, inset in sides)
            )
            passes.append(_DetectionPass(window, detections, interior))
        return passes


def _select_upscaled_tiles(
    area: Box, passes: Sequence[_DetectionPass], people: Sequence[Detection]
) -> list[Box]:
    """Return a tile for each candidate of ``passes`` that matches no confident one of ``people``.

    Upscaling adds no detail, but resolves some uncertain detections.
    """
    tile_side = MAX_TILE_SIDE / MAX_UPSCALE
    tiles = _make_tiles(area, tile_side, tile_side / TILE_ASPECT)
    confident_boxes = [person.box for person in people if person.is_confident]
    return [
        _find_nearest_tile(tiles, candidate.box)
        for detection_pass in passes
        for candidate in detection_pass.find_unresolved_people()
        if candidate.box.height >= MIN_HEIGHT
        and all(candidate.box.compute_iou(box) < DUPLICATE_IOU for box in confident_boxes)
    ]


def is_inconclusive(detections: Sequence[Detection], area: Box) -> bool:
    """Return whether ``detections`` has no person and no large object: people may be tiny."""
    return not any(
        detection.is_confident
        and (detection.is_person or detection.box.area >= MIN_MAIN_SUBJECT_FRACTION * area.area)
        for detection in detections
    )


def _compute_tile_sides(size: float) -> list[float]:
    """Return the tiles' longer sides for a window of ``size`` pixels, from coarse to fine.

    >>> [list(map(round, _compute_tile_sides(size))) for size in (768, 1280, 4000)]
    [[], [753], [1897, 900]]
    """
    if size <= MAX_TILE_SIDE:
        return []
    finest = min(MAX_TILE_SIDE, size / MIN_ZOOM)
    steps = math.ceil(math.log(size / finest, MAX_ZOOM))
    return np.geomspace(size, finest, steps + 1)[1:].tolist()


def _make_tiles(area: Box, width: float, height: float) -> list[Box]:
    def compute_spans(start: int, length: int, side: int) -> list[tuple[int, int]]:
        if length <= (1 + MIN_OVERLAP) * side:
            return [(start, start + length)]
        count = math.ceil((length - side) / (side * (1 - MIN_OVERLAP))) + 1
        return [
            (offset, offset + side)
            for offset in np.linspace(start, start + length - side, count, dtype=int).tolist()
        ]

    rows, columns = (
        compute_spans(area.y0, area.height, round(height)),
        compute_spans(area.x0, area.width, round(width)),
    )
    return [Box(x0, y0, x1, y1) for (y0, y1), (x0, x1) in product(rows, columns)]


def _find_nearest_tile(tiles: Sequence[Box], box: Box) -> Box:
    return min(tiles, key=lambda tile: math.dist(tile.centre, box.centre))


def _sample_pixels(pixels: Pixels) -> tuple[np.ndarray, int]:
    step = max(1, max(pixels.shape[:2]) // _SAMPLE_SIDE)
    return pixels[::step, ::step, 1].copy(), step


def _is_blank(pixels: Pixels) -> bool:
    return bool(np.ptp(_sample_pixels(pixels)[0]) <= MAX_BLANK_RANGE)


def _find_content_box(pixels: Pixels) -> Box:
    """Return the box of ``pixels`` without wide, blank borders, at a camera's aspect ratio."""
    image_box, (sample, step) = Box.from_image(pixels), _sample_pixels(pixels)
    columns, rows = (
        np.flatnonzero(np.ptp(sample, axis) > MAX_BLANK_RANGE) * step for axis in (0, 1)
    )
    if not (len(columns) and len(rows)):
        return image_box
    start, stop = np.array([[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]])
    size = np.maximum(stop - start, (stop - start)[::-1] / TILE_ASPECT) + 2 * step
    size = np.maximum(size, _SAMPLE_SIDE).clip(max=image_box[2:])
    corner = ((start + stop - size) / 2).clip(0, image_box[2:] - size)
    content = Box.clip([*corner, *(corner + size)], image_box.width, image_box.height)
    return content if content.area < MAX_CONTENT_FRACTION * image_box.area else image_box


class _Candidate(NamedTuple):
    person: Detection
    #: More than one if the person was joined from fragments.
    passes: tuple[_DetectionPass, ...]
    is_truncated: bool


def _merge_passes(passes: Sequence[_DetectionPass]) -> list[Detection]:
    """Deduplicate the people in ``passes``.

    Each comes from the pass that resolves them best, or is joined from fragments if every window
    truncates them.
    """

    def has_better_pass(
        person: Detection, detection_pass: _DetectionPass, is_truncated: bool
    ) -> bool:
        window_areas = [
            other.window.area for other in passes if other.interior.contains_box(person.box)
        ]
        finest = min(window_areas, default=math.inf)
        if is_truncated:
            return finest <= detection_pass.window.area
        return finest < detection_pass.window.area and detection_pass.needs_finer_pass(person)

    def get_sort_key(candidate: _Candidate) -> tuple[bool, bool, bool, float]:
        is_resolved = not candidate.passes[0].needs_finer_pass(candidate.person)
        return (
            candidate.person.is_confident,
            not candidate.is_truncated,
            is_resolved,
            candidate.person.score,
        )

    candidates = [
        _Candidate(person, (detection_pass,), is_truncated)
        for detection_pass in passes
        for person in detection_pass.people
        if not has_better_pass(
            person,
            detection_pass,
            is_truncated := not detection_pass.interior.contains_box(person.box),
        )
    ]
    fragments = [
        candidate
        for candidate in candidates
        if candidate.is_truncated and candidate.person.is_confident
    ]
    untruncated = [candidate for candidate in candidates if not candidate.is_truncated]
    ranked = sorted([*untruncated, *_join_fragments(fragments)], key=get_sort_key, reverse=True)
    ranked_boxes = [candidate.person.box for candidate in ranked]
    boxes = torch.tensor(ranked_boxes, dtype=torch.float64).view(-1, 4)
    overlap_mask, keep_mask = (box_iou(boxes, boxes) > 0).numpy(), np.zeros(len(ranked), bool)
    for index, candidate in enumerate(ranked):
        neighbours = np.flatnonzero(overlap_mask[index] & keep_mask)
        keep_mask[index] = not any(
            _is_same_person(candidate, ranked[other]) for other in neighbours
        )
    return [ranked[index].person for index in np.flatnonzero(keep_mask)]


def _join_fragments(fragments: Sequence[_Candidate]) -> list[_Candidate]:
    """Join the ``fragments`` whose boxes are consistent where their windows overlap."""

    def is_consistent(first: _Candidate, second: _Candidate) -> bool:
        (person, (detection_pass,), _), (other_person, (other_pass,), _) = first, second
        intersection = person.box.compute_intersection_area(other_person.box)
        total_area = person.box.compute_intersection_area(other_pass.window)
        total_area += other_person.box.compute_intersection_area(detection_pass.window)
        union = total_area - intersection
        return detection_pass is not other_pass and intersection > DUPLICATE_IOU * union

    groups: list[list[_Candidate]] = []
    for fragment in fragments:
        linked = [
            group for group in groups if any(is_consistent(fragment, member) for member in group)
        ]
        groups = [group for group in groups if group not in linked] + [[fragment, *chain(*linked)]]
    return [
        _Candidate(
            Detection(
                reduce(Box.compute_union, (fragment.person.box for fragment in group)),
                max(fragment.person.score for fragment in group),
            ),
            tuple(fragment.passes[0] for fragment in group),
            True,
        )
        for group in groups
    ]


def _is_same_person(first: _Candidate, second: _Candidate) -> bool:
    first_box, second_box = first.person.box, second.person.box
    is_overlapping = first_box.compute_iou(second_box) > DUPLICATE_IOU
    if set(first.passes) & set(second.passes):
        return is_overlapping and not (first.person.is_certain and second.person.is_certain)
    # A much shorter person inside another's box stands in front of or behind them.
    shorter, taller = sorted((first_box.height, second_box.height))
    has_compatible_size = first.is_truncated or second.is_truncated or 2 * shorter > taller
    min_area = min(first_box.area, second_box.area)
    is_contained = first_box.compute_intersection_area(second_box) > DUPLICATE_FRACTION * min_area
    return is_overlapping or (is_contained and has_compatible_size)
