"""The coordinator: it averages the sites' weights, and writes a calibrated model directory."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import override

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from softbio.data import read_dataset
from softbio.data.dataset import Dataset
from softbio.data.framing import add_face_frame
from softbio.data.seen_images import remove_parent_leakage
from softbio.errors import SoftbioError
from softbio.models.catalog import locate_model
from softbio.models.model_io import check_destination, read_config
from softbio.progress import log_message
from softbio.training.attribute_task import AttributeTask
from softbio.training.image_cache import check_readable
from softbio.training.label_checks import disable_flip_for_sides
from softbio.training.lineage import list_parents, resolve_start_model
from softbio.training.recipe import AttributeRecipe
from softbio.training.recipe_file import read_recipe
from softbio.training.train import calibrate_and_save

app = ServerApp()


class StrictFedAvg(FedAvg):
    """Federated averaging that fails with a site, where Flower's would continue without it."""

    @override
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        reasons = [reply.error.reason or "" for reply in replies if reply.has_error()]
        if reasons or len(replies) < self.min_train_nodes:
            raise SoftbioError(
                f"Round {server_round} has weights from {len(replies) - len(reasons)} sites, "
                f"expected {max(len(replies), self.min_train_nodes)} "
                f"({', '.join(reasons) or 'round-timeout expired'}). No model was written."
            )
        return super().aggregate_train(server_round, replies)


@app.main()
def train_federated_model(grid: Grid, context: Context) -> None:
    settings = context.run_config
    round_count, site_count = int(settings["rounds"]), int(settings["sites"])
    if not (settings["labels"] and settings["out"]) or min(round_count, site_count) < 1:
        raise SoftbioError("--run-config needs labels and out, and positive rounds and sites.")
    output_directory = Path(str(settings["out"]))
    check_destination(output_directory, overwrite=False)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    dataset = read_dataset(Path(str(settings["labels"])), "attributes")
    recipe = disable_flip_for_sides(read_recipe(str(settings["recipe"])), dataset)
    if not isinstance(recipe, AttributeRecipe) or recipe.sources:
        raise SoftbioError(f"recipe={settings['recipe']!r} is not for one file of attributes.")
    if start_model := resolve_start_model(recipe):
        dataset = remove_parent_leakage(read_config(locate_model(start_model)[1]), dataset)
    task = create_initial_task(recipe, dataset)
    strategy = StrictFedAvg(
        fraction_evaluate=0, min_train_nodes=site_count, min_available_nodes=site_count
    )
    result = strategy.start(
        grid,
        ArrayRecord(task.network.state_dict()),
        round_count,
        timeout=float(settings["round-timeout"]),
        train_config=ConfigRecord(
            {"recipe": recipe.model_dump_json(), "model": task.config.model_dump_json()}
        ),
    )
    task.network.load_state_dict(result.arrays.to_torch_state_dict())
    # The hashes of the sites' images stay at the sites, so the record of seen images is incomplete.
    config = task.config.model_copy(
        update={"parents": list_parents(recipe), "is_seen_complete": False}
    )
    calibrate_and_save(recipe, config, task.network, dataset, output_directory)
    log_message(f"Wrote {output_directory}.")


def create_initial_task(recipe: AttributeRecipe, dataset: Dataset) -> AttributeTask:
    """Return a task for its config and initial network, after checking that the images decode.

    The coordinator needs no train split: its validation labels set the initial output biases.
    """
    dataset = recipe.model_copy(update={"train_on_validation": True}).assign_splits(dataset)
    with tempfile.TemporaryDirectory() as directory:
        check_readable(dataset.get_split("test"), Path(directory))
        return AttributeTask(recipe, add_face_frame(dataset), Path(directory))
