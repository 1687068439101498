"""One job of another scheduler, translated into duly's options."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from unicodedata import category, normalize

# Every step has a time limit. This one is for work that had none.
LONG_TIMEOUT = "24h"


class Unsupported(ValueError):
    """A job cannot be imported, or exported. The message is the reason."""


@dataclass
class Channel:
    """Where a job's output went, as a table for `policies/`."""

    name: str
    table: dict[str, object]
    about: str
    is_private: bool = False  # it reaches one person
    is_unknown: bool = False  # only the old runner's sessions knew where it is
    through_openclaw: dict[str, object] | None = None  # a table that needs no credentials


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
    channels: list[Channel] = field(default_factory=list)  # that it delivers to
    alert_channels: list[Channel] = field(default_factory=list)  # that were told of its failures
    providers: dict[str, dict[str, object]] = field(default_factory=dict)  # that its models need
    files: list[str] = field(default_factory=list)  # that its shell lines run
    reads: list[str] = field(default_factory=list)  # the keys of the jobs whose output it is given
    may_lack_search: bool = False  # it had that tool only because it had them all
    next_run: datetime | None = None  # as its scheduler had it, where its zone is only assumed
    # The options that can differ between two imports while the original is the same.
    incidental: set[str] = field(default_factory=lambda: {"description", "catch_up"})

    def hide(self, secret: str, kind: str = "URL") -> str:
        """Return what to write in a note in place of a secret."""
        known = (name for name, value in self.secrets.items() if value == secret)
        self.secrets[name := next(known, f"{kind}{len(self.secrets) + 1}")] = secret
        return f"${{{name}}}"


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def slug(text: str) -> str:
    """Return a job's name for a title in any language."""
    letters = (c for c in normalize("NFC", text.lower()) if not category(c).startswith("M"))
    return "-".join(re.findall(r"\w+", "".join(letters)))[:60].strip("-") or "job"
