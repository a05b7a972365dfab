"""Train a recipe on a dataset, and write the calibrated model's directory."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from torch import nn

from softbio.data.dataset import Dataset
from softbio.data.seen_images import record_seen_images, remove_parent_leakage
from softbio.errors import RecipeError, SoftbioError
from softbio.evaluation import check_parent_splits
from softbio.inference.loading import assemble_model
from softbio.models.catalog import locate_model
from softbio.models.config import Config
from softbio.models.model_io import build_network, check_destination, compute_checksum, read_config
from softbio.models.report import AnyReport
from softbio.models.weights import pack_weights
from softbio.training.age_task import AgeTask
from softbio.training.attribute_task import AttributeTask
from softbio.training.checkpoint import Checkpoint, get_work_directory, hash_inputs, register_run
from softbio.training.image_cache import check_readable
from softbio.training.label_checks import check_both_classes, disable_flip_for_sides
from softbio.training.lineage import list_parents, resolve_start_model
from softbio.training.loop import fit_network, start_accelerator
from softbio.training.recipe import AgeRecipe, AttributeRecipe, Recipe
from softbio.training.saving import save_model
from softbio.training.segmenter_task import SegmenterTask
from softbio.training.task import TrainingTask


def train_model(
    recipe: Recipe,
    dataset: Dataset,
    output_directory: Path,
    *,
    overwrite: bool = False,
    restart: bool = False,
    checkpoint_seconds: float = 60,
) -> AnyReport | None:
    """Train or resume, then write the model to ``output_directory``.

    Return the report in the main process, and None in the others.
    """
    check_destination(output_directory, overwrite)
    parents, seen_images = list_parents(recipe), {}
    check_parent_splits(parents, dataset)
    if start_model := resolve_start_model(recipe):
        start_config = read_config(locate_model(start_model)[1])
        dataset, seen_images = remove_parent_leakage(start_config, dataset), start_config.seen
    dataset = recipe.assign_splits(dataset)
    check_both_classes(dataset, pseudo_labelled=getattr(recipe, "teacher", ()))
    recipe = disable_flip_for_sides(recipe, dataset)
    accelerator = start_accelerator(recipe)
    work_directory = get_work_directory(output_directory)
    checkpoint = Checkpoint(work_directory)
    with _report_full_disk(work_directory), ExitStack() as stack:
        with accelerator.main_process_first():
            if accelerator.is_main_process:
                work_directory.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(FileLock(work_directory / "lock", timeout=0))
                except Timeout:
                    raise RecipeError(
                        f"Another process is training {output_directory}. "
                        "Stop it, or choose another --out."
                    ) from None
                for path in work_directory.glob("partial-*"):  # Left by a killed run.
                    path.unlink()
                if restart:
                    checkpoint.path.unlink(missing_ok=True)
                # Settings that apply only after the last step may change when resuming.
                settings = recipe.model_dump(mode="json", exclude={"calibration", "storage"})
                register_run(work_directory, settings | hash_inputs(parents, dataset))
                check_readable(dataset.get_split("test"), work_directory)
            task = _create_task(recipe, dataset, work_directory)
        config = task.config.model_copy(update={"parents": parents, "seen": seen_images})
        config = record_seen_images(config, dataset, "train", "validation")
        fit_network(task, recipe, accelerator, checkpoint, checkpoint_seconds)
        accelerator.wait_for_everyone()
        accelerator.end_training()
        if not accelerator.is_main_process:
            return None
        report = calibrate_and_save(
            recipe, config, task.network, dataset, output_directory, overwrite
        )
    shutil.rmtree(work_directory, ignore_errors=True)
    return report


def calibrate_and_save(
    recipe: Recipe,
    config: Config,
    network: nn.Module,
    dataset: Dataset,
    output_directory: Path,
    overwrite: bool = False,
) -> AnyReport:
    """Calibrate and score the trained ``network`` on ``dataset``, and write its directory."""
    # The weights are calibrated as they are stored, since rounding to int8 moves the logits.
    weights = pack_weights(network.state_dict(), recipe.storage)
    config = config.model_copy(update={"weights_sha256": compute_checksum(weights)})
    model = assemble_model(output_directory.name, config, build_network(config, weights))
    model = recipe.calibrate_model(model, dataset)
    check_destination(output_directory, overwrite)
    return save_model(model, weights, dataset, output_directory)


def _create_task(recipe: Recipe, dataset: Dataset, work_directory: Path) -> TrainingTask:
    if isinstance(recipe, AttributeRecipe):
        return AttributeTask(recipe, dataset, work_directory)
    if isinstance(recipe, AgeRecipe):
        return AgeTask(recipe, dataset.require_ages(), work_directory)
    return SegmenterTask(recipe, dataset, work_directory)


@contextmanager
def _report_full_disk(work_directory: Path) -> Iterator[None]:
    """Convert the ``OSError`` of a full disk or quota to a ``SoftbioError``."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SoftbioError(
            f"The disk is full ({error.strerror}). {work_directory} holds the decoded images and "
            "the last checkpoint, if any. Free some space and repeat the command to resume, or "
            "delete it and choose an --out on another disk."
        ) from error
