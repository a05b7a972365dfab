"""Video handling for the predict command."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from softbio.errors import SoftbioError
from softbio.explain.annotated_clip import resolve_clip_attribute, write_annotated_clip
from softbio.explain.comparison import build_comparisons
from softbio.imaging.video import Clip
from softbio.inference.batch import Row, escape_file_name
from softbio.inference.model import Model
from softbio.inference.tracks import Tracks
from softbio.inference.video import VideoAnalyzer, analyze_clip
from softbio.inference.video_checkpoint import (
    CheckpointError,
    decode_analyzer,
    encode_analyzer,
)
from softbio.jobs import ResumableJob
from softbio.progress import log_message, show_progress

_BAR_FORMAT = "{l_bar}{bar}| {n:.0f} s of the clip [{elapsed}<{remaining}]"
_MIN_CHECKPOINT_INTERVAL_SECONDS = 2
# A checkpoint grows with the clip, so the interval grows to keep this fraction of the run time.
_MAX_CHECKPOINT_OVERHEAD = 0.02


@dataclass
class ClipProcessor:
    job: ResumableJob
    models: Sequence[Model]
    rate: float
    _latest_tracks: tuple[Path, Tracks] | None = None

    def build_rows(self, path: Path) -> list[Row]:
        """Return a row per track in ``path``, or one row without a person."""
        name = escape_file_name(str(path))
        try:
            tracks = self._track_people(path)
        except CheckpointError:
            raise
        except SoftbioError as error:
            return [Row(name, error=str(error))]
        rows = [Row(name, track_number, track) for track_number, track in enumerate(tracks, 1)]
        return rows or [Row(name, file_notes=tuple(tracks.notes))]

    def write_mot(self, path: Path, output_path: Path) -> None:
        with self.job.write_output(output_path) as temporary_path, temporary_path.open("w") as file:
            file.writelines(self._track_people(path).mot_lines())
        log_message(f"Wrote {output_path}.")

    def write_annotated(
        self, path: Path, output_path: Path, attribute: str | None, hide_faces: bool
    ) -> None:
        clip, tracks = Clip(path), self._track_people(path)
        attribute_names = resolve_clip_attribute(
            self.models, attribute or _select_default_attribute(tracks)
        )
        with (
            self.job.write_output(output_path) as temporary_path,
            _show_clip_progress(clip, "Drawing") as on_progress,
        ):
            write_annotated_clip(
                clip, tracks, attribute_names, temporary_path, on_progress, hide_faces=hide_faces
            )
        log_message(f"Wrote {output_path}.")

    def _track_people(self, path: Path) -> Tracks:
        """Analyse ``path`` from the job's checkpoint on, and save further checkpoints."""
        if self._latest_tracks and self._latest_tracks[0] == path:
            return self._latest_tracks[1]
        clip, analyzer = Clip(path), VideoAnalyzer(self.models)
        if checkpoint := self.job.read_checkpoint(path):
            analyzer = decode_analyzer(checkpoint, self.models)
            log_message(f"Resuming {path} after {analyzer.times[-1]:.1f} s.")
        checkpoint_deadline = 0.0

        def save_checkpoint() -> None:
            nonlocal checkpoint_deadline
            start_time = time.monotonic()
            self.job.write_checkpoint(path, lambda: encode_analyzer(analyzer))
            interval = (time.monotonic() - start_time) / _MAX_CHECKPOINT_OVERHEAD
            checkpoint_deadline = start_time + max(interval, _MIN_CHECKPOINT_INTERVAL_SECONDS)

        with _show_clip_progress(clip, "Following") as update_progress:

            def on_progress(seconds: float) -> None:
                update_progress(seconds)
                if time.monotonic() >= checkpoint_deadline:
                    save_checkpoint()

            tracks = analyze_clip(clip, analyzer, self.rate, on_progress)
        save_checkpoint()  # The other outputs need the tracks, and may fail.
        self._latest_tracks = path, tracks
        return tracks


def _select_default_attribute(tracks: Tracks) -> str | None:
    """Return the longest track's default attribute, or None if it has no body result."""
    if not tracks.tracks:
        return None
    longest_track = max(tracks.tracks, key=lambda track: track.end - track.start)
    body_results = [result for result in longest_track.results.values() if not result.of_face]
    return build_comparisons(body_results)[0].select_default_attribute() if body_results else None


@contextmanager
def _show_clip_progress(clip: Clip, description: str) -> Iterator[Callable[[float], object]]:
    """Yield a callback that moves a progress bar to a time in ``clip``."""
    total = clip.duration or None
    with show_progress(None, description, total=total, bar_format=_BAR_FORMAT) as bar:
        yield lambda seconds: bar.update(seconds - bar.n)
