"""Result types for video analysis."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, override

import numpy as np

from softbio.imaging.boxes import Box
from softbio.inference.pooling import Timeline
from softbio.inference.results import Subject, Subjects


@dataclass(frozen=True, eq=False, kw_only=True)
class Track(Subject):
    """One tracked person: a ``Subject`` whose results are pooled over frames.

    Attributes:
        times: The timestamps of the sampled frames, in seconds.
        boxes: The N x 4 smoothed box coordinates at ``times``, in the upright frame.
        box: The largest detection. A result's crop and heatmaps are from its model's best frame.
        timelines: A ``Timeline`` by model name, with ``times`` and ``probabilities(attribute)``.

    Example::

        for track in softbio.analyze_video("clip.mp4"):
            print(track.start, track.end, track.description)
    """

    times: np.ndarray = field(repr=False)
    boxes: np.ndarray = field(repr=False)
    timelines: dict[str, Timeline] = field(repr=False)

    @property
    def start(self) -> float:
        return float(self.times[0])

    @property
    def end(self) -> float:
        return float(self.times[-1])

    def box_at(self, time: float) -> Box | None:
        """Return the linearly interpolated box at ``time``, or None outside the track's span."""
        if not self.start - 1e-6 <= time <= self.end + 1e-6:
            return None
        return Box(*(round(float(np.interp(time, self.times, column))) for column in self.boxes.T))

    @override
    def to_dict(self) -> dict[str, Any]:
        return {"first_s": round(self.start, 3), "last_s": round(self.end, 3)} | super().to_dict()


class Tracks(Subjects):
    """The tracks of one clip, in order of first appearance."""

    def __init__(self, tracks: Iterable[Track], frame_times: np.ndarray, notes: list[str]) -> None:
        super().__init__(tracks)
        #: The timestamp of every decoded frame.
        self.frame_times = frame_times
        #: Clip-level messages, such as that the file is truncated.
        self.notes = notes

    @property
    def tracks(self) -> list[Track]:
        return [track for track in self if isinstance(track, Track)]

    def get_boxes_at(self, time: float) -> dict[int, Box]:
        """Return the box of each track that is active at ``time``, by 1-based track number."""
        boxes = enumerate((track.box_at(time) for track in self.tracks), 1)
        return {track_number: box for track_number, box in boxes if box}

    def mot_lines(self) -> Iterator[str]:
        """Yield every frame's boxes in MOTChallenge format, whose indices are all 1-based."""
        for frame_number, time in enumerate(self.frame_times, 1):
            for track_number, box in self.get_boxes_at(time).items():
                box_fields = f"{box.x0 + 1},{box.y0 + 1},{box.width},{box.height}"
                score = self[track_number - 1].score or 1
                yield f"{frame_number},{track_number},{box_fields},{score:.3f},-1,-1,-1\n"
