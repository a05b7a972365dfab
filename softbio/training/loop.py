"""The training loop. A ``TrainingTask`` supplies the network, batches and loss."""

import time
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from timm.optim import param_groups_weight_decay
from torch import nn

from softbio.errors import RecipeError
from softbio.progress import log_message, show_progress
from softbio.training.checkpoint import Checkpoint
from softbio.training.divergence import DivergenceMonitor
from softbio.training.precision import select_mixed_precision, train_depthwise_in_float32
from softbio.training.recipe import BaseRecipe
from softbio.training.recipe_sections import Optimizer
from softbio.training.schedule import Plateau, Schedule
from softbio.training.task import VALIDATION_LOSS, TrainingTask


def start_accelerator(recipe: BaseRecipe) -> Accelerator:
    has_cuda, precision = torch.cuda.is_available(), select_mixed_precision(recipe)
    # A layer that a later phase unfreezes has no gradient until then.
    ddp_kwargs = DistributedDataParallelKwargs(find_unused_parameters=len(recipe.phase_ends) > 1)
    return Accelerator(cpu=not has_cuda, mixed_precision=precision, kwargs_handlers=[ddp_kwargs])


def fit_network(
    task: TrainingTask,
    recipe: BaseRecipe,
    accelerator: Accelerator,
    checkpoint: Checkpoint,
    checkpoint_seconds: float = 60,
) -> None:
    """Train ``task.network`` in place, resuming from ``checkpoint`` if it exists.

    Each step is seeded separately, so a resumed run gives the same weights as an uninterrupted one.
    """
    run = _TrainingRun(task, recipe, accelerator, checkpoint, checkpoint_seconds)
    steps_per_epoch, is_hidden = run.steps_per_epoch, not accelerator.is_main_process
    total_steps = steps_per_epoch * recipe.epochs
    with show_progress(
        None, "Training", total=total_steps, initial=run.step, unit="step", disable=is_hidden
    ) as bar:
        while run.step < total_steps:
            epoch = run.step // steps_per_epoch
            _freeze_layers(task, epoch)
            for rows in run.sample_batches(epoch)[run.step % steps_per_epoch :]:
                run.train_step(rows, epoch)
                if run.step % steps_per_epoch == 0:
                    run.finish_epoch(epoch)
                run.save_checkpoint(force=run.step == total_steps)
                bar.update(run.step - bar.n)


class _TrainingRun:
    def __init__(
        self,
        task: TrainingTask,
        recipe: BaseRecipe,
        accelerator: Accelerator,
        checkpoint: Checkpoint,
        checkpoint_seconds: float,
    ) -> None:
        self.task, self.recipe, self.accelerator = task, recipe, accelerator
        self.checkpoint, self.checkpoint_seconds = checkpoint, checkpoint_seconds
        self.steps_per_epoch = len(self.sample_batches(0))
        self.step, self.plateau, self.last_save_time = 0, Plateau(), time.monotonic()
        self.losses: list[torch.Tensor] = []
        self.divergence = DivergenceMonitor()

        # The last phase's trainable parameters include those of every earlier phase.
        _freeze_layers(task, recipe.epochs - 1)
        task.network.to(accelerator.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        train_depthwise_in_float32(task.network)
        optimizer = _create_optimizer(task.network, recipe.optimizer)
        self.schedule = Schedule(optimizer, recipe, self.steps_per_epoch)
        self.stateful: dict[str, Any] = {"network": task.network, "optimizer": optimizer}
        if accelerator.scaler:
            self.stateful["scaler"] = accelerator.scaler
        if state := checkpoint.load():
            self.step, self.plateau = state["step"], Plateau(**state["plateau"])
            self.divergence = DivergenceMonitor(**state["divergence"])
            for name in self.stateful.keys() & state.keys():
                self.stateful[name].load_state_dict(state[name])
            self.log_message(f"Resuming from step {self.step:,}.")
        self.network, self.optimizer = accelerator.prepare(task.network, optimizer)

    def sample_batches(self, epoch: int) -> np.ndarray:
        """Return this process's shard of each full batch of ``epoch``, as steps x rows."""
        rows = self.task.sample_rows(epoch, np.random.default_rng([self.recipe.seed, epoch]))
        process_count = self.accelerator.num_processes
        process_batch_size = min(self.recipe.batch_size, len(rows)) // process_count
        if process_batch_size < 2:
            raise RecipeError(
                f"Per-process batch size is {process_batch_size}, expected at least 2 "
                f"(batch_size={self.recipe.batch_size}, num_processes={process_count}, "
                f"{len(rows)} images per epoch). "
                "Increase batch_size, add images or use fewer processes."
            )
        full_batch_rows = rows[: len(rows) - len(rows) % (process_batch_size * process_count)]
        batches = full_batch_rows.reshape(-1, process_count, process_batch_size)
        return batches[:, self.accelerator.process_index]

    def train_step(self, rows: np.ndarray, epoch: int) -> None:
        seed = np.random.SeedSequence([self.recipe.seed, self.step, self.accelerator.process_index])
        torch.manual_seed(int(seed.generate_state(1)[0]))
        self.schedule.set_learning_rate(self.step, self.plateau.scale)
        inputs, targets = self.task.build_batch(rows, epoch, self.accelerator.device)
        outputs = self.network(inputs.contiguous(memory_format=torch.channels_last))
        loss = self.task.compute_loss(outputs, targets)
        self.losses.append(loss.detach())  # Reading the value now would synchronise with the GPU.
        if self.step == 0:
            self.divergence.initial_loss = float(loss.detach())
        self.optimizer.zero_grad()
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.step += 1

    def finish_epoch(self, epoch: int) -> None:
        recipe, network = self.recipe, self.task.network
        loss, self.losses = self.compute_mean_loss(), []
        metrics = {}
        if self.accelerator.is_main_process:
            with torch.no_grad():
                network.eval()
                metrics = self.task.run_validation(epoch, self.accelerator.device)
        metrics, self.divergence = broadcast_object_list([metrics, self.divergence])
        self.divergence.record_loss(metrics[VALIDATION_LOSS])
        metrics_text = "".join(f", {name} {value:.4f}" for name, value in metrics.items())
        self.log_message(f"Epoch {epoch + 1}/{recipe.epochs}: loss {loss:.4f}{metrics_text}")
        phase_end = recipe.phase_ends[recipe.get_phase_index(epoch)]
        if self.plateau.record_loss(metrics[VALIDATION_LOSS], network, recipe):
            self.log_message(
                f"Early stopping: no lower validation loss for {recipe.early_stopping} epochs. "
                "Restoring this phase's best weights."
            )
            self.step = phase_end * self.steps_per_epoch
        if self.step == recipe.epochs * self.steps_per_epoch:
            final_loss = (
                self.plateau.best if self.plateau.best_weights else metrics[VALIDATION_LOSS]
            )
            self.divergence.check_recovery(final_loss)
        if self.step == phase_end * self.steps_per_epoch:
            self.plateau.finish_phase(network)

    def compute_mean_loss(self) -> float:
        loss = torch.stack(self.losses).mean() if self.losses else torch.zeros(())
        if not loss.isfinite():
            raise RecipeError(
                f"Training diverged before step {self.step:,}: the loss is {float(loss)}. "
                "Lower optimizer.learning_rate and pass --restart."
            )
        return float(loss)

    def save_checkpoint(self, force: bool) -> None:
        is_due = force or time.monotonic() - self.last_save_time >= self.checkpoint_seconds
        if is_due and self.accelerator.is_main_process:
            self.compute_mean_loss()  # Raises on divergence, preserving the last checkpoint.
            states = {name: component.state_dict() for name, component in self.stateful.items()}
            states |= {"plateau": vars(self.plateau), "divergence": vars(self.divergence)}
            self.checkpoint.save({"step": self.step, **states})
            self.last_save_time = time.monotonic()

    def log_message(self, message: str) -> None:
        if self.accelerator.is_main_process:
            log_message(message)


def _freeze_layers(task: TrainingTask, epoch: int) -> None:
    task.network.train().requires_grad_(True)
    for layer in task.get_frozen_layers(epoch):
        layer.eval().requires_grad_(False)


def _create_optimizer(network: nn.Module, settings: Optimizer) -> torch.optim.Optimizer:
    groups = param_groups_weight_decay(network, settings.weight_decay)  # Excludes 1-D parameters.
    if settings.name == "sgd":
        return torch.optim.SGD(groups, settings.learning_rate, settings.momentum, nesterov=True)
    optimizer_class = torch.optim.Adam if settings.name == "adam" else torch.optim.AdamW
    return optimizer_class(groups, settings.learning_rate, fused=True)
