"""The clients of the providers, which all the steps of one event loop share."""

import asyncio
from collections import Counter
from itertools import count

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.settings import ModelSettings

from duly.ai import streaming
from duly.ai.calls import ModelCall
from duly.ai.loading import load_once
from duly.ai.providers import Route, connect

_POOL_SIZE = 64  # calls at a time through one client
_in_flight = Counter[tuple[Route, int]]()


async def client(route: Route, pool: int = 0) -> Model:
    return await load_once(connect, route, asyncio.get_running_loop(), pool)


async def send(call: ModelCall, settings: ModelSettings) -> ModelResponse:
    """Use several small pools: httpx scans every connection of a pool for each request."""
    route, request = call.route, call.request
    pool = next(number for number in count() if _in_flight[route, number] < _POOL_SIZE)
    _in_flight[route, pool] += 1
    try:
        return await streaming.request(await client(route, pool), request, settings)
    finally:
        _in_flight[route, pool] -= 1
