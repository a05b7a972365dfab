"""Decoding of damaged, raw, mirrored and untagged clips."""

from fractions import Fraction
from itertools import product

import av
import numpy as np
import pytest
from helpers import STREET
from PIL import Image

import softbio
from softbio import VideoError
from softbio.explain.annotated_clip import write_annotated_clip
from softbio.imaging.read import read_image
from softbio.imaging.video import Clip
from softbio.inference.tracks import Tracks

SCENE = read_image(STREET)[240:336, :128]
IMAGES = [np.roll(SCENE, 4 * index, 1) for index in range(30)]
RED = (200, 30, 40)
CODEC_OPTIONS = {"libx264": {"sc_threshold": "0"}, "libx265": {"x265-params": "log-level=none"}}


def encode_clip(path, frames=IMAGES, codec="libx264", start_pts=0, configure=None, edit=list):
    """Encode ``frames`` at 10 per second, with a key frame each second.

    ``configure`` receives the container and the stream, and ``edit`` maps the list of packets.
    """
    frames = [
        av.VideoFrame.from_ndarray(frame, "rgb24") if isinstance(frame, np.ndarray) else frame
        for frame in frames
    ]
    with av.open(path, "w") as container:
        options = {"crf": "12"} | CODEC_OPTIONS.get(codec, {})
        stream = container.add_stream(codec, 10, options=options)
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.gop_size = frames[0].width, frames[0].height, 10
        if configure:
            configure(container, stream)
        packets = []
        for pts, frame in enumerate(frames, start_pts):
            frame.pts, frame.time_base = pts, Fraction(1, 10)
            packets += stream.encode(frame)
        container.mux(edit(packets + stream.encode()))
    return path


def compute_error(frame, expected):
    return np.abs(frame.pixels.astype(int) - expected).mean()


@pytest.mark.parametrize("packet_index", [1, 8, 10])
def test_damaged_packet_is_skipped_and_counted(tmp_path, packet_index):
    path = encode_clip(tmp_path / "one-bad-packet.mp4")
    with av.open(path) as container:
        packet = list(container.demux())[packet_index]
    path.write_bytes(path.read_bytes().replace(bytes(packet), b"\xff" * packet.size))
    frames = list((clip := Clip(path)).iter_frames())
    assert len(frames) >= 20 if packet.is_keyframe else len(frames) == 29
    assert clip.notes == [f"Frames skipped as undecodable: {30 - len(frames)}."]
    assert frames[-1].time == pytest.approx(2.9)
    assert compute_error(frames[-1], IMAGES[-1]) < 6


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libvpx-vp9"), ("a.ts", "libx264")])
def test_clip_may_start_between_key_frames(tmp_path, name, codec):
    clip = Clip(encode_clip(tmp_path / name, codec=codec, edit=lambda packets: packets[3:]))
    frames = list(clip.iter_frames())
    assert (len(frames), clip.notes) == (20, ["Frames skipped as undecodable: 7."])
    assert compute_error(clip.read_frame_at(0.5), IMAGES[15]) < 6


@pytest.mark.parametrize(("rotation", "hflip", "vflip"), list(product(range(4), (0, 1), (0, 1))))
def test_display_matrix_is_applied(tmp_path, rotation, hflip, vflip):
    def set_matrix(_, stream):
        stream.set_display_rotation(90 * rotation, bool(hflip), bool(vflip))

    clip = Clip(encode_clip(tmp_path / "mirrored.mp4", [SCENE], configure=set_matrix))
    expected = np.rot90(SCENE, rotation)[:: -1 if vflip else 1, :: -1 if hflip else 1]
    assert compute_error(clip.read_frame_at(0), expected) < 6


def test_matroska_duration_excludes_start_time(tmp_path):
    clip = Clip(encode_clip(tmp_path / "starts-late.mkv", start_pts=2000))
    assert (len(list(clip.iter_frames())), clip.notes) == (30, [])
    assert clip.duration == pytest.approx(3)
    assert compute_error(clip.read_frame_at(1.55), IMAGES[15]) < 6
    clip.path.write_bytes(clip.path.read_bytes()[: clip.path.stat().st_size // 2])
    assert len(list(clip.iter_frames())) < 20
    assert "cut off" in clip.notes[-1]


@pytest.mark.parametrize("duration_tag", [b"DURATION", b"UNTAGGED"])
def test_matroska_duration_excludes_subtitles(tmp_path, duration_tag):
    subtitle = av.Packet(b"The end")

    def add_subtitle_stream(container, _):
        subtitle.stream = container.add_mux_stream("subrip")
        subtitle.time_base, subtitle.duration = Fraction(1), 2
        subtitle.pts = subtitle.dts = 200

    path = encode_clip(
        tmp_path / "a.mkv", configure=add_subtitle_stream, edit=lambda video: [*video, subtitle]
    )
    path.write_bytes(path.read_bytes().replace(b"DURATION", duration_tag))
    clip = Clip(path)
    assert (len(list(clip.iter_frames())), clip.notes) == (30, [])
    assert clip.duration == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.h264", "libx264"), ("a.hevc", "libx265"), ("a.ts", "libx264"), ("a.m2ts", "libx264")],
)
def test_raw_and_transport_streams_are_decoded(tmp_path, name, codec):
    clip = Clip(encode_clip(tmp_path / name, codec=codec))
    assert [frame.time for frame in clip.iter_frames()] == pytest.approx(np.arange(30) / 10)
    assert clip.notes == []
    assert compute_error(clip.read_frame_at(1.55), IMAGES[15]) < 6


def test_concatenated_recordings_have_continuous_times(tmp_path):
    path = encode_clip(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in Clip(path).iter_frames()] == pytest.approx(np.arange(60) / 10)


def test_playlist_is_rejected_whatever_its_extension(tmp_path):
    encode_clip(tmp_path / "segment.ts", IMAGES[:3])
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nsegment.ts\n#EXT-X-ENDLIST\n"
    for name in ("a.m3u8", "a.ts", "a.h264"):
        (tmp_path / name).write_text(playlist)
        with pytest.raises(VideoError, match="not a clip"):
            Clip(tmp_path / name)


def test_animated_gif_is_decoded(tmp_path):
    first_image, *other_images = map(Image.fromarray, IMAGES[:8])
    first_image.save(tmp_path / "a.gif", append_images=other_images, duration=200, loop=0)
    clip = Clip(tmp_path / "a.gif")
    assert [frame.time for frame in clip.iter_frames()] == pytest.approx(np.arange(8) / 5)
    assert compute_error(clip.read_frame_at(1.1), IMAGES[5]) < 6


@pytest.mark.parametrize(
    ("shape", "matrix"),
    [((720, 1280), "ITU709"), ((1280, 720), "ITU709"), ((576, 720), "ITU601")],
)
def test_untagged_colour_matrix_depends_on_size(tmp_path, shape, matrix):
    frame = av.VideoFrame.from_ndarray(np.full((*shape, 3), RED, np.uint8), "rgb24")
    planes = frame.to_ndarray(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG")
    clip = Clip(encode_clip(tmp_path / "a.mp4", [av.VideoFrame.from_ndarray(planes, "yuv420p")]))
    # The wrong matrix gives an error of about 10.
    assert compute_error(clip.read_frame_at(0), RED) < 3


def encode_planes(path, values, colorspace, color_range):
    def set_tags(_, stream):
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.colorspace, encoder.color_range = (
            "yuv444p",
            colorspace,
            color_range,
        )

    planes = np.tile(np.rint(values).astype(np.uint8)[:, None, None], (1, 32, 32))
    frame = av.VideoFrame.from_ndarray(planes, "yuv444p")
    frame.colorspace, frame.color_range = colorspace, color_range
    return Clip(encode_clip(path, [frame], configure=set_tags))


@pytest.mark.parametrize(("color_range", "black", "scale"), [(1, 16, 219 / 255), (2, 0, 1)])
def test_ycgco_is_converted(tmp_path, color_range, black, scale):
    signal = np.array([[1, 2, 1], [-1, 2, -1], [2, 0, -2]]) @ RED / 4
    clip = encode_planes(tmp_path / "a.mp4", signal * scale + (black, 128, 128), 8, color_range)
    assert compute_error(clip.read_frame_at(0), RED) < 2


def test_unsupported_colour_matrix_is_named(tmp_path):
    frame = encode_planes(tmp_path / "a.mp4", [128] * 3, 14, 1).read_frame_at(0)
    with pytest.raises(VideoError, match="unsupported colour matrix 14"):
        _ = frame.pixels


def test_annotated_clip_is_tagged_and_preserves_colours(tmp_path):
    source = Clip(encode_clip(tmp_path / "a.mp4", [np.full((64, 64, 3), RED, np.uint8)]))
    attribute_names = {softbio.load("peta-resnet18"): "hairLong"}
    write_annotated_clip(source, Tracks([], np.zeros(1), []), attribute_names, tmp_path / "b.mp4")
    with av.open(tmp_path / "b.mp4") as container:
        decoder = container.streams.video[0].codec_context
        assert (decoder.colorspace, decoder.color_primaries, decoder.color_trc) == (1, 1, 1)
    actual = Clip(tmp_path / "b.mp4").read_frame_at(0).pixels[400, 400]
    assert actual.tolist() == pytest.approx(RED, abs=4)
