"""Which outputs say nothing, and so are sent to nobody."""

import json
import re
from typing import Any

_TOKEN = r"(?:NO_REPLY|ANNOUNCE_SKIP|REPLY_SKIP|HEARTBEAT_OK|\[SILENT\])"
_ONLY_TOKENS = re.compile(rf"[\W_]*?(?:{_TOKEN}[\W_]*?)+", re.I)
_SIGNS_OFF = re.compile(r"(?<!\w)_*NO_REPLY[\W_]*$")
_ALL_WELL = re.compile(r"^[\W_]*HEARTBEAT_OK(?![^\W_])|(?<![^\W_])HEARTBEAT_OK[\W_]*$")
_REMAINDER = 300  # characters beside HEARTBEAT_OK, beyond which they are a message
_LOOK = 400  # a token is looked for only this near to the end


def is_silent(output: Any) -> bool:
    if isinstance(output, dict) and output.keys() == {"action"}:
        return isinstance(output["action"], str) and _is_token(output["action"])
    if not isinstance(output, str):
        return output in (None, [], {})
    text = output.strip()
    if re.match(r"<think(ing)?>", text) and (thought := re.search(r"</think(ing)?>", text)):
        text = text[thought.end() :].strip()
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
    return isinstance(wrapped, dict) and bool(wrapped) and is_silent(wrapped)


def _is_token(text: str) -> bool:
    return len(text) <= _LOOK and bool(_ONLY_TOKENS.fullmatch(text))
