"""Reject a wrapped module whose outputs contradict their explicit or default type."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from softbio.errors import ModelError
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import read_image
from softbio.known_attributes import to_spaced_words
from softbio.models.autocast import disable_autocast
from softbio.models.output_layout import PROBABILITY_TOLERANCE, OutputLayout, is_probability
from softbio.models.wrapped import WrappedNetwork
from softbio.resources import get_bundled_path

_PROBE_IMAGES = ("pedestrian-red.png", "portrait.jpg")
# An input this many times too large drives an unbounded output beyond 0 to 1.
_PROBE_GAIN = 30
# No classifier exceeds this logit, a probability of 99.995%, on every probe image.
_MAX_CONSTANT_LOGIT = 10
_NUMERIC_NAME = re.compile(r"(age|height|weight|distance|yaw|pitch|roll)( (in )?(years|c?m|kg))?")
_EXCLUSIVE_PAIRS = ({"female", "male"}, {"woman", "man"}, {"women", "men"}, {"no", "yes"})
_NEGATIONS = ("no", "not", "non", "without")
# Autograd nodes by name: those that only rearrange values, and those of linear layers.
_RESHAPE_NODE = re.compile(
    r"(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Cat|Stack|Slice|Select|Index|Clone|ToCopy|Alias|Clamp"
)
_LINEAR_NODE = re.compile(r"Addmm|Mm|Convolution|\w*BatchNorm")
_PROBABILITY_NODE = re.compile(r"Sigmoid|Softmax")


def check_outputs(
    network: WrappedNetwork,
    preprocessing: Preprocessing,
    attributes: Sequence[str],
    layout: OutputLayout,
    is_type_explicit: bool,
) -> None:
    """Run the unconverted ``network`` on probe images, and raise ``ModelError`` on a mismatch.

    ``attributes`` names the binary columns. Evidence that can mislead, such as a column's name,
    counts only against an ``output_type`` that was assumed.
    """
    outputs, final_nodes = _run_probes(network, preprocessing)
    binary, *groups, _ = layout.split_columns(outputs)
    classification = torch.cat([binary, *groups], 1)
    if not classification.numel():
        return
    if _is_distribution(binary) or _is_distribution(binary.exp()):
        raise ModelError(
            f"The outputs {list(attributes)} come from a softmax, and attributes= reads them as "
            f"independent. Pass them as classes={{'NAME': {list(attributes)}}}."
        )
    is_bounded = is_probability(classification).all(0)
    if layout.output_type == "probabilities":
        if not is_bounded.all():
            raise ModelError(
                f"The outputs range from {classification.min():.3g} to {classification.max():.3g}, "
                'expected 0 to 1 for output_type="probabilities". Pass output_type="logits", or '
                "name numeric outputs in regression=."
            )
        for name, group in zip(layout.classes, groups, strict=True):
            if not _is_distribution(group):
                raise ModelError(
                    f"The probabilities of classes[{name!r}] do not sum to 1. Name every class, "
                    "or pass independent outputs as attributes=."
                )
        return
    has_activation = any(map(_PROBABILITY_NODE.match, final_nodes))
    is_linear = bool(final_nodes) and all(map(_LINEAR_NODE.match, final_nodes))
    if (has_activation and is_bounded.any()) or any(map(_is_distribution, groups)):
        raise ModelError(
            "The module ends in a sigmoid or a softmax, which would be applied twice. "
            'Pass output_type="probabilities".'
        )
    if is_bounded.all() and not is_linear and not is_type_explicit:
        raise ModelError(
            'Every output stays within 0 to 1. Pass output_type="probabilities", or '
            'output_type="logits" if they are logits.'
        )
    _check_binary_logits(attributes, binary[:-1], is_type_explicit)
    if not is_type_explicit and _has_exclusive_classes(network.module, attributes):
        raise ModelError(
            f"The outputs {list(attributes)} appear mutually exclusive. Pass them as "
            f"classes={{'NAME': {list(attributes)}}}, or pass output_type=\"logits\" if each was "
            "trained with its own sigmoid."
        )


@disable_autocast()
def _run_probes(
    network: WrappedNetwork, preprocessing: Preprocessing
) -> tuple[torch.Tensor, set[str]]:
    """Return the outputs, with the amplified probe last, and the nodes that produced them."""
    images = [read_image(get_bundled_path("assets") / name) for name in _PROBE_IMAGES]
    images.append(np.full_like(images[0], 128))
    with torch.inference_mode(False), torch.enable_grad():
        inputs = [preprocessing(image) for image in images]
        outputs = network(torch.stack([*inputs, _PROBE_GAIN * inputs[0]]).requires_grad_())
    final_nodes, pending = set(), [outputs.grad_fn]
    while pending:
        if (node := pending.pop()) is None:
            continue
        if _RESHAPE_NODE.match(node.name()):
            pending += [parent for parent, _ in node.next_functions]
        else:
            final_nodes.add(node.name())
    outputs = outputs.detach()
    # The amplified probe may overflow.
    outputs[-1] = torch.where(outputs[-1].isfinite(), outputs[-1], outputs[0])
    return outputs, final_nodes


def _is_distribution(columns: torch.Tensor) -> bool:
    sums_to_one = ((columns.sum(1) - 1).abs() <= PROBABILITY_TOLERANCE).all()
    return bool(columns.shape[1] > 1 and sums_to_one and is_probability(columns).all())


def _check_binary_logits(
    attributes: Sequence[str], logits: torch.Tensor, is_type_explicit: bool
) -> None:
    for name, column in zip(attributes, logits.T, strict=True):
        signals = (
            bool(_NUMERIC_NAME.fullmatch(to_spaced_words(name))),
            column.min() > _MAX_CONSTANT_LOGIT,
        )
        if all(signals) if is_type_explicit else any(signals):
            override_hint = (
                "" if all(signals) else ', or pass output_type="logits" if it is a logit'
            )
            raise ModelError(
                f"The output {name!r} appears to be a number ({column[0]:.3g} on a sample image), "
                f"expected a binary logit. Pass it as regression=[{name!r}]{override_hint}."
            )


def _has_exclusive_classes(module: torch.nn.Module, attributes: Sequence[str]) -> bool:
    """Infer a softmax from ``attributes`` or a transformers config, since logits cannot show it."""
    problem_type = getattr(getattr(module, "config", None), "problem_type", None)
    names = {to_spaced_words(name).replace("-", " ").removeprefix("with ") for name in attributes}
    has_negation = any(f"{word} {name}" in names for name in names for word in _NEGATIONS)
    is_pair = len(names) == 2 and (names in _EXCLUSIVE_PAIRS or has_negation)
    return is_pair or (len(names) > 1 and problem_type == "single_label_classification")
