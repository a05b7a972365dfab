"""Small synthetic data sets, and helpers that run the CLI and the app."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.io import savemat

import softbio
from softbio.known_attributes import get_default_spec

ROOT = Path(__file__).parent.parent
ASSETS = ROOT / "assets"
TEST_IMAGES = Path(__file__).parent / "pictures"
CROP = ASSETS / "pedestrian-red.png"
STREET = ASSETS / "street.jpg"
PORTRAIT = ASSETS / "portrait.jpg"

#: The row range of each attribute's coloured band in the toy images.
TOY_BANDS = {"accessoryHat": (0, 12), "lowerBodyJeans": (36, 50), "footwearSneaker": (55, 64)}
TOY_RECIPE = """
epochs = 5
batch_size = 16
pretrained = false
storage = "int8"
architecture = { backbone = "test_resnet", last_stride = 1 }
preprocessing = { height = 64, width = 32 }
optimizer = { learning_rate = 0.01 }
augmentation = { splice = [0.2, 0.2, 0.2], narrow = 0.2 }
loss = { sample_weights = "deepmar" }
"""


#: Recipe overrides that reduce a study's runs to seconds.
TINY_OVERRIDES = [
    "pretrained=false",
    "architecture.backbone=test_resnet",
    "batch_size=16",
    "epochs=4",
    "preprocessing={height=64,width=32}",
    "optimizer.learning_rate=0.01",
    "input_scales=[1]",
    "frozen_stages=0",
]


def to_set_options(overrides):
    return [f"--set={override}" for override in overrides]


def write_toy_peta(root, count=320):
    """Write PETA's layout. Half is train; ten validation and ten test images repeat its people."""
    rng = np.random.default_rng(0)
    labels = rng.random((count, 3)) < 0.4
    (root / "images").mkdir(parents=True)
    for number, row in enumerate(labels, 1):
        pixels = rng.integers(60, 120, (64, 28, 3), np.uint8)
        for channel, (top, bottom) in enumerate(TOY_BANDS.values()):
            pixels[top:bottom, :, channel] += np.uint8(130 * row[channel])
        Image.fromarray(pixels).save(root / "images" / f"{number:05d}.png")
    numbers = np.arange(1, count + 1)
    train, validation, test = np.split(numbers, [count // 2, count * 3 // 4])
    people = numbers.copy()
    people[validation[:10] - 1] = people[test[:10] - 1] = train[:10]
    partitions = np.empty((1, 1), object)
    partitions[0, 0] = {"train": train[:, None], "val": validation[:, None], "test": test[:, None]}
    content = {
        "data": np.column_stack([numbers, people, numbers * 0, people, labels]),
        "attribute": np.array(list(TOY_BANDS), object)[:, None],
        "selected_attribute": np.arange(3),
        "partion": partitions,
    }
    savemat(root / "PETA.mat", {"peta": content})
    return root


def build_command(*arguments):
    return [sys.executable, "-m", "softbio", *map(str, arguments)]


@contextmanager
def serve_app(directory, program=(sys.executable, ROOT / "app.py"), **environment):
    """Run ``program`` on loopback, with its temporary files in ``directory``. Yield its URL."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    log = directory / "server.log"
    with log.open("w") as stream:
        process = subprocess.Popen(
            program,
            cwd=directory,
            env=os.environ
            | {"GRADIO_SERVER_PORT": str(port), "TMPDIR": str(directory)}
            | environment,
            stdout=stream,
            stderr=stream,
        )
    try:
        wait_until(lambda: "is running" in log.read_text() or process.poll() is not None)
        assert f"running at http://127.0.0.1:{port}/" in log.read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait(60)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"condition not met within timeout={timeout} s"
        time.sleep(0.02)


TOY_AGE_RECIPE = """
task = "age"
epochs = 8
batch_size = 16
pretrained = false
storage = "int8"
oversampling = 0.3
architecture = { backbone = "test_efficientnet", blocks = [3, 4] }
preprocessing = { height = 32, width = 32, fit = "stretch" }
optimizer = { learning_rate = 0.004 }
curriculum = { shares = [1, 1, 1, 5], frozen_blocks = [2, 1, 0, 0] }
augmentation = { brightness = 0.02, colour = 0, occlusion = 0.1 }
stages = { equalise = false, background_blur = "" }
"""


def draw_toy_face(age, male, rng, hat=False):
    """Encode ``age`` in the red channel, ``male`` in blue, and ``hat`` in green at the top."""
    pixels = rng.integers(0, 30, (64, 64, 3)) + np.array([2.5 * age, 60, 40 + 140 * male])
    pixels[:20, :, 1] += 150 * hat
    return Image.fromarray(pixels.astype(np.uint8))


def write_toy_utkface(root, count=200):
    rng = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        age, gender = int(rng.integers(1, 90)), number % 2
        name = f"{age}_{gender}_{number % 5}_2017{number:013d}.jpg.chip.png"
        draw_toy_face(age, gender == 0, rng).save(root / name)
    return root


def write_toy_manifest(root, people=60):
    """Write each person at three measured distances, with an extra column and a group."""
    rng, lines = np.random.default_rng(0), ["file,subject,age,gender,distance,headwear,group"]
    (root / "faces").mkdir(parents=True)
    for person in range(people):
        age, male, hat = int(rng.integers(5, 85)), person % 2, person % 3 == 0
        for metres in (3, 5, 9):
            name = f"faces/{person}-{metres}.png"
            draw_toy_face(age, male, rng, hat).resize((150 // metres,) * 2).save(root / name)
            gender, headwear = "male" if male else "female", "=cap" if hat else "none"
            lines.append(
                f"{name},p{person},{age},{gender},{metres},{headwear},{'ab'[person % 4 < 2]}"
            )
    (root / "manifest.csv").write_text("\n".join(lines))
    return root / "manifest.csv"


def make_prediction(name, probability, threshold=0.5, **fields):
    """Build a prediction for the attribute ``name``, with its default spec."""
    return softbio.Attribute(name, probability, threshold, get_default_spec(name), **fields)


def write_toy_sources(root):
    """Write toy PETA, and similar images in CFPD's and VOC's layouts."""
    write_toy_peta(root / "peta")
    for directory in ("cfpd/images", "voc/images", "voc/others"):
        (root / directory).mkdir(parents=True)
    rng = np.random.default_rng(1)
    boxes, crops = ["file,item,x0,y0,x1,y1"], ["file,photo,truncated,feet_in_view"]
    for number in range(60):
        hat, pants, feet = rng.random(3) < 0.5
        for directory in ("cfpd", "voc"):
            pixels = rng.integers(60, 120, (64, 28, 3), np.uint8)
            pixels[:12, :, 0] += np.uint8(130 * hat)
            pixels[36:50, :, 1] += np.uint8(130 * pants)
            visible_pixels = pixels if feet or directory == "cfpd" else pixels[:40]
            Image.fromarray(visible_pixels).save(root / directory / "images" / f"{number}.png")
        other = rng.integers(150, 255, (40, 40, 3), np.uint8)
        Image.fromarray(other).save(root / "voc/others" / f"cat_{number}.png")
        garments = ["shirt,0,14,28,34"]
        if hat:
            garments.append("hat,0,0,28,12")
        if pants:
            garments.append("pants,0,36,28,50")
        boxes += [f"images/{number}.png,{garment}" for garment in garments]
        crops.append(f"images/{number}.png,{number // 2},0,{int(feet) if number % 3 else ''}")
    (root / "cfpd/boxes.csv").write_text("\n".join(boxes))
    (root / "voc/crops.csv").write_text("\n".join(crops))
    return root
