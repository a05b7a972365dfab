"""Device selection, and ZeroGPU leases."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps

import torch

from softbio.errors import ModelError, summarise_error

_has_gpu_lease = ContextVar("has_gpu_lease", default=False)


def is_zerogpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def get_default_device() -> torch.device:
    """Return CUDA if it is available. ZeroGPU always reports it, but leases it per call."""
    has_cuda = (_has_gpu_lease.get() or not is_zerogpu()) and torch.cuda.is_available()
    return torch.device("cuda" if has_cuda else "cpu")


def with_leased_gpu[**Arguments, Value](
    function: Callable[Arguments, Value], get_duration: Callable[Arguments, int]
) -> Callable[Arguments, Value]:
    """On ZeroGPU, run ``function`` in a GPU process, or locally on the CPU if that fails.

    ``get_duration`` returns the seconds to lease for a call. Arguments and results are pickled.
    """
    if not is_zerogpu():
        return function
    import spaces

    @spaces.GPU(duration=get_duration)
    @wraps(function)
    def run_on_gpu(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        token = _has_gpu_lease.set(True)
        try:
            return function(*arguments, **options)
        finally:
            _has_gpu_lease.reset(token)

    @wraps(function)
    def run_with_cpu_fallback(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        try:
            return run_on_gpu(*arguments, **options)
        except Exception:  # Quota, queue and timeout errors have no common base class.
            return function(*arguments, **options)

    return run_with_cpu_fallback


def move_to_device[Network: torch.nn.Module](
    network: Network, device: str | torch.device | None = None
) -> Network:
    """Move ``network`` to ``device`` in channels-last layout, the fastest for convolutions."""
    device = device or get_default_device()
    try:
        return network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    except (RuntimeError, AssertionError) as error:
        raise ModelError(
            f'The model cannot run on {device} ({summarise_error(error)}). Use device="cpu".'
        ) from error


def has_fast_bfloat16() -> bool:
    """Return whether the default device has native bfloat16.

    Emulated bfloat16 is slower than float32.
    """
    if get_default_device().type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())  # Private to torch.
