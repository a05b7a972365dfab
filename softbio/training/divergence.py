"""Detect a run that diverged although its training loss stayed finite."""

import math
from dataclasses import dataclass

from softbio.errors import RecipeError

_SPIKE_RATIO = 10


@dataclass
class DivergenceMonitor:
    """Compares validation losses with the first batch's. Its fields are saved with a checkpoint."""

    initial_loss: float = 0.0
    #: Whether any validation loss was NaN or exceeded ``_SPIKE_RATIO`` times the baseline.
    has_spiked: bool = False

    @property
    def baseline(self) -> float:
        """At least 1, about chance level, since a start model's loss may begin near 0."""
        return max(1.0, self.initial_loss)

    def record_loss(self, validation_loss: float) -> None:
        if math.isnan(validation_loss) or validation_loss > _SPIKE_RATIO * self.baseline:
            self.has_spiked = True

    def check_recovery(self, final_loss: float) -> None:
        """Raise ``RecipeError`` if the loss spiked and ``final_loss`` is above the baseline."""
        if self.has_spiked and (math.isnan(final_loss) or final_loss > self.baseline):
            raise RecipeError(
                f"Training diverged: the final validation loss is {final_loss:.3g}, expected at "
                f"most {self.baseline:.3g}. Lower optimizer.learning_rate and pass --restart."
            )
