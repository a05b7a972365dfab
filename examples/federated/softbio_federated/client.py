"""A site: it trains on its own label file, and replies with weights and an image count."""

import logging
import math
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from softbio.data import read_dataset
from softbio.errors import SoftbioError
from softbio.models.config import AttributeConfig
from softbio.training.attribute_task import AttributeTask
from softbio.training.checkpoint import Checkpoint
from softbio.training.loop import fit_network, start_accelerator
from softbio.training.recipe import AttributeRecipe

app = ClientApp()
logger = logging.getLogger("flwr")


@app.train()
def handle_train_message(message: Message, context: Context) -> Message:
    try:
        if "labels" not in context.node_config:
            raise SoftbioError("Start the SuperNode with --node-config \"labels='FILE.csv'\".")
        labels_path = Path(str(context.node_config["labels"]))
        # Sites that share a machine can share a lock file, to train one at a time.
        lock_path = context.node_config.get("lock")
        with FileLock(str(lock_path)) if lock_path else nullcontext():
            content = train_round(message.content, labels_path, context.run_config)
    except Exception as error:
        # An error's text may name an image or a person, so it stays in the site's log.
        logger.error("Error: %s", error, exc_info=not isinstance(error, SoftbioError))
        reason = f"{type(error).__name__}; the site's log has the cause"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)
    return Message(content, reply_to=message)


def train_round(
    request: RecordDict, labels_path: Path, run_config: Mapping[str, Any]
) -> RecordDict:
    """Continue from the weights in ``request``, on the train split of ``labels_path``."""
    settings = request.config_records["config"]
    config = AttributeConfig.model_validate_json(str(settings["model"]))
    dataset = read_dataset(labels_path, "attributes").select_attributes(config.outputs)
    dataset = replace(dataset, face_frame=config.face_frame)
    image_count = len(dataset.get_split("train"))
    recipe = create_round_recipe(
        AttributeRecipe.model_validate_json(str(settings["recipe"])),
        round_index=int(str(settings["server-round"])) - 1,
        round_count=int(run_config["rounds"]),
        site_count=int(run_config["sites"]),
        image_count=image_count,
    )
    accelerator = start_accelerator(recipe)
    with tempfile.TemporaryDirectory() as directory:
        task = AttributeTask(recipe, dataset, Path(directory))
        task.network.load_state_dict(request.array_records["arrays"].to_torch_state_dict())
        fit_network(task, recipe, accelerator, Checkpoint(Path(directory)))
    return RecordDict(
        {
            "arrays": ArrayRecord(task.network.state_dict()),
            "metrics": MetricRecord({"num-examples": image_count}),
        }
    )


def create_round_recipe(
    recipe: AttributeRecipe, round_index: int, round_count: int, site_count: int, image_count: int
) -> AttributeRecipe:
    """Return one round's part of ``recipe``, whose learning rate decays by a cosine over rounds.

    Averaging multiplies the effective batch size by ``site_count``, so the rate is scaled by its
    square root, as is usual for Adam.
    """
    decay = (1 + math.cos(math.pi * (round_index + 0.5) / round_count)) / 2
    optimizer = recipe.optimizer.model_copy(
        update={
            "learning_rate": recipe.optimizer.learning_rate * decay * math.sqrt(site_count),
            "schedule": "steps",
            "drops": (),
        }
    )
    return recipe.model_copy(
        update={
            "optimizer": optimizer,
            "seed": recipe.seed + round_index,
            "epochs": 1,
            "epoch_pictures": max(2, round(image_count * recipe.epochs / round_count)),
            # The initial weights come from the coordinator.
            "pretrained": False,
            "start_from": "",
        }
    )
