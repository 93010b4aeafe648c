"""Reading and resizing on threads, while the model runs."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")


def ahead(function: Callable[[Item], Any], items: Iterable[Item], depth: int) -> Iterator[Any]:
    """`map`, on threads, at most `depth` items ahead of the consumer."""
    with ThreadPoolExecutor(max_workers=max(depth // 2, 1)) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
