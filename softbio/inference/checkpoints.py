"""Load a timm or torchvision checkpoint, without running a pickle."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import timm
import torch
from torch import nn

from softbio.errors import BackboneError, ModelError
from softbio.inference.output_checks import check_outputs
from softbio.inference.wrapping import (
    Colour,
    create_custom_config,
    create_layout,
    resolve_normalisation,
)
from softbio.models.config import AttributeConfig
from softbio.models.wrapped import INCEPTION_FAMILIES, ImportedArchitecture, WrappedNetwork

# Checkpoint keys under which training scripts nest a state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "net", "state_dicts")
# Prefixes that module wrappers add to state dict keys.
_KEY_PREFIXES = ("module.", "_orig_mod.", "model.", "net.")
_MAX_LISTED_KEYS = 4
# The keys of Inception's and GoogLeNet's auxiliary heads, which run only during training.
_AUXILIARY_KEY = re.compile(r"(AuxLogits|aux[12])\.")
# What training scripts store beside the weights: their arguments, and NumPy scalars and arrays.
_IGNORED_GLOBALS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
)
# The epsilon of torch's batch norm, which a state dict does not record.
_BATCH_NORM_EPSILON = 1e-5


class _Placeholder:
    """Is unpickled in place of ``_IGNORED_GLOBALS``, so that none of their code runs."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def import_checkpoint(
    path: Path,
    backbone: str,
    attributes: Sequence[str],
    size: tuple[int, int],
    *,
    library: Literal["timm", "torchvision"] | None = None,
    layer: str = "",
    mean: Colour | None = None,
    std: Colour | None = None,
    fit: str = "stretch",
    faces_like: str | None = None,
    activation: Literal["sigmoid", "softmax"] | None = None,
    transform_input: bool = True,
) -> tuple[AttributeConfig, WrappedNetwork]:
    """Load the state dict at ``path`` into a ``backbone`` classifier.

    Without ``library``, timm and then torchvision are tried, and the first match is used.
    """
    full_state, mismatches = _read_state(path), []
    layout = create_layout({"class": attributes} if activation == "softmax" else {}, (), None)
    binary_names = [] if layout.classes else list(attributes)
    for library_name in [library] if library else ("timm", "torchvision"):
        architecture = ImportedArchitecture(
            library=library_name,  # type: ignore[arg-type]
            backbone=backbone,
            layer=layer,
            output_layout=layout,
        )
        state = full_state
        if library_name == "torchvision" and architecture.family in INCEPTION_FAMILIES:
            options = {"transform_input": transform_input, "aux_logits": False}
            architecture = architecture.model_copy(update=options)
            state = {key: value for key, value in state.items() if not _AUXILIARY_KEY.match(key)}
        try:
            module = architecture.create_classifier(len(attributes), size)
            defaults = timm.get_pretrained_cfg(backbone) if library_name == "timm" else None
        except (BackboneError, RuntimeError) as error:
            mismatches.append((len(state) * 9, str(error)))
            continue
        state = _flatten_backbone_layout(state, module)
        if mismatch := _find_mismatch(module.state_dict(), state):
            mismatches.append(
                (mismatch[0], f"{path} does not match {library_name}'s {backbone}: {mismatch[1]}")
            )
            continue
        module.load_state_dict(state, strict=False)
        network = WrappedNetwork(module, len(attributes), size, layer)
        preprocessing = resolve_normalisation(defaults.to_dict() if defaults else {}, mean, std)
        preprocessing["fit"] = fit
        architecture = architecture.model_copy(update={"layer": network.layer})
        config = create_custom_config(architecture, binary_names, size, preprocessing, faces_like)
        try:
            check_outputs(network, config.preprocessing, binary_names, layout, bool(activation))
        except ModelError as error:
            raise ModelError(
                f"{str(error).partition('. Pass ')[0]}. State the training loss with --activation "
                "softmax or sigmoid, or use softbio.wrap with regression= for a regressor."
            ) from error
        layout.register_conversion_hook(module)
        return config, network
    raise ModelError(min(mismatches, key=lambda candidate: candidate[0])[1])


def _read_state(path: Path) -> dict[str, torch.Tensor]:
    """Read the state dict at ``path``, unpickling only tensors and primitives so no code runs."""
    if not path.is_file():
        raise ModelError(f"There is no file at {str(path)!r}. Check the path.")
    try:
        with torch.serialization.safe_globals([(_Placeholder, name) for name in _IGNORED_GLOBALS]):
            state: Any = (
                safetensors.torch.load_file(path)
                if path.suffix.lower() == ".safetensors"
                else torch.load(path, "cpu", weights_only=True)
            )
    except Exception as error:  # The unpickler and safetensors share no base class.
        raise ModelError(
            f"{path} is corrupt or contains non-tensor objects, and softbio never runs a pickle. "
            "If you trust it, load it yourself and save torch.save(model.state_dict(), ...)."
        ) from error
    while isinstance(state, dict) and (
        key := next((key for key in _STATE_DICT_KEYS if key in state), None)
    ):
        state = state[key]
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        key_list = ", ".join(map(str, list(state)[:8])) if isinstance(state, dict) else "none"
        raise ModelError(
            f"{path} contains no state dict (keys: {key_list}). Save only model.state_dict()."
        )
    while prefix := next(
        (prefix for prefix in _KEY_PREFIXES if all(str(key).startswith(prefix) for key in state)),
        None,
    ):
        state = {key.removeprefix(prefix): tensor for key, tensor in state.items()}
    return state


def _flatten_backbone_layout(
    state: dict[str, torch.Tensor], module: nn.Module
) -> dict[str, torch.Tensor]:
    """Rename "backbone." and "classifier." keys, as in pedestrian attribute code, for ``module``.

    The classifier is a linear layer and an optional batch norm, which is folded into it. A state
    dict of any other layout is returned unchanged.
    """
    layers: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in state.items():
        if key.startswith("classifier."):
            layer, _, name = key.rpartition(".")
            layers.setdefault(layer, {})[name] = tensor
    backbone = {
        k.removeprefix("backbone."): v for k, v in state.items() if k.startswith("backbone.")
    }
    heads = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    has_other_keys = len(backbone) + sum(map(len, layers.values())) < len(state)
    if has_other_keys or not (backbone and heads and 1 <= len(layers) <= 2):
        return state
    linear, *norms = (layers[name] for name in sorted(layers))
    if (weight := linear.get("weight", torch.empty(0)).float()).ndim != 2:
        return state
    bias = linear.get("bias", torch.zeros(len(weight)))
    for norm in norms:
        if "running_var" not in norm or norm["running_var"].shape != bias.shape:
            return state
        scale = norm.get("weight", 1) / (norm["running_var"].float() + _BATCH_NORM_EPSILON).sqrt()
        weight = weight * scale[:, None]
        bias = (bias - norm["running_mean"]) * scale + norm.get("bias", 0)
    return backbone | {f"{heads[-1]}.weight": weight, f"{heads[-1]}.bias": bias}


def _format_keys(keys: list[str]) -> str:
    text = ", ".join(keys[:_MAX_LISTED_KEYS])
    return f"{text}, ..." if len(keys) > _MAX_LISTED_KEYS else text


def _find_mismatch(
    expected: dict[str, torch.Tensor], actual: dict[str, torch.Tensor]
) -> tuple[int, str] | None:
    """Return the count and a summary of keys that differ between ``expected`` and ``actual``."""
    keys_by_kind = {
        "missing": [
            key for key in expected if key not in actual and not key.endswith("num_batches_tracked")
        ],
        "unexpected": [str(key) for key in actual if key not in expected],
        "of another shape": [
            f"{key} {tuple(actual[key].shape)} for {tuple(tensor.shape)}"
            for key, tensor in expected.items()
            if key in actual and actual[key].shape != tensor.shape
        ],
    }
    summary = "; ".join(
        f"{len(keys)} {kind} ({_format_keys(keys)})" for kind, keys in keys_by_kind.items() if keys
    )
    hint = "Check --backbone and the number of attributes, or pass the module to softbio.wrap."
    return (sum(map(len, keys_by_kind.values())), f"keys {summary}. {hint}") if summary else None
