"""Multi-source face models, with an age distribution and localised heatmaps."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import PORTRAIT, TOY_AGE_RECIPE, draw_toy_face, write_toy_utkface
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import softbio
from softbio.data import celeba, read_dataset, read_sources, utkface
from softbio.data.sources import Source
from softbio.errors import DataError
from softbio.evaluation import evaluate
from softbio.evaluation.calibration import fit_platt
from softbio.evaluation.intervals import fit_quantiles, impute_ages
from softbio.imaging.align import align_face
from softbio.imaging.occluders import HELD_OUT_OCCLUDERS, TRAINING_OCCLUDERS, draw_occluder
from softbio.imaging.read import read_image
from softbio.models.intervals import YEAR_COUNT, compute_quantile
from softbio.reporting.card import render_model_card
from softbio.training.age_loss import _compute_band_loss
from softbio.training.face_augment import apply_cutmix, transplant_faces
from softbio.training.task import scale_weights_by_source

seeds = st.integers(0, 2**31)
DISTRIBUTION_RECIPE = (
    TOY_AGE_RECIPE.replace(
        "[3, 4]", '[3, 4], last_stride = 1, head = "linear", distribution = true'
    )
    .replace("occlusion = 0.1", "cutmix = 0.3, covering = 0.1, turn = 0.2")
    .replace("epochs = 8", "epochs = 20")
    + """
loss = { age = 1.2, age_error = "absolute", cells = 0.15 }
sources = [{ path = "utkface" }, { path = "lfw", calibration_weight = 3 }]
"""
)


def write_sources(root):
    """Write toy UTKFace, and the portrait in LFW's layout. The last image has no face."""
    write_toy_utkface(root / "utkface")
    (root / "lfw/images").mkdir(parents=True)
    lines = ["file,male,split"]
    for index, split in enumerate(["train", "validation", "test"] * 2 + ["test"]):
        corner = (100 + 3 * index, 0) if index < 6 else (260, 260)
        image = Image.open(PORTRAIT).crop((*corner, corner[0] + 250, corner[1] + 250))
        image.save(root / f"lfw/images/{index}.png")
        lines.append(f"images/{index}.png,{index % 2},{split}")
    (root / "lfw/labels.csv").write_text("\n".join(lines))
    (root / "ages.toml").write_text(DISTRIBUTION_RECIPE)
    return root


def write_fairface(root, bands=("03-Sep", "Oct-19", "20-29", "more than 70")):
    """Write the portrait in FairFace's layout. Both splits have the same file names."""
    for split in ("train", "val"):
        (root / split).mkdir(parents=True)
        lines = ["file,age,gender,race,service_test"]
        for index, band in enumerate(bands):
            left = 100 + 3 * index + (split == "val")
            Image.open(PORTRAIT).crop((left, 0, left + 250, 250)).save(
                root / f"{split}/{index}.png"
            )
            gender, group = ("Male", "Female")[index % 2], ("A_B", "C")[index > 0]
            lines.append(f"{split}/{index}.jpg,{band},{gender},{group},TRUE")
        (root / f"fairface_label_{split}.csv").write_text("\n".join(lines))
    return root


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SOFTBIO_CACHE", str(tmp_path / "cache"))
    return write_sources(tmp_path / "data")


def test_secondary_source_alignment_matches_analyze(data_directory):
    faces = read_sources(data_directory, [Source(path="utkface"), Source(path="lfw")], [])
    assert (faces.source_names, np.bincount(faces.source_indices).tolist()) == (
        ("UTKFace", "LFW"),
        [200, 6],
    )
    assert np.isnan(faces.ages).tolist() == [False] * 200 + [True] * 6
    model = softbio.load("utkface-efficientnet-b3")
    (subject,) = softbio.analyze(faces.paths[200], model, framing="crop")
    assert (
        np.abs(faces.landmarks[200] - subject.face.landmarks).max() < 0.05 * subject.face.box.height
    )
    assert np.array_equal(
        faces.read_image(200),
        align_face(read_image(faces.paths[200]), faces.landmarks[200], utkface.FRAME),
    )


def test_fairface_gives_age_bands_and_groups_only_for_reports(data_directory):
    write_fairface(data_directory / "fairface")
    faces = read_sources(data_directory, [Source(path="utkface"), Source(path="fairface")], [])
    assert np.isnan(faces.age_bands[:200]).all()
    assert (faces.attributes, faces.categories) == (["Male"], {})
    fairface = faces.select_rows(np.arange(200, 208))
    assert fairface.splits.tolist() == ["validation", *["train"] * 3, *["test"] * 4]
    assert [path.parent.name for path in fairface.paths] == ["train"] * 4 + ["val"] * 4
    assert fairface.age_bands[:4].tolist() == [[3, 9], [10, 19], [20, 29], [70, np.inf]]
    assert fairface.labels[:4, 0].tolist() == [True, False, True, False]
    with pytest.raises(DataError, match="'Sep-03'"):
        read_dataset(write_fairface(data_directory / "damaged", ["Sep-03"]))


def test_reports_score_each_fairface_group(data_directory):
    write_fairface(data_directory / "fairface", ["0-2", "30-39", "40-49", "20-29"])
    faces = read_sources(data_directory, [Source(path="utkface"), Source(path="fairface")], [])
    faces = faces.select_rows(np.r_[np.flatnonzero(faces.splits == "test")[:2], 204:208])
    model = softbio.load("utkface-efficientnet-b3")
    results = model.predict_batch(map(faces.read_image, range(2, 6)))
    in_band = [
        low <= round(result.age.years) <= high
        for result, (low, high) in zip(results, faces.age_bands[2:], strict=True)
    ]
    report = evaluate(model, faces)
    groups = report.by_group["FairFace group"]
    assert {name: scores.faces for name, scores in groups.items()} == {
        "Everyone": 4,
        "A or B": 1,
        "C": 3,
    }
    is_correct = [result.male.present for result in results] == faces.labels[2:, 0]
    assert groups["C"].gender_accuracy == pytest.approx(is_correct[1:].mean())
    assert groups["C"].band_accuracy == pytest.approx(np.mean(in_band[1:]))
    assert re.search(r"A or B +\| 1 ", render_model_card("model", model.config, report))


def test_band_loss_is_negative_log_probability_inside_band():
    heads = SimpleNamespace(years=torch.zeros(3, YEAR_COUNT))
    bounds = torch.tensor([[10, 19], [70, torch.inf], [0, torch.inf]])
    probabilities = (-_compute_band_loss(heads, bounds)).exp() * YEAR_COUNT
    assert probabilities.tolist() == pytest.approx([10, 31, 101])


SHARED_DRAWS = pytest.mark.xfail(
    strict=True, reason="at seed 0, the centres repeat impute_ages' draws"
)


@pytest.mark.parametrize("seed_suffix", [pytest.param([], marks=SHARED_DRAWS), [1]])
@settings(max_examples=10)
@given(seed=seeds)
def test_imputed_ages_give_same_intervals_as_exact_ages(seed_suffix, seed):
    rng, years = np.random.default_rng([seed, *seed_suffix]), np.arange(YEAR_COUNT)
    centres = rng.uniform(20, 45, 4000)
    distributions = np.exp(-(((years - centres[:, None]) / 6) ** 2) / 2)
    distributions /= distributions.sum(1, keepdims=True)
    ages = rng.normal(centres, 6).round().clip(0)
    bounds = (ages // 10 * 10)[:, None] + (0, 9)
    bounds[:100] = np.nan
    imputed = impute_ages(distributions, np.where(np.isnan(bounds[:, 0]), ages, np.nan), bounds)
    assert np.array_equal(imputed[:100], ages[:100])
    assert np.array_equal(imputed // 10, ages // 10)
    actual, expected = (
        fit_quantiles(distributions, values, np.ones((4000, 1))).tails for values in (imputed, ages)
    )
    assert actual == pytest.approx(expected, abs=0.012)


def test_source_balancing_and_train_only_source(data_directory):
    sources = [Source(path="utkface", balance=("age",), epoch_pictures=50)]
    sources.append(Source(path="lfw", calibration_weight=0))
    faces = read_sources(data_directory, sources, [])
    assert faces.splits[faces.source_indices == 1].tolist() == ["train"] * 2
    weights = scale_weights_by_source(np.ones(len(faces)), faces, sources)
    assert np.bincount(faces.source_indices, weights) == pytest.approx([50, 2])
    assert weights[faces.ages < 30].max() < weights[(faces.ages > 42) & (faces.ages < 54)].min()


def test_model_learns_age_distribution_and_localised_heatmaps(cli, data_directory):
    run = cli(
        "train",
        "--data",
        data_directory,
        "--recipe",
        data_directory / "ages.toml",
        "--out",
        "models/mine",
    )
    assert run.ok, run
    model, rng = softbio.load("mine"), np.random.default_rng(1)
    assert model.report.by_distance["Undegraded"].faces == model.report.covered.faces == 40
    assert model.report.by_distance["Undegraded"].mae < 12
    assert model.report.by_source["LFW"].faces == 2
    assert "Women right" in cli("evaluate", "mine", "--data", data_directory).out
    assert "Covered" in cli("evaluate", "mine", "--data", data_directory / "utkface").out
    man, woman = (np.array(draw_toy_face(70, male, rng)) for male in (True, False))
    result = model.predict(man)
    assert result.age_distribution.sum() == pytest.approx(1)
    assert result.age.low < 70 < result.age.high
    assert result.age_distribution[50:].sum() > 0.8
    heatmaps = model.predict(np.hstack([man[:, :32], woman[:, 32:]])).heatmaps
    assert heatmaps["Male"][:, :32].mean() > 2 * heatmaps["Male"][:, 32:].mean()
    assert heatmaps.against["Male"][:, 32:].mean() > 2 * heatmaps.against["Male"][:, :32].mean()
    assert read_dataset(data_directory / "lfw").source.name == "LFW"


@settings(max_examples=10)
@given(seeds)
def test_quantile_interval_coverage_per_distance_and_over_65(seed):
    rng, years = np.random.default_rng(seed), np.arange(YEAR_COUNT)
    prior = np.exp(-years / 30)

    def simulate_predictions(count=9000):
        """Simulate a network that has the prior and underestimates its observation noise."""
        true_ages, distance_classes = (
            rng.choice(years, count, p=prior / prior.sum()),
            rng.integers(2, size=count),
        )
        sigma = 5 + 5 * distance_classes[:, None]
        observations = true_ages[:, None] + sigma * rng.normal(size=(count, 1))
        probabilities = prior**2 * np.exp(-(((years - observations) / (0.8 * sigma)) ** 2) / 2)
        return (
            probabilities / probabilities.sum(1, keepdims=True),
            true_ages,
            np.eye(2)[distance_classes],
        )

    intervals = fit_quantiles(*simulate_predictions())
    probabilities, true_ages, distance = map(torch.tensor, simulate_predictions())
    low, high = intervals.compute_bounds(
        compute_quantile(probabilities, 0.5), probabilities, distance
    )
    is_covered = ((low <= true_ages) & (true_ages <= high)).numpy()
    for rows in (distance.T == 1).numpy():
        assert is_covered[rows].mean() == pytest.approx(0.9, abs=0.03)
        assert is_covered[rows & (true_ages > 65).numpy()].mean() > 0.78
        assert is_covered[rows & (true_ages < 13).numpy()].mean() > 0.78


@given(seeds, st.floats(0.01, 0.99))
def test_quantile_inverts_cumulative_distribution(seed, fraction):
    probabilities = np.random.default_rng(seed).dirichlet(np.full(YEAR_COUNT, 0.3))
    age = float(compute_quantile(torch.tensor(probabilities), fraction))
    assert probabilities @ (age + 0.5 - np.arange(YEAR_COUNT)).clip(0, 1) == pytest.approx(
        fraction, abs=1e-6
    )


def test_calibration_weight_equals_sample_repetition():
    logits, labels = np.array([-2.0, 1, 0.5, 3]), np.array([0, 0, 1, 1])
    weights = np.array([1, 5, 1, 2])
    repeated = fit_platt(logits.repeat(weights), labels.repeat(weights))
    assert fit_platt(logits, labels, weights) == pytest.approx(repeated, abs=1e-4)


@given(seeds, st.sampled_from([*TRAINING_OCCLUDERS, *HELD_OUT_OCCLUDERS]))
def test_covering_occludes_either_eyes_or_mouth(seed, kind):
    face = np.random.default_rng(0).integers(90, 160, (200, 200, 3), np.uint8)
    is_changed = (
        draw_occluder(face, utkface.FRAME, [kind], np.random.default_rng(seed)) != face
    ).any(2)
    assert is_changed[38:46, 46:54].any() != is_changed[130:138, 90:98].any()
    assert not set(TRAINING_OCCLUDERS) & set(HELD_OUT_OCCLUDERS)


@given(seeds)
def test_cutmix_and_transplant_replace_expected_pixels(seed):
    torch.manual_seed(seed)
    batch = torch.arange(6.0).view(6, 1, 1, 1).expand(6, 3, 32, 32)
    mixed, patch_masks = apply_cutmix(batch, 0.5)
    assert torch.equal(mixed != batch, patch_masks.bool().expand_as(batch))
    assert (patch_masks.mean((1, 2, 3)) <= 36 / 64).all()
    row_mask = torch.arange(6) >= 3
    transplanted = transplant_faces(batch, row_mask, row_mask.float(), celeba.FRAME)
    torch.testing.assert_close(transplanted[:, 0, 19, 16], torch.arange(6.0))
    assert transplanted[:3, 0, 0, 0].tolist() == [0, 1, 2]
    assert (transplanted[3:, 0, 0, 0] < 3).all()


def test_wide_interval_summary_omits_point_estimate():
    assert softbio.Age(34.2, 27, 44).summary == "34 years (27 to 44)"
    assert softbio.Age(34.2, 21, 60).summary == "21 to 60 years"
