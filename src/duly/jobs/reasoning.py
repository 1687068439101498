"""Separates a model's answer from the reasoning that some servers leave in the same text."""

import re

_TAG = r"(think|thinking|thought|reasoning|seed:think)"
_LEADING = re.compile(
    rf"\s*(?:<{_TAG}(?:\s[^<>]*)?>.*?(?:</\1\s*>|\Z)|\[THINK\].*?(?:\[/THINK\]|\Z))\s*", re.I | re.S
)
_ON_ITS_OWN_LINES = re.compile(rf"^[ \t]*<{_TAG}>.*?</\1>[ \t]*$\n*", re.I | re.S | re.M)
_CLOSING = re.compile(rf"(?<![ `'\"])</{_TAG}>\s*|</{_TAG}>[ \t]*\n\s*", re.I)
_FENCED = re.compile(r"(```.*?```)", re.S)


def without_reasoning(text: str) -> str:
    """Leave out blocks of reasoning, but not tags that the answer quotes in a sentence or as code."""
    while leading := _LEADING.match(text):
        text = text[leading.end() :]
    # Some chat templates write the opening tag themselves, so the reply has only the closing one.
    if closing := _CLOSING.search(text):
        before = text[: closing.start()].lower()
        if f"<{(closing[1] or closing[2]).lower()}" not in before and before.count("```") % 2 == 0:
            text = text[closing.end() :]
    parts = _FENCED.split(text)
    parts[::2] = [_ON_ITS_OWN_LINES.sub("", part) for part in parts[::2]]
    return "".join(parts)
