"""Progress on standard error, which leaves standard output to results."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def show_progress(items: Iterable[Any] | None, label: str, **options: Any) -> tqdm:
    """Wrap ``items`` in a progress bar. If stderr is not a terminal, it updates every 30 s."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        items,
        desc=label,
        mininterval=interval,
        maxinterval=interval,
        delay=1,
        smoothing=0.05,
        dynamic_ncols=True,
        **options,
    )


def log_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)
