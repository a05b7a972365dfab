"""Learning rate schedules and early stopping."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from timm.scheduler import CosineLRScheduler, MultiStepLRScheduler

from softbio.training.recipe import BaseRecipe
from softbio.training.recipe_sections import Optimizer


class Schedule:
    """Sets an optimizer's learning rate from the step alone, so a resumed run needs no state."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, recipe: BaseRecipe, steps_per_epoch: int
    ) -> None:
        self._optimizer, self._restart_step = optimizer, recipe.restart_epoch * steps_per_epoch
        lengths = recipe.restart_epoch, recipe.epochs - recipe.restart_epoch
        self._schedulers = [
            _create_scheduler(optimizer, recipe.optimizer, steps_per_epoch, max(1, epochs))
            for epochs in lengths
        ]

    def set_learning_rate(self, step: int, scale: float = 1.0) -> None:
        """Set the learning rate for ``step``, multiplied by ``scale``.

        After the restart, the schedule repeats at half the rate.
        """
        if step < self._restart_step:
            self._schedulers[0].step_update(step)
        else:
            self._schedulers[1].step_update(step - self._restart_step)
            scale /= 2
        for group in self._optimizer.param_groups:
            group["lr"] *= scale


def _create_scheduler(
    optimizer: torch.optim.Optimizer, settings: Optimizer, steps_per_epoch: int, epochs: int
) -> Any:
    steps = steps_per_epoch * epochs
    warmup_steps = max(1, math.ceil(settings.warmup * steps))
    common_kwargs = {
        "warmup_t": warmup_steps - 1,
        "warmup_lr_init": settings.learning_rate / warmup_steps,
        "t_in_epochs": False,
    }
    if settings.schedule == "cosine":
        return CosineLRScheduler(
            optimizer, steps - warmup_steps + 1, warmup_prefix=True, **common_kwargs
        )
    milestones = [
        epoch * steps_per_epoch + 1 for epoch in settings.drops if settings.schedule == "steps"
    ]
    return MultiStepLRScheduler(
        optimizer, sorted(milestones), 0.1, warmup_prefix=False, **common_kwargs
    )


@dataclass
class Plateau:
    """Tracks the validation loss. Its fields are saved with a checkpoint."""

    #: The multiplier of the scheduled learning rate.
    scale: float = 1.0
    best: float = math.inf
    #: Epochs since the best one.
    waited: int = 0
    best_weights: dict[str, torch.Tensor] = field(default_factory=dict)

    def record_loss(self, loss: float, network: torch.nn.Module, recipe: BaseRecipe) -> bool:
        """Record an epoch's validation ``loss``, and return whether the phase should stop early."""
        if loss < self.best:
            self.best, self.waited = loss, 0
            if recipe.early_stopping:
                self.best_weights = {
                    name: tensor.clone() for name, tensor in network.state_dict().items()
                }
            return False
        self.waited += 1
        if recipe.optimizer.schedule == "plateau" and self.waited % recipe.optimizer.patience == 0:
            self.scale /= 2
        return self.waited == recipe.early_stopping

    def finish_phase(self, network: torch.nn.Module) -> None:
        """Restore the phase's best weights into ``network``, and reset the best loss.

        The next phase has different data, so its losses are not comparable.
        """
        if self.best_weights:
            network.load_state_dict(self.best_weights)
        self.best, self.waited, self.best_weights = math.inf, 0, {}
