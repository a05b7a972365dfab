"""Write a video with each track's box and one attribute's heatmap, in one panel per model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from softbio.detection.detector import FixedBoxDetector
from softbio.detection.face_hiding import cover_faces
from softbio.detection.subjects import SearchOptions
from softbio.errors import ModelError, UnknownAttributeError
from softbio.files import write_atomically
from softbio.imaging.boxes import Box, with_margin
from softbio.imaging.overlay import draw_heatmap
from softbio.imaging.preprocess import resize
from softbio.imaging.read import MIN_SIDE, Pixels
from softbio.imaging.text import load_font
from softbio.imaging.video import BT709, Clip, Frame
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import detect_and_crop
from softbio.inference.model import Model
from softbio.inference.overlay import compute_opacity
from softbio.inference.predictions import Attributes, format_probability
from softbio.inference.results import Result
from softbio.inference.tracks import Track, Tracks
from softbio.known_attributes import match_column

# A panel's longer side and its title height, in pixels.
_PANEL_SIZE = 768
_TITLE_HEIGHT = 30
# The interval after which heatmaps are recomputed.
_REFRESH_SECONDS = 0.3
_TIME_BASE = Fraction(1, 90_000)


def resolve_clip_attribute(models: Sequence[Model], attribute: str | None) -> dict[Model, str]:
    """Map the first two body ``models`` that have ``attribute`` to their names for it.

    ``attribute`` defaults to the first body model's first one.
    """
    body_models = [model for model in models if not model.config.face_frame]
    if not body_models:
        raise ModelError("An annotated clip shows a body model's heat. Name one.")
    attribute = attribute or body_models[0].config.attributes[0]
    matches = {
        model: name
        for model in body_models
        if (name := match_column(attribute, model.config.specs))
    }
    if not matches:
        available = ", ".join(body_models[0].config.attributes)
        raise UnknownAttributeError(f"No body model has {attribute!r}. Use one of: {available}.")
    return dict(list(matches.items())[:2])


def predict_tracks(
    frame: Frame, tracks: Sequence[Track], attribute_names: Mapping[Model, str]
) -> list[dict[str, Result]]:
    """Return each model's result for each of ``tracks`` in ``frame``, with only its attribute.

    Visibility comes from the nearest entry of the track's timeline, and so agrees with pooling.
    """
    models, results = list(attribute_names), []
    boxes = [track.box_at(min(max(frame.time, track.start), track.end)) for track in tracks]
    search = SearchOptions(fixed_detector=FixedBoxDetector(list(filter(None, boxes))))
    subjects = predict_subjects(detect_and_crop([frame.pixels], models, search)[0], models)
    for track, subject in zip(tracks, subjects, strict=True):
        for model, name in attribute_names.items():
            result, timeline = subject.results[model.name], track.timelines[model.name]
            index = np.abs(np.subtract(timeline.times, frame.time)).argmin()
            attribute = result.attributes[name]
            is_visible = np.isfinite(timeline.probabilities(name)[index])
            attribute = replace(
                attribute, hidden=None if is_visible else attribute.hidden or "out of view"
            )
            subject.results[model.name] = replace(result, attributes=Attributes({name: attribute}))
        results.append(subject.results)
    return results


def write_annotated_clip(
    clip: Clip,
    tracks: Tracks,
    attribute_names: dict[Model, str],
    path: Path,
    on_progress: Callable[[float], object] = lambda seconds: None,
    is_vertical: bool = False,
    hide_faces: bool = False,
) -> None:
    """Write ``clip`` with a panel per model: side by side, or stacked if ``is_vertical``."""

    def iter_images() -> Iterator[tuple[float, Pixels]]:
        results: dict[int, dict[str, Result]] = {}
        refresh_time = -np.inf
        for frame in clip.iter_frames():
            on_progress(frame.time)
            boxes = tracks.get_boxes_at(frame.time)
            if frame.time >= refresh_time + _REFRESH_SECONDS - 1e-3:
                results, refresh_time = {}, frame.time
            if numbers := [number for number in boxes if number not in results]:
                pending_tracks = [tracks.tracks[number - 1] for number in numbers]
                new_results = predict_tracks(frame, pending_tracks, attribute_names)
                results |= dict(zip(numbers, new_results, strict=True))
            pixels = cover_faces(frame.pixels, [*boxes.values()]) if hide_faces else frame.pixels
            panels = [
                _draw_panel(pixels, boxes, results, *item) for item in attribute_names.items()
            ]
            yield frame.time, np.vstack(panels) if is_vertical else np.hstack(panels)

    write_mp4(path, iter_images())


def resize_to_panel(pixels: Pixels) -> Pixels:
    """Resize ``pixels`` to a panel's size, with the even dimensions that H.264 requires."""
    height, width = pixels.shape[:2]
    scale = _PANEL_SIZE / max(height, width)
    return resize(pixels, *(2 * max(MIN_SIDE, round(side * scale / 2)) for side in (width, height)))


def write_mp4(path: Path, frames: Iterable[tuple[float, Pixels]]) -> None:
    """Encode ``frames``, pairs of seconds and pixels, as H.264 without audio or metadata."""
    import av
    from av.video.reformatter import ColorRange

    last_pts = -1
    with (
        write_atomically(path) as temporary_path,
        av.open(temporary_path, "w", "mp4", {"movflags": "+faststart"}) as file,
    ):
        stream = file.add_stream("libx264", options={"preset": "veryfast", "crf": "23"})
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.time_base = "yuv420p", _TIME_BASE
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = BT709
        encoder.color_range = ColorRange.MPEG
        for seconds, image in frames:
            if last_pts < 0:
                encoder.height, encoder.width = image.shape[:2]
            encoded = av.VideoFrame.from_ndarray(image, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=BT709, dst_color_range=ColorRange.MPEG
            )
            encoded.time_base = _TIME_BASE
            encoded.pts = last_pts = max(last_pts + 1, round(seconds / _TIME_BASE))
            file.mux(stream.encode(encoded))
        file.mux(stream.encode())


def _draw_panel(
    pixels: Pixels,
    boxes: dict[int, Box],
    results: dict[int, dict[str, Result]],
    model: Model,
    name: str,
) -> Pixels:
    image, captions = resize_to_panel(pixels).copy(), {}
    scale, size = _PANEL_SIZE / max(pixels.shape[:2]), (image.shape[1], len(image))
    for number, box in boxes.items():
        result = results[number][model.name]
        scaled_box = Box.clip([coordinate * scale for coordinate in box], *size)
        region = with_margin(scaled_box, size[0], size[1], 2).crop_image(image)
        heatmap = result.heatmaps.resize_to(name, *region.shape[:2]).clip(0, 1)
        region[:] = draw_heatmap(region, heatmap, compute_opacity(result, name))
        cv2.rectangle(image, scaled_box[:2], scaled_box[2:], (255, 255, 255))
        attribute = result.attributes[name]
        captions[scaled_box] = (
            f"{number}: {format_probability(attribute.probability) if attribute.visible else '-'}"
        )
    panel = Image.new("RGB", (size[0], size[1] + _TITLE_HEIGHT))
    panel.paste(Image.fromarray(image), (0, _TITLE_HEIGHT))
    draw = ImageDraw.Draw(panel)
    for box, caption in captions.items():
        corner = box.x0, max(box.y0 - 18, 0) + _TITLE_HEIGHT
        draw.text(corner, caption, "white", load_font(14), stroke_width=2, stroke_fill="black")
    draw.text((8, 4), f"{model.config.specs[name].label}: {model.name}", "white", load_font(18))
    return np.asarray(panel)
