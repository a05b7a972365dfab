"""The depth study's fraction of occlusion's effect outside the body part, and its control."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import softbio
from softbio.data import read_dataset
from softbio.reporting.evidence.depth import build_occlusion_section
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.records import (
    OCCLUSION_OUTSIDE,
    OVERALL,
    DepthGroup,
    DepthRow,
    Estimate,
)
from softbio.studies.depth import compare_models, validate_control
from softbio.studies.probes import measure_occlusion_outside

HAT = "accessoryHat"


class BandNetwork(nn.Module):
    """Its logit is the high-frequency contrast in ``rows`` of the input."""

    def __init__(self, rows):
        super().__init__()
        self.rows, self.features = rows, nn.Conv2d(3, 1, 3, padding=1, bias=False)
        self.features.weight.data = torch.full((1, 3, 3, 3), -1 / 8)
        self.features.weight.data[..., 1, 1] = 1

    def forward(self, batch):
        return self.features(batch)[:, :, self.rows].abs().mean((2, 3))


def create_estimate(value, margin=0.01):
    return Estimate(value=value, low=value - margin, high=value + margin)


def create_row(gain):
    networks = [create_estimate(0.3), create_estimate(0.3 + gain)]
    return DepthRow(cases=10, networks=networks, gains=[create_estimate(gain)])


def test_outside_fraction_separates_cue_on_head_from_cue_on_legs(toy_data):
    dataset = read_dataset(toy_data).select_rows(np.arange(3)).select_attributes([HAT])
    cases = np.array([[True], [True], [False]])
    on_head, on_legs = (
        measure_occlusion_outside(
            softbio.wrap(BandNetwork(rows), attributes=[HAT], size=(64, 32)), dataset, cases
        )
        for rows in (slice(1, 4), slice(40, 50))
    )
    assert np.isnan(on_head[2, 0])
    assert on_head[:2].max() < 0.25
    assert on_legs[:2].min() > 0.99


def test_control_is_measured_on_same_cases_as_family(toy_data, trained_directory):
    model, dataset = softbio.load(trained_directory), read_dataset(toy_data).get_split("test")
    group = compare_models({"shallow": model, "deep": model}, dataset, 5, control=model)
    row = group.measures[OCCLUSION_OUTSIDE][OVERALL]
    assert 0 < row.networks[0].value < 1
    assert group.control == row
    assert DepthGroup.model_validate_json(group.model_dump_json()) == group


def test_control_requires_same_recipe_and_another_seed(trained_directory):
    model = softbio.load(trained_directory)
    recipe = model.config.recipe

    def create_control(**overrides):
        return replace(model, config=model.config.model_copy(update={"recipe": recipe | overrides}))

    validate_control(create_control(seed=7), recipe)
    with pytest.raises(softbio.ModelError, match="seed="):
        validate_control(model, recipe)
    with pytest.raises(softbio.ModelError, match="epochs=99"):
        validate_control(create_control(seed=7, epochs=99), recipe)


@pytest.mark.parametrize(
    ("gain", "control_gain", "expected"),
    [
        (0.1, 0.02, "more, beyond what a second seed gives"),
        (-0.1, 0.02, "less, beyond what a second seed gives"),
        (0.1, -0.12, "more, but a second seed gives as large a change"),
        (0.1, None, "more, but without a second seed"),
        (0.005, 0.0, "no measurable change"),
    ],
)
def test_occlusion_verdict_depends_on_control(gain, control_gain, expected):
    group = DepthGroup(
        models=["peta-resnet18", "peta-resnet34"],
        epochs=1,
        specs={},
        measures={OCCLUSION_OUTSIDE: {OVERALL: create_row(gain)}},
        control=None if control_gain is None else create_row(control_gain),
    )
    markdown = build_occlusion_section({"PETA": group}, None).markdown
    assert f"PETA ResNet34: {expected}" in markdown
    assert ("ResNet18, second seed" in markdown) == (control_gain is not None)


def test_occlusion_section_is_omitted_without_measure():
    families = {
        name: group.model_copy(update={"measures": {"accuracy": group.measures["accuracy"]}})
        for name, group in Evidence.from_directory().families.items()
    }
    assert build_occlusion_section(families, None) is None
