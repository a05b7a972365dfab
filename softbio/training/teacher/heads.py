"""A small head on SigLIP's frozen tokens, fitted to human annotations."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from softbio.attributes import AttributeSpec
from softbio.models.device import get_default_device
from softbio.progress import show_progress

BATCH_SIZE = 64

_EPOCHS = 4
_LEARNING_RATE = 1.5e-3


class AttributeHead(nn.Module):
    """Attention pooling per attribute, plus a linear layer on the pooled embedding.

    Colours of one slot share their attention, and one colour shares its values between slots.
    Red trousers are then recognised although nearly every red label is of a top.
    """

    def __init__(self, width: int, specs: Sequence[AttributeSpec]) -> None:
        super().__init__()
        self.query = _assign_indices(
            [spec.slots if spec.colour else index for index, spec in enumerate(specs)]
        )
        self.value = _assign_indices([spec.colour or index for index, spec in enumerate(specs)])
        self.is_global = nn.Buffer(torch.tensor([not spec.colour for spec in specs]))
        self.queries = nn.Linear(width, max(self.query) + 1)
        self.values = nn.Linear(width, max(self.value) + 1)
        self.pooled = nn.Linear(width, len(specs))
        self.bias = nn.Parameter(torch.zeros(len(specs)))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        pooled, patches = tokens[:, 0], tokens[:, 1:]
        attention = self.queries(patches).float().softmax(1)[..., self.query]
        local = (attention * self.values(patches)[..., self.value]).sum(1)
        return local + 0.5 * self.pooled(pooled) * self.is_global + self.bias


class TokenCache:
    """Cached embeddings, read a batch at a time onto the default device."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files, self.device = files, get_default_device()
        sample = self.read_batch(np.linspace(0, len(files) - 1, 256).astype(int))
        token_groups = sample[:, :1], sample[:, 1:]
        self._mean, self._std = (
            torch.cat(
                [statistic(group, (0, 1)).expand(group.shape[1], -1) for group in token_groups]
            )
            for statistic in (torch.mean, torch.std)
        )
        self.width = sample.shape[2]

    def read_batch(self, indices: Sequence[int] | np.ndarray) -> torch.Tensor:
        """Return the unstandardised N x (1 + patches) x D embeddings at ``indices``."""
        arrays = [np.load(self.files[index]) for index in indices]
        return torch.stack([torch.from_numpy(array).to(self.device) for array in arrays]).float()

    def standardise_batch(self, batch: torch.Tensor) -> torch.Tensor:
        return (batch - self._mean) / (self._std + 1e-6)


def fit_head(
    head: nn.Module, tokens: TokenCache, indices: np.ndarray, targets: torch.Tensor
) -> None:
    """Fit ``head`` to the rows of ``targets`` at ``indices``, which are NaN where unknown."""
    rng = np.random.default_rng(0)
    order = np.concatenate([rng.permutation(indices) for _ in range(_EPOCHS)])
    batches = np.array_split(order, max(1, len(order) // BATCH_SIZE))
    head.to(tokens.device)
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in show_progress(batches, "Fitting the teacher", unit="step"):
        logits = head(tokens.standardise_batch(tokens.read_batch(batch)))
        expected = targets[batch].to(tokens.device)
        loss = functional.binary_cross_entropy_with_logits(
            logits, expected.nan_to_num(), ~expected.isnan()
        )
        optimizer.zero_grad()
        (loss * 100).backward()  # Keeps rare labels' gradients well above Adam's epsilon.
        optimizer.step()
        schedule.step()


def _assign_indices(keys: list[object]) -> list[int]:
    distinct = list(dict.fromkeys(keys))
    return [distinct.index(key) for key in keys]
