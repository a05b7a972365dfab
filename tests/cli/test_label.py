"""The ``label`` command: from a directory of unlabelled crops to a new attribute."""

import csv
import re
import shlex

import numpy as np
import pytest
from gradio_client import Client
from helpers import ASSETS, ROOT, build_command, serve_app
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

import softbio
from softbio.reporting.contact_sheet import select_review_rows
from softbio.training.teacher import prompt_scoring
from softbio.training.teacher.zero_shot import parse_prompts


@pytest.mark.parametrize(
    ("attribute", "message"),
    [
        ("x=a black man", "race or ethnicity"),
        ("isAsian=a hat", "race or ethnicity"),
        ("x=dark-skinned", "race or ethnicity"),
        ("x=a Muslim", "religion"),
        ("hijab", "religion"),
        ("x=someone who looks pregnant", "health"),
        ("x=in a wheelchair", "health"),
        ("x=GAY", "sexuality"),
        ("=a hat", "Invalid attribute"),
        ("hat=", "Invalid attribute"),
        ("split=a slit skirt", "conflicts with another column"),
        ("File=a folder", "conflicts with another column"),
    ],
)
def test_label_rejects_invalid_attributes(cli, tmp_path, attribute, message):
    assert message in cli("label", ASSETS, "--attribute", attribute).error
    assert list(tmp_path.iterdir()) == []


def test_parse_prompts_accepts_non_sensitive_prompts():
    prompts = [
        "vest=a white hi-vis vest",
        "bib=a race bib",
        "face_mask",
        "hair=straight black hair",
        "mask=a black face mask",
        "top_is_black",
    ]
    assert list(parse_prompts(prompts).values())[2] == "face mask"


@given(st.integers(0, 1000), st.sampled_from([0, 0.1, 0.5]), st.floats(-0.005, 0.005))
def test_estimate_probabilities_recovers_labels_at_any_positive_rate(seed, rate, offset):
    rng = np.random.default_rng(seed)
    labels = np.arange(300) < 300 * rate
    scores = rng.normal(-0.028 + 0.036 * labels + offset, 0.012)
    probabilities = prompt_scoring.estimate_probabilities(scores)
    assert ((probabilities > 0.5) == labels).mean() > 0.85
    assert (np.diff(probabilities[np.argsort(scores)]) >= 0).all()


@given(st.lists(st.floats(0, 1), min_size=1, max_size=80))
def test_contact_sheet_groups_are_disjoint_and_match_threshold(values):
    positive, uncertain, negative = select_review_rows(np.array(values)).values()
    assert len({*positive, *uncertain, *negative}) == len(positive + uncertain + negative) > 0
    assert all(values[row] >= 0.5 for row in positive)
    assert all(values[row] < 0.5 for row in negative)


@pytest.mark.slow
def test_zero_shot_tutorial_commands_run(cli, tmp_path):
    """Run docs/new-attribute.md's commands verbatim, with the real teacher, on example copies."""
    (crop_directory := tmp_path / "crops").mkdir()
    for name in ("red", "suit", "coat"):
        image = Image.open(ASSETS / f"pedestrian-{name}.png")
        for index in range(10):
            augmented = ImageEnhance.Brightness(image.rotate(index - 5)).enhance(0.9 + index / 40)
            (ImageOps.mirror(augmented) if index % 2 else augmented).save(
                crop_directory / f"{name}-{index:04d}.png"
            )
    blocks = re.findall(
        r"```sh\n(.*?)```", (ROOT / "docs/new-attribute.md").read_text("utf-8"), re.DOTALL
    )
    label, train, explain, app = (shlex.split(line)[1:] for line in "".join(blocks).splitlines())

    (crop_directory / "broken.jpg").write_text("no")
    run = cli(*label)
    assert (run.ok, "broken.jpg" in run.err) == (False, True)
    with (tmp_path / "labels.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), list(rows[0])) == (30, ["file", "red_jacket"])
    assert all((float(row["red_jacket"]) > 0.5) == ("red" in row["file"]) for row in rows)
    assert np.asarray(Image.open(tmp_path / "labels-red_jacket.sheet.png")).std() > 40
    assert "--overwrite" in cli(*label).error

    run = cli(*train)
    assert "Starting from people-resnet18" in run.err
    assert "Untested" in run.out
    assert re.search("Red jacket, my-labels-resnet18: yes.*untested", cli(*explain).out)
    negative_prediction = softbio.load("my-labels-resnet18").predict(ASSETS / "pedestrian-suit.png")
    assert not negative_prediction.attributes["red_jacket"].present
    with serve_app(tmp_path, build_command(*app)) as address:
        models = Client(address, verbose=False).predict(api_name="/models")
    assert ["red_jacket"] in [model["attributes"] for model in models]
