"""The geometry of bar charts and of time axes. Positions are fractions of the width or the height."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from duly.operations.formatting import cost_text, length_text

_ROUND_SECONDS = [1, 2, 5, 10, 15, 30]
_ROUND_SECONDS += [60 * n for n in (1, 2, 5, 10, 15, 30)] + [3600 * n for n in (1, 2, 3, 6, 12)]


@dataclass
class Bar:
    value: float
    label: str
    kind: str = "succeeded"
    url: str | None = None


@dataclass
class Chart:
    bars: Sequence[Bar]
    top: float
    format: Callable[[float], str]


def of_costs(bars: Sequence[Bar]) -> Chart:
    return Chart(bars, 2 * _round_up(max((x.value for x in bars), default=0) / 2), cost_text)


def of_lengths(bars: Sequence[Bar]) -> Chart:
    return Chart(bars, 2 * _round_length(max((x.value for x in bars), default=0) / 2), length_text)


def ticks(seconds: float) -> list[tuple[float, str]]:
    """Return the position and label of each tick on a time axis of this length."""
    step = _round_length(seconds / 4)
    places = (n * step for n in range(math.ceil(0.88 * seconds / step)))
    return [(at / seconds, length_text(at) if at else "0") for at in places]


def _round_up(value: float) -> float:
    value = max(value, 0.00005)
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * n for n in (1, 2, 3, 4, 5, 10) if unit * n >= value)


def _round_length(seconds: float) -> float:
    if seconds < 1:
        return _round_up(max(seconds, 0.001))
    return next((x for x in _ROUND_SECONDS if x >= seconds), math.ceil(seconds / 86_400) * 86_400)
