import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

import softbio
from softbio.studies.randomisation import (
    compute_abs_correlations,
    reset_model,
    summarise_correlations,
)


@given(st.integers(0, 1000))
def test_abs_correlations_match_scipy(seed):
    heatmaps, other_heatmaps = np.random.default_rng(seed).normal(size=(2, 3, 40)).clip(0)
    expected = [
        abs(spearmanr(a, b).statistic) for a, b in zip(heatmaps, other_heatmaps, strict=True)
    ]
    np.testing.assert_allclose(
        compute_abs_correlations(heatmaps, other_heatmaps), expected, atol=1e-12
    )


def test_summary_ignores_sign_and_counts_empty_heatmaps_separately():
    original = np.tile(np.arange(8.0), (4, 1))
    correlations = compute_abs_correlations(original, original * [[1], [-1], [0], [1]])
    summary = summarise_correlations(correlations[None], np.full(4, 0.25), np.arange(4))
    assert (summary.correlation.value, summary.empty) == (1, 0.25)
    assert (summary.control.value, summary.excess.value) == (0.25, 0.75)
    assert summarise_correlations(np.full((1, 4), np.nan), np.ones(4), np.arange(4)) is None


@pytest.mark.parametrize(
    ("retained_stages", "reset_prefixes"),
    [(0, ("",)), (4, ("backbone.layer4", "classifier")), (5, ("classifier",))],
)
def test_reset_model_reinitialises_only_unretained_stages(retained_stages, reset_prefixes):
    model = softbio.load("peta-resnet18")
    before = {name: tensor.clone() for name, tensor in model.runner.network.state_dict().items()}
    after = reset_model(model, retained_stages, 0).runner.network.state_dict()
    for name, trained in before.items():
        assert torch.equal(model.runner.network.state_dict()[name], trained)
        if trained.is_floating_point():
            assert torch.equal(after[name], trained) != name.startswith(reset_prefixes), name
    assert all(tensor.all() for name, tensor in after.items() if name.endswith("bn2.weight"))
