"""Estimate the visible body parts from box geometry, for models without visibility outputs."""

from softbio.attributes import Part
from softbio.imaging.boxes import Box

# A standing adult's height, in heights of the face box and in widths of the person's box.
_HEIGHT_TO_FACE_RATIO = 8.5
_HEIGHT_TO_WIDTH_RATIO = 3.2
# The fraction of the body, from the head down, that must be visible for each part to be reported.
_MIN_VISIBLE_FRACTIONS = {Part.HEAD: 0.0, Part.TORSO: 0.27, Part.LEGS: 0.68, Part.FEET: 0.9}
# A box touches the image's edge within this fraction of the box's height.
_EDGE_FRACTION = 0.015


def estimate_visible_parts(person: Box, face: Box | None, image_height: int) -> frozenset[Part]:
    """Estimate which body parts are visible in the box ``person``.

    The full body's height is estimated from the height of ``face``, or else from the box's width. A
    much shorter box is truncated by the frame or occluded. Children have large heads and a stride
    widens the box, so the threshold is lower for a box that does not touch the bottom edge.
    """
    is_at_top = person.y0 <= _EDGE_FRACTION * person.height
    is_at_bottom = image_height - person.y1 <= _EDGE_FRACTION * person.height
    full_height = (
        face.height * _HEIGHT_TO_FACE_RATIO if face else person.width * _HEIGHT_TO_WIDTH_RATIO
    )
    visible_fraction = person.height / full_height
    if is_at_top and not is_at_bottom and not face and visible_fraction < 0.55:
        return frozenset({Part.LEGS, Part.FEET})
    if not is_at_bottom and visible_fraction >= (0.58 if face else 0.42):
        return frozenset(Part)
    return frozenset(
        part
        for part, min_fraction in _MIN_VISIBLE_FRACTIONS.items()
        if visible_fraction >= min_fraction
    )
