"""Run the Video tab's jobs, and write their output files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from softbio.errors import VideoError
from softbio.explain.annotated_clip import resize_to_panel, write_annotated_clip, write_mp4
from softbio.imaging.read import Pixels
from softbio.imaging.video import Clip
from softbio.inference.batch import Row
from softbio.inference.model import Model
from softbio.inference.tracks import Tracks
from softbio.inference.video import analyze_video
from softbio.ui.batch.job import open_tables
from softbio.ui.controls import MAX_UPLOAD_BYTES
from softbio.ui.downloads import format_file_stem
from softbio.ui.job_runner import ProgressCallback
from softbio.ui.job_tab import FileResult

MAX_SECONDS = 120
MAX_PIXELS = 3840 * 2160
LIMITS = f"{MAX_SECONDS // 60} minutes, 4K and {MAX_UPLOAD_BYTES // 10**6} MB"

# Approximate memory use per track and model.
_TRACK_BYTES = 400_000
# The fraction of the progress bar for tracking. The rest is for encoding the preview.
_TRACKING_FRACTION = 0.9


@dataclass(frozen=True)
class TrackedClip:
    clip: Clip
    tracks: Tracks
    #: The upright width and height, which the boxes refer to.
    frame_size: tuple[int, int]
    #: A downscaled copy in a format that every browser plays.
    preview_path: Path
    #: Output paths by label.
    downloads: dict[str, Path]

    @property
    def nbytes(self) -> int:
        return _TRACK_BYTES * sum(len(track.results) for track in self.tracks)


def track_people(
    path: Path,
    models: Sequence[Model],
    output_directory: Path,
    on_progress: ProgressCallback,
    tracks: Tracks | None = None,
) -> TrackedClip:
    """Analyse ``path`` unless ``tracks`` are passed, and write the tables, boxes and preview."""
    clip = Clip(path)
    if clip.size[0] * clip.size[1] > MAX_PIXELS:
        raise _make_limit_error(clip, "{} x {} pixels".format(*clip.size))
    if clip.duration > MAX_SECONDS + 1:
        raise _make_limit_error(clip, f"{clip.duration:.0f} seconds")
    if tracks is None:
        on_tracked = _scale_progress(clip, on_progress, 0, _TRACKING_FRACTION)
        tracks = analyze_video(path, models, on_progress=on_tracked)
    with ExitStack() as stack:
        output_stem = output_directory / format_file_stem(path.stem, "people")
        downloads, writers = open_tables(stack, output_stem, models)
        for writer in writers:
            for number, track in enumerate(tracks, 1):
                writer.write(Row(path.name, number, track))
    mot_path = output_directory / f"{format_file_stem(path.stem, 'mot')}.txt"
    mot_path.write_text("".join(tracks.mot_lines()))
    on_encoded = _scale_progress(clip, on_progress, _TRACKING_FRACTION, 1)

    def iter_preview_frames() -> Iterator[tuple[float, Pixels]]:
        for frame in clip.iter_frames():
            on_encoded(frame.time)
            yield frame.time, resize_to_panel(frame.pixels)

    write_mp4(preview_path := output_directory / "preview.mp4", iter_preview_frames())
    height, width = clip.read_frame_at(0).pixels.shape[:2]
    downloads["Boxes (MOT)"] = mot_path
    return TrackedClip(clip, tracks, (width, height), preview_path, downloads)


def annotate_clip(
    result: TrackedClip,
    models: Sequence[Model],
    name: str,
    is_vertical: bool,
    hide_faces: bool,
    output_directory: Path,
    on_progress: ProgressCallback,
) -> FileResult:
    """Write the clip of ``result`` with each model's heatmaps of the attribute ``name``."""
    clip = result.clip
    path = output_directory / f"{format_file_stem(clip.path.stem, name)}.mp4"
    on_drawn, attribute_names = (
        _scale_progress(clip, on_progress, 0, 1),
        dict.fromkeys(models, name),
    )
    write_annotated_clip(
        clip, result.tracks, attribute_names, path, on_drawn, is_vertical, hide_faces
    )
    return FileResult(path)


def _scale_progress(
    clip: Clip, on_progress: ProgressCallback, start: float, end: float
) -> Callable[[float], None]:
    """Return a callback that maps a time in ``clip`` to a fraction from ``start`` to ``end``."""

    def report_time(seconds: float) -> None:
        if seconds > MAX_SECONDS + 1:  # The container may omit the duration.
            raise _make_limit_error(clip, f"over {MAX_SECONDS} seconds")
        on_progress(start + (end - start) * min(1, seconds / (clip.duration or MAX_SECONDS)))

    return report_time


def _make_limit_error(clip: Clip, description: str) -> VideoError:
    return VideoError(
        f"{clip.path.name!r} has {description}, and the page takes up to {LIMITS}. "
        "Make it smaller, or run `softbio predict CLIP`."
    )
