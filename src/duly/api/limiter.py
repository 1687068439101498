"""Refuses a token's requests when they come too fast, or too many are under way."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.exceptions import HTTPException

from duly import limits
from duly.api.tokens import Token
from duly.graph.semaphores import parse_rate


class Limiter:
    """One token's, in one process. It asks the ledger nothing, so that a refusal costs little."""

    def __init__(self, token: Token) -> None:
        self._rate = token.rate or f"{limits.API_RATE.value}/s"
        self._burst, window = parse_rate(self._rate)
        self._per_second = self._burst / window
        self._left, self._at, self._open = float(self._burst), time.monotonic(), 0

    @contextmanager
    def admitted(self) -> Iterator[None]:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._at) * self._per_second)
        self._at = now
        if self._left < 1:
            wait = math.ceil((1 - self._left) / self._per_second)
            raise _too_many(f"This token's requests are limited to {self._rate}.", wait)
        if self._open >= (most := limits.API_OPEN).value:
            raise _too_many(f"This token has {most.value:,} requests open ({most.setting}).", 1)
        self._left -= 1
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1


def _too_many(why: str, seconds: int) -> HTTPException:
    return HTTPException(429, f"{why} Try again in {seconds:,} s.", {"retry-after": str(seconds)})
