"""Any torch classifier as a network with Grad-CAM, whatever follows its last spatial layer."""

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Literal, override

import timm
import torch
import torchvision
from torch import nn

from softbio.errors import BackboneError, ModelError, summarise_error
from softbio.models.autocast import disable_autocast
from softbio.models.network import FeatureMap, PooledNetwork, get_size_options
from softbio.models.output_layout import OutputLayout
from softbio.settings import Settings

# A vision transformer has up to this many class and register tokens before its patches.
_MAX_PREFIX_TOKENS = 8
#: torchvision models with the options ``transform_input`` and ``aux_logits``.
INCEPTION_FAMILIES = ("inception_v3", "googlenet")

# If set to a list, this thread's forward pass appends its feature map to it.
_captured_features: ContextVar[list[torch.Tensor] | None] = ContextVar(
    "captured_features", default=None
)


class ImportedArchitecture(Settings):
    """A complete classifier from a library, or a "module" that exists only in memory."""

    library: Literal["timm", "torchvision", "module"]
    backbone: str
    #: The layer that Grad-CAM reads. "" in a model means that none is usable.
    layer: str = ""
    output_layout: OutputLayout = OutputLayout()
    #: torchvision's options for ``INCEPTION_FAMILIES``. A state dict does not record the first.
    transform_input: bool = False
    aux_logits: bool = True

    @property
    def family(self) -> str:
        return self.backbone.partition(".")[0]

    def create_module(self, output_count: int, input_shape: tuple[int, int]) -> nn.Module:
        """Build the classifier, without weights, to return a logit per attribute."""
        return self.output_layout.register_conversion_hook(
            self.create_classifier(output_count, input_shape)
        )

    def create_classifier(self, output_count: int, input_shape: tuple[int, int]) -> nn.Module:
        """Build the library's classifier, without weights."""
        try:
            if self.library == "timm":
                options = get_size_options(self.family, input_shape)
                return timm.create_model(self.family, num_classes=output_count, **options)
            options = {"image_size": input_shape[0]} if self.family.startswith("vit_") else {}
            if self.family in INCEPTION_FAMILIES:
                options = self.model_dump(include={"transform_input", "aux_logits"})
                options["init_weights"] = False
            return torchvision.models.get_model(self.family, num_classes=output_count, **options)
        except (ValueError, RuntimeError, AssertionError, TypeError) as error:
            raise BackboneError(
                f"{self.library} cannot build {self.backbone} ({summarise_error(error)}). "
                "Check its name."
            ) from error


class WrappedNetwork(PooledNetwork):
    """Runs a module, and passes one layer's output through ``feature_map`` as N x C x H x W."""

    has_pooled_head = False

    def __init__(
        self,
        module: nn.Module,
        output_count: int,
        input_shape: tuple[int, int],
        layer: str = "",
        validate_layer: bool = True,
    ) -> None:
        """Without ``validate_layer``, ``module`` is not run, so it needs no weights yet."""
        super().__init__()
        self.module, self.input_shape = module.eval(), input_shape
        self.feature_map = FeatureMap(channels_last=False)
        # Follows the network's device, also if the module has no parameters.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)
        #: Empty if no layer is usable, in which case only occlusion gives heatmaps.
        self.layer = self._find_layer(output_count, layer) if validate_layer else layer
        if self.layer:
            module.get_submodule(self.layer).register_forward_hook(self._capture_features)

    @property
    @override
    def device(self) -> torch.device:
        return self.get_buffer("_anchor").device

    @override
    def get_cam_target(self, stages_back: int) -> nn.Module:
        if not self.layer:
            raise ModelError('The model has no layer for CAM methods. Use method="occlusion".')
        if stages_back:
            raise ModelError("A wrapped network has one layer for its maps. Use the last stage.")
        return self.feature_map

    @override
    def forward(
        self, batch: torch.Tensor, feature_maps: list[torch.Tensor] | None = None
    ) -> torch.Tensor:
        output = self.module(batch.contiguous())
        return getattr(output, "logits", output)

    def compute_logits_and_cams(
        self, batch: torch.Tensor, columns: Sequence[int] = ()
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run ``batch`` once, then backpropagate ``columns``, or all, to the target layer."""
        feature_maps: list[torch.Tensor] = []
        token = _captured_features.set(feature_maps)
        try:
            with torch.inference_mode(False), torch.no_grad():
                logits = self(batch.clone())
                if not logits.requires_grad:  # The module has restored the gradient mode.
                    torch.set_grad_enabled(True)
                    logits = self(batch.clone())
                features, cams = feature_maps[-1], []
                # ``_capture_features`` has enabled gradients.
                for logit_sum in logits.sum(0)[list(columns) or slice(None)]:
                    (gradient,) = torch.autograd.grad(logit_sum, features, retain_graph=True)
                    cams.append(
                        torch.einsum("nc,nchw->nhw", gradient.mean((2, 3)), features.detach())
                    )
        finally:
            _captured_features.reset(token)
        return logits.detach(), torch.stack(cams, 1)

    def _capture_features(self, _: nn.Module, __: object, output: torch.Tensor) -> torch.Tensor:
        features = self.feature_map(self._to_feature_map(output))
        if (feature_maps := _captured_features.get()) is not None:
            torch.set_grad_enabled(True)
            feature_maps.append(features.detach().requires_grad_())
            features = feature_maps[-1].clone()  # Later layers may operate in place.
        if output.ndim == 3:
            patches = features.flatten(2).transpose(1, 2)
            return torch.cat([output[:, : output.shape[1] - patches.shape[1]], patches], 1)
        return features.permute(0, 2, 3, 1) if self._is_channels_last(output) else features

    def _to_feature_map(self, output: Any) -> torch.Tensor | None:
        """Reshape ``output`` to N x C x H x W, or return None if it is not a spatial grid."""
        height, width = self.input_shape
        if not isinstance(output, torch.Tensor) or output.ndim not in (3, 4):
            return None
        if output.ndim == 4:
            grid = output.permute(0, 3, 1, 2) if self._is_channels_last(output) else output
            return grid if self._is_grid(*grid.shape[2:]) else None
        for patch in range(2, min(height, width)):
            rows, columns = height // patch, width // patch
            if 0 <= output.shape[1] - rows * columns <= _MAX_PREFIX_TOKENS:
                return output[:, -rows * columns :].transpose(1, 2).unflatten(2, (rows, columns))
        return None

    def _is_channels_last(self, output: torch.Tensor) -> bool:
        return self._is_grid(*output.shape[1:3]) and not self._is_grid(*output.shape[2:])

    def _is_grid(self, rows: int, columns: int) -> bool:
        height, width = self.input_shape
        has_same_aspect = abs(rows * width - columns * height) <= max(height, width)
        return has_same_aspect and rows * columns > 1 and rows <= height

    @disable_autocast()
    def _find_layer(self, output_count: int, requested_layer: str) -> str:
        """Return ``requested_layer``, or the last spatial layer that the logits depend on, or "".

        In a vision transformer that is the last block's first norm, since the class token does not
        attend to the patches after that block.
        """
        layers, layer_outputs = dict(self.module.named_modules()), []
        if requested_layer and requested_layer not in layers:
            raise ModelError(
                f"The module has no layer {requested_layer!r}. Use a name of named_modules()."
            )
        hooks = [
            layer.register_forward_hook(
                lambda _, __, output, name=name: layer_outputs.append((name, output))  # type: ignore[misc]
            )
            for name, layer in layers.items()
            if name
            and requested_layer in (name, "")
            and not isinstance(layer, torch.jit.ScriptModule)
        ]
        sample = torch.randn(2, 3, *self.input_shape, generator=torch.Generator().manual_seed(0))
        with torch.inference_mode(False), torch.enable_grad():
            logits = self._compute_checked_logits(sample.requires_grad_(), output_count)
            for hook in hooks:
                hook.remove()
            call_counts = Counter(name for name, _ in layer_outputs)
            for name, output in reversed(layer_outputs):
                if (
                    call_counts[name] > 1
                    or self._to_feature_map(output) is None
                    or len(output) != len(sample)
                    or not (output.requires_grad and logits.requires_grad)
                ):
                    continue
                if requested_layer or _is_default_candidate(layers[name], output):
                    (gradient,) = torch.autograd.grad(
                        logits.square().sum(), output, retain_graph=True, materialize_grads=True
                    )
                    if self._to_feature_map(gradient).any():  # type: ignore[union-attr]
                        return name
        if not requested_layer:
            return ""
        raise ModelError(
            f"The layer {requested_layer!r} does not run once and give a grid of features or of "
            "patch tokens that the outputs depend on. "
            "Name one that does, such as layer4 or blocks.11.norm1."
        )

    def _compute_checked_logits(self, sample: torch.Tensor, output_count: int) -> torch.Tensor:
        try:
            logits = self(sample)
        except Exception as error:  # A user-supplied module can raise anything.
            raise ModelError(
                f"The module fails on a batch of shape {tuple(sample.shape)} "
                f"({summarise_error(error)}). Check the size, which is height then width."
            ) from error
        if getattr(logits, "shape", None) != (len(sample), output_count):
            actual = tuple(logits.shape[1:]) if torch.is_tensor(logits) else type(logits).__name__
            raise ModelError(
                f"The module gives {actual} per image, and {output_count} attributes are named. "
                "It must return one column for each attribute, class and regression output."
            )
        return logits


def _is_default_candidate(layer: nn.Module, output: torch.Tensor) -> bool:
    if output.ndim == 4:
        is_inside_attention = isinstance(layer, nn.Dropout | nn.Softmax | nn.Identity)
        return not is_inside_attention
    return "Norm" in type(layer).__name__
