"""One job of another scheduler, on its way into duly."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any
from unicodedata import category, normalize

# Every step has a time limit. This one is for work that had none.
GENEROUS = "24h"


class Unfit(ValueError):
    """A job cannot be imported. The message is the reason."""


@dataclass
class Entry:
    key: str  # what it is known by in its source, on a second look
    label: str  # where a person finds it there
    name: str  # what to call it, if that is free
    enabled: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # how it differs from the original
    secrets: dict[str, str] = field(default_factory=dict)  # cut out of the notes, to be kept
    reason: str | None = None  # why it stays where it is
    channels: dict[str, Any] = field(default_factory=dict)  # the tables of those that it needs
    announces: bool = False  # whether its original sent its output to a chat


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def slug(text: str) -> str:
    """Return a job's name for a title in any language."""
    letters = (c for c in normalize("NFC", text.lower()) if not category(c).startswith("M"))
    return "-".join(re.findall(r"\w+", "".join(letters)))[:60].strip("-") or "job"
