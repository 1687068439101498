"""Formats text, names, durations and costs, for the command line and the dashboard alike."""

import math
import re

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|([\x00-\x08\x0b-\x1f\x7f-\x9f])")


def plain(text: str) -> str:
    """Make untrusted text safe for a terminal: drop colour codes, and escape other controls."""
    return _CONTROL.sub(lambda found: repr(found[1])[1:-1] if found[1] else "", text)


def one_line(text: str | None, most: int = 80) -> str:
    line = " ".join(plain((text or "")[: 10 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def adds_to(text: str, more: str) -> bool:
    """Whether `more` says anything that `text` does not: under three quarters of its words are there."""
    said, words = (re.findall(r"\w+", x[:2000].lower()) for x in (text, more))
    return 4 * sum(word in said for word in words) < 3 * len(words)


def short_name(step: str) -> str:
    """Leave the module out of a step's name."""
    return re.sub(r"\b(?:\w+\.)+(?=[A-Za-z_])", "", step)


def length_text(seconds: float) -> str:
    from duly.config.durations import in_words  # `duly --help` must not load pydantic

    if seconds < 1:
        return f"{max(0, seconds) * 1000:.0f}ms"
    return in_words(round(seconds, 1 if seconds < 60 else 0))


def dollars(amount: float) -> str:
    """Write an amount to the cent, or more finely where that would hide it."""
    places = 2 if amount >= 0.1 or amount <= 0 else 1 - math.floor(math.log10(amount))
    return f"${amount:,.{places}f}"


def cost_text(cost: float | None, known: float | None = None) -> str:
    """`known` is what has surely been spent. `cost` is the most, or None if some has no price."""
    if cost is None:
        return f"{dollars(known)} + unknown" if known else "unknown"
    return f"up to {dollars(cost)}" if known is not None and known < cost else dollars(cost)
