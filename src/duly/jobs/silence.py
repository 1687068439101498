"""Recognises silent outputs: empty ones, and tokens such as NO_REPLY. They are not delivered."""

import json
import re

from duly.jobs.reasoning import without_reasoning

_TOKEN = r"(?:NO_REPLY|ANNOUNCE_SKIP|REPLY_SKIP|HEARTBEAT_OK|\[SILENT\])"
_EXACT = re.compile(_TOKEN)
_ONLY_TOKENS = re.compile(rf"[\W_]*?(?:{_TOKEN}[\W_]*?)+", re.I)
_ENDS_WITH_NO_REPLY = re.compile(r"(?<!\w)_*NO_REPLY[\W_]*$")
_HEARTBEAT = re.compile(r"^[\W_]*HEARTBEAT_OK(?![^\W_])|(?<![^\W_])HEARTBEAT_OK[\W_]*$")
_EMPTY = re.compile(
    r'\ufeff?\s*+(?:(?:\[\s*\]|\{\s*\}|null|"")\s*+)*+'
)  # one for each page of an API
_MAX_HEARTBEAT_TEXT = 300  # more characters than this beside HEARTBEAT_OK are a message
_TAIL = 400  # a token is looked for only in so many last characters


def is_empty(data: object) -> bool:
    """Whether there is nothing in a value, or in the JSON that a program has printed."""
    return bool(_EMPTY.fullmatch(data)) if isinstance(data, str) else data in (None, [], {})


def lets_agent_sleep(output: str) -> bool:
    """Whether a script's last line is {"wakeAgent": false}, as Hermes Agent's say "no work"."""
    last = output.rstrip().rpartition("\n")[2]
    try:
        return '"wakeAgent"' in last and json.loads(last)["wakeAgent"] is False
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def is_silent(output: object, *, from_model: bool) -> bool:
    """A program must print the token alone. A model may wrap it in a few words, or in JSON."""
    if isinstance(output, dict) and output.keys() == {"action"}:
        action = output["action"]
        return isinstance(action, str) and bool(
            (_is_token if from_model else _EXACT.fullmatch)(action)
        )
    if not isinstance(output, str):
        return output in (None, [], {})
    if not from_model:
        text = output.strip("\ufeff").strip()
        return not text or bool(_EXACT.fullmatch(text)) or lets_agent_sleep(text)
    text = without_reasoning(output).strip()
    if not text or _is_token(text) or _ENDS_WITH_NO_REPLY.search(text, max(0, len(text) - _TAIL)):
        return True
    if len(text) > _TAIL:
        return False
    if text.startswith("[SILENT]") or text.endswith("\n[SILENT]"):  # as Hermes Agent reads it
        return True
    if _HEARTBEAT.search(text):
        return len(_HEARTBEAT.sub("", text).strip()) <= _MAX_HEARTBEAT_TEXT
    try:
        wrapped = json.loads(text)
    except ValueError:
        return False
    return isinstance(wrapped, dict) and bool(wrapped) and is_silent(wrapped, from_model=True)


def _is_token(text: str) -> bool:
    return len(text) <= _TAIL and bool(_ONLY_TOKENS.fullmatch(text))
