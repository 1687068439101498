"""Loads model libraries in a thread. They take seconds, and would block the steps' event loop."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
# A thread of its own: hundreds of steps that wait for one import would fill the loop's pool.
_thread = ThreadPoolExecutor(1, "duly-loading")
_loaded: dict[tuple[Hashable, tuple[Hashable, ...]], Future[Any]] = {}


async def load_once(load: Callable[..., T], *args: Hashable) -> T:
    """Return `load(*args)`, which is called once, and again only if it failed."""
    future = _loaded.get((load, args))
    if future is None or (future.done() and future.exception()):
        _forget_closed_loops()
        future = _loaded[load, args] = _thread.submit(load, *args)
    result: T = (
        future.result() if future.done() else await asyncio.shield(asyncio.wrap_future(future))
    )
    return result


def _forget_closed_loops() -> None:
    """Drop the clients of closed event loops. The test kit makes a new loop for each step."""
    for key in list(_loaded):
        if any(isinstance(x, asyncio.AbstractEventLoop) and x.is_closed() for x in key[1]):
            del _loaded[key]
