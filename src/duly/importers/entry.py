"""One job of another scheduler, translated into duly's options."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any
from unicodedata import category, normalize

# Every step has a time limit. This one is for work that had none.
LONG_TIMEOUT = "24h"


class Unsupported(ValueError):
    """A job cannot be imported, or exported. The message is the reason."""


@dataclass
class Entry:
    key: str  # identifies it in its source, so that a second import recognises it
    label: str  # where a person finds it there
    name: str  # the name for the job, unless that is taken
    enabled: bool = True
    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # how it differs from the original
    secrets: dict[str, str] = field(default_factory=dict)  # taken out of the notes, to go in .env
    reason: str | None = None  # why it cannot be imported
    alerts: bool = False  # its failures were sent to a person
    channels: dict[str, dict[str, object]] = field(default_factory=dict)  # that it needs
    announces: bool = False  # whether its original sent its output to a chat


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def slug(text: str) -> str:
    """Return a job's name for a title in any language."""
    letters = (c for c in normalize("NFC", text.lower()) if not category(c).startswith("M"))
    return "-".join(re.findall(r"\w+", "".join(letters)))[:60].strip("-") or "job"
