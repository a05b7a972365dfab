"""Conversion of logits to calibrated probabilities, and threshold rules."""

import re
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveFloat

from softbio.errors import SoftbioError
from softbio.settings import Settings

Probability = Annotated[float, Field(ge=0, le=1)]
CalibrationSplit = Literal["validation", "train"]


def parse_rule(text: str) -> str:
    """Return the canonical spelling of the threshold rule ``text``.

    >>> parse_rule("F1"), parse_rule("FPR@10%"), parse_rule("0.5")
    ('f1', 'fpr@10', '0.5')
    """
    rule = str(text).strip().lower()
    if rule in ("f1", "f1-capped", "0.5"):
        return rule
    match = re.fullmatch(r"fpr@(\d+(?:\.\d+)?)(%?)", rule)
    # Without a percent sign, fpr@0.1 could mean 0.1% or 10%.
    if match and 0 < (percent := float(match[1])) < 100 and (percent >= 1 or match[2]):
        return f"fpr@{percent:g}" + ("%" if percent < 1 else "")
    raise SoftbioError(
        f"{text!r} is not a threshold rule. Use f1, f1-capped, 0.5, or fpr@X with X in percent, "
        "such as fpr@10 or fpr@0.5%."
    )


def apply_platt_scaling(logits: Any, slope: Any, intercept: Any) -> Any:
    """Return ``sigmoid(slope * logits + intercept)``, clamped so that it never saturates.

    Saturation at 0 or 1 would lose the order of ``logits``. A tensor returns a tensor, for export.
    An array returns a float64 array.
    """
    if not isinstance(logits, torch.Tensor):
        return apply_platt_scaling(
            torch.tensor(logits, dtype=torch.float64), slope, intercept
        ).numpy()
    scaled = logits * logits.new_tensor(slope) + logits.new_tensor(intercept)
    return scaled.clamp(-30, 30).sigmoid()


class Calibration(Settings):
    """Platt scaling per attribute, and thresholds on the scaled probability for several rules."""

    slope: list[PositiveFloat]
    intercept: list[float]
    thresholds: dict[str, list[Probability]]
    #: The default threshold rule.
    rule: str
    #: None until the model is calibrated.
    fitted_on: CalibrationSplit | None = None
    pictures: int = 0

    @classmethod
    def create_identity(cls, output_count: int) -> Self:
        return cls(
            slope=[1.0] * output_count,
            intercept=[0.0] * output_count,
            thresholds={"0.5": [0.5] * output_count},
            rule="0.5",
        )

    def to_probabilities(self, logits: Any) -> Any:
        return apply_platt_scaling(logits, self.slope, self.intercept)
