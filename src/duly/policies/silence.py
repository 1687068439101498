"""Which outputs say nothing, and so are sent to nobody."""

import json
import re
from typing import Any

from duly.policies.reasoning import without_reasoning

_TOKEN = r"(?:NO_REPLY|ANNOUNCE_SKIP|REPLY_SKIP|HEARTBEAT_OK|\[SILENT\])"
_EXACT = re.compile(_TOKEN)
_ONLY_TOKENS = re.compile(rf"[\W_]*?(?:{_TOKEN}[\W_]*?)+", re.I)
_SIGNS_OFF = re.compile(r"(?<!\w)_*NO_REPLY[\W_]*$")
_ALL_WELL = re.compile(r"^[\W_]*HEARTBEAT_OK(?![^\W_])|(?<![^\W_])HEARTBEAT_OK[\W_]*$")
_REMAINDER = 300  # characters beside HEARTBEAT_OK, beyond which they are a message
_LOOK = 400  # a token is looked for only this near to the end


def is_silent(output: Any, *, from_model: bool) -> bool:
    """A program means what it prints, so only a token alone is silent. A model adds words to it."""
    if isinstance(output, dict) and output.keys() == {"action"}:
        action = output["action"]
        return isinstance(action, str) and bool(
            (_is_token if from_model else _EXACT.fullmatch)(action)
        )
    if not isinstance(output, str):
        return output in (None, [], {})
    if not from_model:
        return not (text := output.strip("\ufeff").strip()) or bool(_EXACT.fullmatch(text))
    text = without_reasoning(output).strip()
    if not text or _is_token(text) or _SIGNS_OFF.search(text, max(0, len(text) - _LOOK)):
        return True
    if len(text) > _LOOK:
        return False
    if _ALL_WELL.search(text):
        return len(_ALL_WELL.sub("", text).strip()) <= _REMAINDER
    try:
        wrapped = json.loads(text)
    except ValueError:
        return False
    return isinstance(wrapped, dict) and bool(wrapped) and is_silent(wrapped, from_model=True)


def _is_token(text: str) -> bool:
    return len(text) <= _LOOK and bool(_ONLY_TOKENS.fullmatch(text))
