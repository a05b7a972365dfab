"""Serialise the state of a video analysis, without its models."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from softbio.errors import SoftbioError, summarise_error
from softbio.inference.model import Model
from softbio.inference.results import Result
from softbio.inference.video import VideoAnalyzer

# A pickle may call any global that it names. These, and the classes of ``_STATE_MODULES``, only
# construct values.
_ALLOWED_GLOBALS = {
    "array": {"array", "_array_reconstructor"},
    "collections": {"Counter", "deque"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}
_STATE_MODULES = (
    "softbio.attributes",
    "softbio.detection.",
    "softbio.imaging.",
    "softbio.inference.",
    "softbio.models.",
)


class CheckpointError(SoftbioError):
    """A checkpoint cannot be restored."""


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> str | None:
        return value.name if isinstance(value, Model) else None

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Result):
            return NotImplemented
        # A result's own state omits its model, whose class groups the pooling needs.
        return (*value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)[:2], vars(value))


class _Unpickler(pickle.Unpickler):
    def __init__(self, checkpoint: bytes, models: Sequence[Model]) -> None:
        super().__init__(io.BytesIO(checkpoint))
        self._models_by_name = {model.name: model for model in models}

    def persistent_load(self, name: str) -> Model:
        return self._models_by_name[name]

    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED_GLOBALS.get(module, ()):
            return super().find_class(module, name)
        if module.startswith(_STATE_MODULES) and "." not in name:
            value = super().find_class(module, name)
            if isinstance(value, type) and value.__module__ == module:
                return value
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")


def encode_analyzer(analyzer: VideoAnalyzer) -> bytes:
    _Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(analyzer)
    return stream.getvalue()


def decode_analyzer(checkpoint: bytes, models: Sequence[Model]) -> VideoAnalyzer:
    """Restore an analyzer. ``models`` must be those with which it was serialised."""
    try:
        return _Unpickler(checkpoint, models).load()
    except (pickle.UnpicklingError, AttributeError, ImportError, KeyError, EOFError) as error:
        raise CheckpointError(
            f"The clip's checkpoint is invalid ({summarise_error(error)}). "
            "Replace --resume with --overwrite to start again."
        ) from error
