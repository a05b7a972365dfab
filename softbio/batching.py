"""Batched application of a function to an iterable."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched


def map_batches[Item, Output](
    function: Callable[[list[Item]], Iterable[Output]], items: Iterable[Item], batch_size: int
) -> Iterator[Output]:
    """Yield ``function``'s output per item. At most ``batch_size`` items are held at a time.

    >>> list(map_batches(lambda batch: [len(batch)] * len(batch), "abcde", 2))
    [2, 2, 2, 2, 1]
    """
    for batch in batched(items, batch_size):
        yield from function(list(batch))
