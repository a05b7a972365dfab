"""Simulated distance for bodies, ``sweep_distances`` and its figure."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import CROP, PORTRAIT, ROOT

import softbio
from softbio.attributes import Part
from softbio.explain.distance_sweep import DistanceSweep
from softbio.imaging.distance import simulate_body_distance, simulate_distance
from softbio.imaging.read import read_image

BODY_MODEL = "people-resnet18"
AGE_MODEL = "utkface-efficientnet-b3"
FACE = read_image(PORTRAIT)[40:240, 125:325]


def test_body_simulation_removes_detail_by_distance_and_visible_parts():
    stripes = np.repeat(np.arange(400) // 5 % 2 * 255, 450).reshape(400, 150, 3).astype(np.uint8)
    contrasts = [simulate_body_distance(stripes, metres).std() for metres in (4, 10, 80)]
    assert contrasts[0] > 100 > contrasts[1] > 20 > contrasts[2]
    # A head spans 22% of a body, so its crop gets as many pixels at 22% of the distance.
    np.testing.assert_array_equal(
        simulate_body_distance(stripes, 11, [Part.HEAD]), simulate_body_distance(stripes, 50)
    )
    assert simulate_body_distance(np.tile(stripes, (3, 1, 1)), 10).shape == (480, 60, 3)


def test_body_table_matches_predictions_on_simulated_crops():
    model = softbio.load(BODY_MODEL)
    table = softbio.sweep_distances(model, CROP, distances=(40, 0))
    assert list(table)[:4] == ["model", "distance", "attribute", "probability"]
    crops = {40: simulate_body_distance(read_image(CROP), 40), 0: CROP}
    assert list(table.distance.unique()) == list(crops)
    for distance_m, crop in crops.items():
        actual = table[table.distance == distance_m].set_index("attribute").probability
        expected = {name: item.probability for name, item in model.predict(crop).attributes.items()}
        assert actual.to_dict() == pytest.approx(expected, abs=1e-4)


def test_documented_example_runs(tmp_path, monkeypatch):
    (source,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/distance.md").read_text("utf-8"), re.S
    )
    (tmp_path / "assets").symlink_to(ROOT / "assets")
    monkeypatch.chdir(tmp_path)
    exec(source, {})
    assert "43 px" in (tmp_path / "distance.svg").read_text("utf-8")


def test_sweep_masks_the_attributes_that_the_original_masks():
    grey = read_image(CROP).mean(2).astype(np.uint8)
    table = softbio.sweep_distances(BODY_MODEL, grey, (0, 80))
    near, far = (rows[rows.probability.isna()] for _, rows in table.groupby("distance"))
    assert list(near.attribute) == list(far.attribute)
    assert set(far.verdict) == {"no colour"}


def test_age_table_and_figure_report_interval_and_direction():
    model = softbio.load(AGE_MODEL)
    expected = model.predict(simulate_distance(FACE, 10))
    (row,) = softbio.sweep_distances(model, FACE, [10]).to_dict("records")
    assert (row["age"], row["age.low"], row["age.high"]) == pytest.approx(
        (expected.age.years, expected.age.low, expected.age.high), abs=0.01
    )
    _, (gender,), (age,) = softbio.draw_distance_figure(model, FACE, distances=[10]).rows
    assert gender.note == f"evidence for {'male' if expected.male.present else 'female'}"
    is_older = expected.age.years >= model.config.age_mean
    assert age.note == f"evidence for {'older' if is_older else 'younger'}"


def test_figure_has_a_column_per_distance_and_a_row_per_attribute():
    figure = softbio.draw_distance_figure(BODY_MODEL, CROP, ["Jeans", "long hair"], (0, 40))
    assert [panel.model for panel in figure.rows[0]] == ["Original", "40 m"]
    labels = [[panel.caption.splitlines()[0] for panel in row] for row in figure.rows[1:]]
    assert labels == [["Jeans"] * 2, ["Long hair"] * 2]


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [((1, 1, 1, 1), 40), ((1, 1, 0, 1), 10), ((1, 0, 1, 1), 0), ((0, 1, 1, 1), None)],
)
def test_find_max_distance_stops_at_first_absence(outcomes, expected):
    results = [
        SimpleNamespace(attributes={"a": SimpleNamespace(present=bool(outcome))})
        for outcome in outcomes
    ]
    sweep = DistanceSweep(None, results[0], dict(zip((10, 20, 40), results[1:], strict=True)))
    assert sweep.find_max_distance("a") == expected


@pytest.mark.parametrize("distances", [(), 10, "10", [-1], [float("nan")], [float("inf")]])
def test_invalid_distances_raise(distances):
    with pytest.raises(softbio.SoftbioError, match="distances is"):
        softbio.sweep_distances(BODY_MODEL, CROP, distances)


@pytest.mark.parametrize("models", [[], ["celeba-resnet18"], [BODY_MODEL, AGE_MODEL]])
def test_unsupported_models_raise(models):
    with pytest.raises(softbio.ModelError, match="only body models or only age models"):
        softbio.sweep_distances(models, CROP)
