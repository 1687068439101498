"""How the command line and the dashboard both write text, names, lengths and amounts."""

import re

_CONTROL = re.compile(r"\x1b\[[0-9;]*m|([\x00-\x08\x0b-\x1f\x7f-\x9f])")


def plain(text: str) -> str:
    """Keep a job's text from driving the terminal: colours go, and other controls are spelt out."""
    return _CONTROL.sub(lambda found: repr(found[1])[1:-1] if found[1] else "", text)


def one_line(text: str | None, most: int = 80) -> str:
    line = " ".join(plain((text or "")[: 10 * most]).split())
    return line if len(line) <= most else line[: most - 1] + "…"


def short_name(step: str) -> str:
    """Leave the module out of a step's name."""
    return re.sub(r"\b(?:\w+\.)+(?=[A-Za-z_])", "", step)


def length_text(seconds: float) -> str:
    from duly.policies.durations import in_words

    if seconds < 1:
        return f"{max(0, seconds) * 1000:.0f}ms"
    return in_words(round(seconds, 1 if seconds < 60 else 0))


def cost_text(cost: float | None, known: float = 0) -> str:
    from duly.policies.budgets import dollars

    if cost is None:
        return f"{dollars(known)} + unknown" if known else "unknown"
    return dollars(cost)
