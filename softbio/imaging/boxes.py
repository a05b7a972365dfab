"""Bounding boxes, and the margin that a crop leaves around a person."""

from typing import NamedTuple

import numpy as np

#: The median PETA crop's margins around the detector's box, as fractions of that box's height.
MARGIN_ABOVE = 0.1
MARGIN_BELOW = 0.045
MARGIN_SIDE = 0.12


class Box(NamedTuple):
    """x0, y0, x1, y1 in pixels of the upright image. x1 and y1 are exclusive."""

    x0: int
    y0: int
    x1: int
    y1: int

    @classmethod
    def clip(cls, corners: "tuple[float, ...] | list[float]", width: int, height: int) -> "Box":
        """Round ``corners`` to a non-empty box inside a ``width`` x ``height`` image."""
        x0, y0, x1, y1 = (round(float(value)) for value in corners)
        x0, y0 = min(max(x0, 0), width - 1), min(max(y0, 0), height - 1)
        return cls(x0, y0, min(max(x1, x0 + 1), width), min(max(y1, y0 + 1), height))

    @classmethod
    def from_image(cls, pixels: np.ndarray) -> "Box":
        """Return the box that covers all of ``pixels``."""
        return cls(0, 0, pixels.shape[1], pixels.shape[0])

    @property
    def width(self) -> int:
        return self.x1 - self.x0

    @property
    def height(self) -> int:
        return self.y1 - self.y0

    @property
    def area(self) -> int:
        return self.width * self.height

    @property
    def centre(self) -> tuple[float, float]:
        return (self.x0 + self.x1) / 2, (self.y0 + self.y1) / 2

    def contains_point(self, x: float, y: float) -> bool:
        return self.x0 <= x < self.x1 and self.y0 <= y < self.y1

    def contains_box(self, other: "Box") -> bool:
        return self.compute_union(other) == self

    def compute_union(self, other: "Box") -> "Box":
        """Return the smallest box that contains this one and ``other``."""
        return Box(*map(min, self[:2], other[:2]), *map(max, self[2:], other[2:]))  # type: ignore[call-arg]

    def compute_intersection_area(self, other: "Box") -> int:
        width = min(self.x1, other.x1) - max(self.x0, other.x0)
        return max(0, width) * max(0, min(self.y1, other.y1) - max(self.y0, other.y0))

    def compute_iou(self, other: "Box") -> float:
        intersection = self.compute_intersection_area(other)
        return intersection / (self.area + other.area - intersection)

    def shift_by(self, x: int, y: int) -> "Box":
        return Box(self.x0 + x, self.y0 + y, self.x1 + x, self.y1 + y)

    def crop_image(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this region of ``pixels``."""
        return pixels[self.y0 : self.y1, self.x0 : self.x1]


def with_margin(person: Box, width: int, height: int, min_side: int) -> Box:
    """Add PETA's margins to ``person``, in a crop of at least ``min_side`` pixels per side."""
    side_margin = MARGIN_SIDE * person.height
    x0, y0, x1, y1 = Box.clip(
        (
            person.x0 - side_margin,
            person.y0 - MARGIN_ABOVE * person.height,
            person.x1 + side_margin,
            person.y1 + MARGIN_BELOW * person.height,
        ),
        width,
        height,
    )
    x0, y0 = min(x0, width - min_side), min(y0, height - min_side)
    return Box(x0, y0, max(x1, x0 + min_side), max(y1, y0 + min_side))
