"""Cuts a result down to a size that a model's context can take, and says what it has left out."""

from typing import Any

from pydantic_core import from_json, to_json

MOST_BYTES = 16_000  # about 5,000 tokens
# The longest text, and the most items, to try in turn.
_SIZES = ((4000, 200), (1000, 200), (300, 50), (300, 20), (200, 8), (100, 2))
_VALUES = {
    "input",
    "output",
    "draft",
}  # users' own, in which a null or an empty list means something
_KEPT = {"items", "lines", "slots", "cost_usd", "next"}  # as it does in these fields


def shortened(result: object) -> Any:
    whole = from_json(to_json(result, inf_nan_mode="strings"))
    for length, count in _SIZES:
        if len(text := to_json(short := _cut(whole, length, count))) <= MOST_BYTES:
            return short
    return _cut(text.decode(), MOST_BYTES // 8, 0)  # a value that is both wide and deep


def _cut(value: object, length: int, count: int, *, exact: bool = False) -> object:
    """Both ends of a text or a list stay, since an error or a failed step is mostly at the end."""
    if isinstance(value, str) and len(value) > length:
        gap = f" [… {len(value) - length:,} characters left out …] "
        return value[: length // 2] + gap + value[-length // 2 :]
    if isinstance(value, list):
        if len(value) > count:
            gap = f"[… {len(value) - count:,} items left out …]"
            value = [*value[: count // 2], gap, *value[-count // 2 :]]
        return [_cut(x, length, count, exact=exact) for x in value]
    if not isinstance(value, dict):
        return value
    pairs = list(value.items())
    if not exact:
        pairs = [(k, x) for k, x in pairs if x not in (None, [], {}) or k in _KEPT]
    elif len(pairs) > max(count, 10):
        kept = max(count, 10)
        pairs[kept:] = [("…", f"[… {len(pairs) - kept:,} keys left out …]")]
    return {k[:200]: _cut(x, length, count, exact=exact or k in _VALUES) for k, x in pairs}
