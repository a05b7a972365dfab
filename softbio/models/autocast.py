"""Isolate inference from a caller's ``torch.autocast`` region."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Run a block or a decorated function in the dtypes that its weights have.

    Calibration and thresholds were fitted in float32, and NumPy has no bfloat16.
    """
    with ExitStack() as stack:
        for device_type in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield
