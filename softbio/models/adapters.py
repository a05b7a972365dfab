"""Adapt a function, an ONNX file or an unusual module to N x 3 x H x W in and N x K out."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from softbio.errors import ModelError, summarise_error

# ITU-R BT.601, as in Pillow and torchvision.
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


class FunctionModule(nn.Module):
    """Passes each batch to ``function`` as a NumPy array."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        # ``deepcopy`` shares a plain function, but would copy a bound method's object.
        self.function = lambda batch: function(batch)

    def forward(self, batch: torch.Tensor) -> Any:
        return _to_tensors(self.function(batch.detach().cpu().numpy()), batch.device)


class OnnxFunction:
    """Runs an ONNX file's image input, whatever its layout, precision and batch size."""

    def __init__(self, path: Path) -> None:
        try:
            import onnxruntime

            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            (self._input,) = self._session.get_inputs()
            self._batch_size, *shape = (n if isinstance(n, int) else 0 for n in self._input.shape)
            self._is_channels_last = shape[0] not in (1, 3) and shape[2] in (1, 3)
            self.channels, height, width = np.roll(shape, int(self._is_channels_last)).tolist()
        except ModuleNotFoundError as error:
            raise ModelError('An ONNX file needs onnxruntime: pip install ".[export]"') from error
        except Exception as error:  # onnxruntime's errors share no base class.
            raise ModelError(
                f"{path} is not an ONNX model with one 4-dimensional input "
                f"({summarise_error(error)}). Check the path, or wrap a function that runs it."
            ) from error
        #: The input's height and width, or None if they are dynamic.
        self.size = (height, width) if height and width else None

    def __call__(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        count, step = len(batch), self._batch_size or len(batch)
        batch = batch.transpose(0, 2, 3, 1) if self._is_channels_last else batch
        batch = np.pad(batch, [(0, -count % step), (0, 0), (0, 0), (0, 0)])
        batch = batch.astype(np.float16 if "float16" in self._input.type else np.float32)
        chunks = np.split(batch, len(batch) // step)
        results = [self._session.run(None, {self._input.name: chunk}) for chunk in chunks]
        return {
            output.name: np.concatenate([result[index] for result in results])[:count]
            for index, output in enumerate(self._session.get_outputs())
        }


def count_input_channels(module: nn.Module) -> int:
    """Return the input channels of the first convolution of ``module``: 1, or else 3."""
    filters = (parameter for parameter in module.parameters() if parameter.ndim == 4)
    return 1 if next(filters, torch.empty(0, 3)).shape[1] == 1 else 3


def register_adapter_hooks(module: nn.Module, column_count: int, channels: int) -> None:
    """Make ``module`` take RGB and return one tensor. Hooks leave its layer names unchanged."""
    if channels == 1:
        module.register_forward_pre_hook(_convert_to_grey)
    module.register_forward_hook(partial(_select_output, column_count))


def _convert_to_grey(_: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    return torch.einsum("nchw,c->nhw", inputs[0], inputs[0].new_tensor(_LUMA_WEIGHTS))[:, None]


def _select_output(column_count: int, _: nn.Module, __: object, output: Any) -> Any:
    columns = _find_columns(output, column_count)
    return output if columns is None else columns.float()


def _find_columns(output: Any, column_count: int) -> torch.Tensor | None:
    """Return ``logits``, or the first item with ``column_count`` columns, or all items joined."""
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    output = getattr(output, "logits", output)
    if isinstance(output, list | tuple):
        for item in output:
            if (columns := _find_columns(item, column_count)) is not None:
                return columns
        if not (output and all(torch.is_tensor(item) and item.ndim for item in output)):
            return None
        if len({len(item) for item in output}) > 1:
            return None
        output = torch.cat([item.reshape(len(item), -1) for item in output], 1)
    if torch.is_tensor(output) and output.ndim and output[0].numel() == column_count:
        return output.reshape(-1, column_count)
    return None


def _to_tensors(output: Any, device: torch.device) -> Any:
    if isinstance(output, Mapping):
        return {key: _to_tensors(value, device) for key, value in output.items()}
    if isinstance(output, list | tuple):
        return [_to_tensors(item, device) for item in output]
    return torch.tensor(output, device=device) if isinstance(output, np.ndarray) else output
