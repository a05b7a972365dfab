"""The meaning of a wrapped module's output columns, and their conversion to logits."""

from typing import Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import nn

from softbio.errors import ModelError
from softbio.settings import Settings

OutputType = Literal["logits", "probabilities"]

_TINY = torch.finfo(torch.float32).tiny
#: How far a probability, or a sum of them, may be off through rounding.
PROBABILITY_TOLERANCE = 1e-3


class OutputLayout(Settings):
    """Columns are binary attributes, then each group of ``classes``, then ``regression``."""

    #: By group, the attributes that are mutually exclusive classes of one softmax.
    classes: dict[str, list[str]] = Field(default_factory=dict)
    regression: list[str] = Field(default_factory=list)
    #: Of the attribute and class columns. Regression columns are never converted.
    output_type: OutputType = "logits"

    @property
    def class_names(self) -> list[str]:
        return [name for names in self.classes.values() for name in names]

    def split_columns(self, outputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the binary columns, each class group's columns and the regression columns."""
        widths = [*map(len, self.classes.values()), len(self.regression)]
        return outputs.split([outputs.shape[1] - sum(widths), *widths], 1)

    def register_conversion_hook(self, module: nn.Module) -> nn.Module:
        """Make ``module`` return, for each attribute, the logit whose sigmoid is its probability.

        A hook leaves the layer names and the state dict's keys unchanged.
        """
        if self.classes or self.output_type == "probabilities":
            module.register_forward_hook(self._convert_outputs)
        return module

    def _convert_outputs(self, _: nn.Module, __: object, output: Any) -> torch.Tensor:
        binary, *groups, regression = self.split_columns(getattr(output, "logits", output))
        if self.output_type == "probabilities":
            probabilities = torch.cat([binary, *groups], 1).detach()
            if not is_probability(probabilities).all():
                raise ModelError(
                    f"The module's outputs range from {probabilities.min():.3g} to "
                    f'{probabilities.max():.3g}, expected 0 to 1 for output_type="probabilities". '
                    'Pass output_type="logits", or name numeric outputs in regression=.'
                )
            binary = torch.logit(binary, eps=1e-7)
            groups = [group.clamp_min(_TINY).log() for group in groups]
        return torch.cat([binary, *map(_compute_one_vs_rest_logits, groups), regression], 1)

    @model_validator(mode="after")
    def _check_group_sizes(self) -> Self:
        for group, names in self.classes.items():
            if len(names) < 2:
                raise ValueError(f"classes[{group!r}] has {len(names)} names, expected at least 2")
        return self


def is_probability(values: torch.Tensor) -> torch.Tensor:
    """Return a mask of the values from 0 to 1."""
    return (values >= -PROBABILITY_TOLERANCE) & (values <= 1 + PROBABILITY_TOLERANCE)


def _compute_one_vs_rest_logits(scores: torch.Tensor) -> torch.Tensor:
    """Return ``logit(softmax(scores))`` for N x K scores, without saturating and in O(N K)."""
    is_top = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.argmax(1, True), True)
    # Every other class has a probability of at most 0.5, so 1 - p is accurate.
    other_scores = scores.masked_fill(is_top, -torch.inf)
    log_total = scores.logsumexp(1, keepdim=True)
    log_rest = log_total + torch.log1p(-(other_scores - log_total).exp())
    return scores - torch.where(is_top, other_scores.logsumexp(1, keepdim=True), log_rest)
