"""Count tracks in synthetic clips, and time a real one: python benchmarks/clips.py DATA [VTEST]

DATA holds pennfudan. VTEST is OpenCV's vtest.avi, to time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from mosaics import make_background
from PIL import Image

import softbio
from softbio.imaging.read import read_image

SIZE = (768, 432)
SECONDS = 7
FPS = 10


def write_clip(path, frames, codec="libx264", rotation=0, **tags):
    """Encode ``frames``, pairs of seconds and pixels, to ``path``. Time resolution is <= 0.1 s."""
    time_base = Fraction(1, 10 if path.suffix == ".avi" else 1000)
    with av.open(path, "w") as file:
        options = {} if codec == "mpeg4" else {"crf": "16"}
        if codec in ("libx265", "hevc"):
            options["x265-params"] = "log-level=none"
        stream = file.add_stream(codec, FPS, options=options)
        stream.codec_context.time_base = time_base
        for index, (seconds, pixels) in enumerate(frames):
            if not index:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
                stream.set_display_rotation(rotation)
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            for name, value in tags.items():
                setattr(frame, name, value)
                if not index:
                    setattr(stream.codec_context, name, value)
            frame.pts, frame.time_base = round(seconds / time_base), time_base
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


def read_cutouts(root):
    """Return RGBA cutouts of Penn-Fudan's single-person scenes, which no model was trained on."""
    people = []
    for path in sorted((root / "PNGImages").iterdir()):
        mask = Image.open(next((root / "PedMasks").glob(f"{path.stem}_mask.*")))
        if np.max(mask) == 1:
            person = Image.fromarray(np.dstack([read_image(path), 255 * np.asarray(mask)]))
            people.append(person.crop(mask.getbbox()))
    return people


def generate_crossing_frames(people, seed, count=5):
    """Yield frames in which ``count`` of ``people`` cross in both directions, nearest in front."""
    rng = np.random.default_rng(seed)
    background, walkers = Image.fromarray(make_background(SIZE, rng)), []
    for order, index in enumerate(rng.choice(len(people), count, replace=False)):
        height = round(110 + 90 * (order + rng.random()) / count)
        person = people[index].resize(
            (people[index].width * height // people[index].height, height)
        )
        speed = rng.uniform(0.5, 0.9) * height * (-1) ** order
        walkers.append((person, speed, rng.uniform(2, SECONDS - 2), rng.uniform(-8, 8)))
    for seconds in np.arange(SECONDS * FPS) / FPS:
        frame = background.copy()
        for person, speed, crossing_time, drift in walkers:
            x, y = (
                SIZE[0] / 2 + speed * (seconds - crossing_time),
                person.height * 0.8 + drift * seconds,
            )
            frame.paste(person, (round(x), round(y)), person)
        yield seconds, np.asarray(frame)


def count_tracks(root, directory, seeds=range(6)):
    people = read_cutouts(root)
    paths = (
        write_clip(directory / "crossing.mp4", generate_crossing_frames(people, seed))
        for seed in seeds
    )
    return {
        "people": 5 * len(seeds),
        "tracks": sum(len(softbio.analyze_video(path, [])) for path in paths),
    }


def measure_predict_command(path, *options):
    command = [sys.executable, "-m", "softbio", "predict", path, "-m", "people-resnet34", "--csv"]
    start = time.perf_counter()
    with subprocess.Popen([*command, *options], stdout=subprocess.DEVNULL) as process:
        _, _, usage = os.wait4(process.pid, 0)
    return {"seconds": time.perf_counter() - start, "peak MB": usage.ru_maxrss / 2**10}


def create_looped_clip(source, path, repeat_count):
    """Concatenate ``repeat_count`` copies of ``source`` into ``path``, without re-encoding."""
    with av.open(path, "w") as file:
        for index in range(repeat_count):
            with av.open(source) as container:
                stream = (
                    file.streams[0]
                    if index
                    else file.add_stream_from_template(container.streams.video[0])
                )
                for packet in container.demux(video=0):
                    if packet.size:
                        packet.pts = packet.dts = (
                            packet.dts + index * container.streams.video[0].frames
                        )
                        packet.stream = stream
                        file.mux(packet)
    return path


if __name__ == "__main__":
    data = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as name:
        print(json.dumps(count_tracks(data / "pennfudan", Path(name))))
        for clip in sys.argv[2:]:
            print(json.dumps(measure_predict_command(clip)))
            for video_path in (clip, create_looped_clip(clip, Path(name, "long.avi"), 10)):
                print(json.dumps(measure_predict_command(video_path, "--rate", "1")))
