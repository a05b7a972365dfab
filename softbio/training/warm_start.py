"""Start a network from another model's weights."""

from collections.abc import Sequence
from typing import Any

import torch

from softbio.errors import RecipeError
from softbio.models.catalog import locate_model
from softbio.models.config import Config
from softbio.models.model_io import read_config, read_weights
from softbio.models.weights import unpack_weights
from softbio.progress import log_message
from softbio.training.lineage import resolve_start_model
from softbio.training.recipe import Recipe


def build_network(recipe: Recipe, config: Config, bias: torch.Tensor | None = None) -> Any:
    """Build the network to train, from the weights of ``recipe.start_from`` or else timm's.

    ``bias`` reinitialises a linear classifier, except for outputs that the start model also has.
    """
    source = resolve_start_model(recipe)
    torch.manual_seed(recipe.seed)
    network: Any = config.build(recipe.pretrained and not source)
    if bias is not None:
        network.reset_outputs(bias)
    if source:
        _copy_weights(source, network, getattr(config, "outputs", ()), recipe)
    return network


def _copy_weights(
    source: str, network: torch.nn.Module, outputs: Sequence[str], recipe: Recipe
) -> None:
    name, directory = locate_model(source)
    source_config = read_config(directory)
    source_family, family = source_config.architecture.family, recipe.architecture.family
    if (source_config.task, source_family) != (recipe.task, family):
        raise RecipeError(
            f"Cannot initialise backbone={family}, task={recipe.task} from {name}, which has "
            f"backbone={source_family}, task={source_config.task}. Omit --backbone or --from."
        )
    source_state = unpack_weights(read_weights(directory, source_config))
    target_state = network.state_dict()
    source_outputs = getattr(source_config, "outputs", [])
    output_parameter_names = getattr(network, "output_parameter_names", ())
    for key, tensor in source_state.items():
        if key in output_parameter_names and tensor.shape[1:] == target_state[key].shape[1:]:
            for row, output in enumerate(outputs):
                if output in source_outputs:
                    target_state[key][row] = tensor[source_outputs.index(output)]
        elif key in target_state and tensor.shape == target_state[key].shape:
            target_state[key].copy_(tensor)
    log_message(f"Starting from {name}.")
