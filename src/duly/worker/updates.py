"""Collects what a step tells those who stream its run, with bounded memory, on its way to the ledger."""

import threading
from collections import deque

from pydantic_core import from_json, to_json

from duly import limits, secrets
from duly.graph.contracts import dump
from duly.ledger.records import Claim, Outcome

# As much as a run keeps; see lua/lib/updates.lua. One place is left for the note of what is dropped.
_MOST, _MOST_BYTES = 10_000 - 1, 3 * 2**20
_PIECE = 4000  # characters of text in one update
_WORD = bytes(range(33, 127)).decode()


class UpdateBuffer:
    """One attempt's updates. The step's threads add them while another takes them."""

    def __init__(self, claim: Claim, step: str) -> None:
        self._source = {"run": claim.run, "step": step, "address": claim.address}
        self._attempt = claim.attempt
        self._lock = threading.RLock()  # a signal handler may publish in the middle of a publish
        self._ready = deque[bytes]()
        self._text: tuple[int, str] | None = None  # an offset, and a piece that may yet grow
        self._progress: tuple[float, float, str] | None = None
        self._after_progress = self._taken = self._bytes = 0
        self._has_dropped = False

    def progress(self, progress: tuple[float, float, str]) -> None:
        with self._lock:
            self._progress, self._after_progress = progress, 0

    def publish(self, value: object) -> None:
        text = dump(value, "The published value")
        limits.UPDATE_BYTES.check(len(text), "The published value")
        update = self._update("value", value=secrets.redact_value(from_json(text)))
        with self._lock:
            self._end_text()
            self._add(update)

    def text(self, offset: int, text: str) -> None:
        with self._lock:
            first, before = self._text or (offset, "")
            if first + len(before) != offset or len(before) >= _PIECE:
                self._end_text()
                first, before = offset, ""
            self._text = first, before + text

    def take(self) -> Outcome:
        """Return the new updates as part of a commit."""
        with self._lock:
            self._end_text()
            updates = [b'{"kind":"missed"}'] * self._has_dropped + list(self._ready)
            report: Outcome = {}
            if self._progress:
                done, total, note = report["progress"] = self._progress
                update = self._update("progress", done=done, total=total or None, note=note)
                updates.insert(max(0, len(updates) - self._after_progress), update)
            if updates:
                report |= {"updates": [x.decode() for x in updates], "first_update": self._taken}
            self._ready.clear()
            self._taken += len(updates)
            self._progress, self._bytes, self._has_dropped = None, 0, False
            return report

    def _end_text(self) -> None:
        (first, text), self._text = self._text or (0, ""), None
        for start in range(0, len(text), 2 * _PIECE):
            piece = text[start : start + 2 * _PIECE]
            self._add(self._update("text", text=piece, offset=first + start))

    def _add(self, update: bytes) -> None:
        self._ready.append(update)
        self._bytes += len(update)
        self._after_progress += 1
        while len(self._ready) > _MOST or self._bytes > _MOST_BYTES:
            self._bytes -= len(self._ready.popleft())
            self._has_dropped = True

    def _update(self, kind: str, **fields: object) -> bytes:
        # The kind goes first, where the ledger looks for it without decoding the rest.
        return to_json({"kind": kind, **self._source, "attempt": self._attempt, **fields})


class TextWriter:
    """Publishes one text, such as a model's reply, piece by piece and without its secrets."""

    def __init__(self, buffer: UpdateBuffer) -> None:
        self._buffer, self._held, self._offset = buffer, "", 0

    def write(self, text: str, *, last: bool = False) -> None:
        self._held += text
        cut = len(self._held) if last else _safe_length(self._held)
        ready, self._held = secrets.redact(self._held[:cut]), self._held[cut:]
        if ready := ready.encode(errors="backslashreplace").decode():
            self._buffer.text(self._offset, ready)
            self._offset += len(ready)


def _safe_length(text: str) -> int:
    """Return how much of an unfinished text can go out, so that no secret is cut in two."""
    cut = len(text)
    while True:
        # Its last word may turn out to be a short secret, or a URL with a password.
        head = text[:cut]
        word = head.rsplit(maxsplit=1)[-1] if head[-1:].strip() else ""
        earlier = cut - len(word) if "://" in word else len(head.rstrip(_WORD))
        for secret in secrets.known():
            start = text.find(secret[0], max(0, earlier - len(secret) + 1), earlier)
            while start >= 0 and not secret.startswith(text[start : start + len(secret)]):
                start = text.find(secret[0], start + 1, earlier)
            earlier = earlier if start < 0 else start
        if earlier == cut:
            return cut
        cut = earlier
