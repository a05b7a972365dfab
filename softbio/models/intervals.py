"""Prediction intervals for an age network's outputs."""

from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from softbio.settings import Settings

#: The fraction of true ages that the intervals should contain.
COVERAGE = 0.9
#: A distribution has a probability for each of the years 0 to 100.
YEAR_COUNT = 101


def compute_quantile(distribution: torch.Tensor, fraction: torch.Tensor | float) -> torch.Tensor:
    """Return the age at the quantile ``fraction`` of each row of ``distribution``.

    Each year's probability is spread evenly over half a year on either side.

    >>> float(compute_quantile(torch.tensor([0, 0.5, 0.5]), 0.75))
    2.0
    """
    cumulative = distribution.cumsum(-1) - distribution
    return ((fraction - cumulative) / distribution.clamp_min(1e-12)).clamp(0, 1).sum(-1) - 0.5


class QuantileIntervals(Settings):
    """Per-face intervals: the predicted distribution without a conformal tail at each end."""

    #: The probability to leave out at each end, by distance class.
    tails: list[Annotated[float, Field(ge=0, le=0.5)]]
    #: A weight per distance class and year. It raises the ages that would be undercovered.
    weights: list[list[PositiveFloat]]

    def __len__(self) -> int:
        return len(self.tails)

    def apply_weights(self, distribution: torch.Tensor, distance: torch.Tensor) -> torch.Tensor:
        """Reweight ``distribution``, mixing the classes by their probabilities in ``distance``."""
        weighted = distribution * (distance @ distance.new_tensor(self.weights))
        return weighted / weighted.sum(-1, keepdim=True)

    def compute_bounds(
        self, years: torch.Tensor, distribution: torch.Tensor, distance: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return bounds that enclose ``years``. ``distance`` holds N x classes probabilities."""
        tail = (distance * distance.new_tensor(self.tails)).sum(-1, keepdim=True)
        weighted = self.apply_weights(distribution, distance)
        low, high = compute_quantile(weighted, tail), compute_quantile(weighted, 1 - tail)
        return low.minimum(years), high.maximum(years)

    @model_validator(mode="after")
    def _check_weights_shape(self) -> Self:
        if list(map(len, self.weights)) != [YEAR_COUNT] * len(self):
            raise ValueError(f"weights must have {len(self)} rows of {YEAR_COUNT} values")
        return self


class TableIntervals(Settings):
    """For a scalar age head: conformal half-widths by distance class and age."""

    #: The predicted ages that the columns belong to. Widths are interpolated between them.
    ages: list[float] = Field(min_length=1)
    #: A row per distance class, nearest first. No row is narrower than the one before.
    half_widths: list[list[NonNegativeFloat]]

    def __len__(self) -> int:
        return len(self.half_widths)

    def compute_half_width(
        self, years: torch.Tensor, distance_probabilities: torch.Tensor
    ) -> torch.Tensor:
        """Return the half-widths for N ``years`` and N x classes ``distance_probabilities``."""
        ages, widths = years.new_tensor(self.ages), years.new_tensor(self.half_widths)
        by_class = widths[:, 0]
        if len(self.ages) > 1:
            # Linear interpolation: the first width, plus the covered fraction of each segment.
            segment_fractions = (years[..., None] - ages[:-1]) / (ages[1:] - ages[:-1])
            segment_fractions = segment_fractions.clamp(0, 1)
            by_class = by_class + segment_fractions @ (widths[:, 1:] - widths[:, :-1]).T
        return (by_class * distance_probabilities).sum(-1)

    def compute_bounds(
        self, years: torch.Tensor, distribution: torch.Tensor, distance: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        radius = self.compute_half_width(years, distance)
        return years - radius, years + radius

    @model_validator(mode="after")
    def _check_table_shape(self) -> Self:
        if any(len(row) != len(self.ages) for row in self.half_widths):
            raise ValueError(
                f"half_widths must have one column per entry of ages ({len(self.ages)})"
            )
        return self
