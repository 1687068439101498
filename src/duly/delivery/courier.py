"""Takes one message as far as it can go now, on each of its channels."""

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from kombu.utils.imports import symbol_by_name
from pydantic_core import from_json, to_json

from duly.agents.rules import current_rules
from duly.delivery.sender import Message, Refused, Sender, Unsure
from duly.errors import UsageError
from duly.ledger import Record
from duly.ledger.work import split_address
from duly.policies import needs
from duly.policies.durations import in_words
from duly.policies.files import expand
from duly.runtime.attempt import Pause
from duly.runtime.context import current_attempt, current_run
from duly.secrets import learn, redact, storable
from duly.stages.reports import as_text

_SENDERS = {  # imported on use: Apprise alone takes a quarter of a second
    "url": "duly.delivery.services:Service",
    "webhook": "duly.delivery.webhooks:Webhook",
    "command": "duly.delivery.commands:Command",
    "pull_request": "duly.delivery.pull_requests:PullRequest",
}
_FIRST_RETRY, _LONGEST_RETRY = 2, 600
_PATIENCE = 900  # seconds of failure after which it gives up its place in line, and alerts
_LOOK_AGAIN = 300  # in line it is woken, unless the message ahead of it was cancelled


@dataclass
class Progress:
    state: str = "sending"
    parts: int = 0
    sent: int = 0
    tries: int = 0
    reason: str | None = None
    until: float | None = None
    since: float | None = None  # its first try
    url: str | None = None


class Courier:
    def __init__(self, value: Any) -> None:
        self._attempt, self._run = current_attempt(), current_run()
        self._ledger, self.settings = self._attempt.shift.ledger, current_rules().settings
        # Part of each key, so that work which a person has run anew is a message of its own.
        self._digest = hashlib.sha256(to_json(value)).hexdigest()
        for name, channel in self.settings.channels.items():
            if not needs.unset(url := channel.url or channel.webhook or ""):
                learn(expand(url, name), f"channels.{name}")
        value = (
            redact(value) if isinstance(value, str) else from_json(redact(to_json(value).decode()))
        )
        self._message = Message(self._run.name, self._run.id, self._run.slot, value, as_text(value))
        found = self._visit()
        self.is_trial = bool(found.get("trial"))
        self.progress = {k: Progress(**from_json(x)) for k, x in found.get("progress", {}).items()}
        self.doubts: list[Pause] = []

    def sender(self, name: str) -> Sender:
        channel = self.settings.channel(name)
        sender: Sender = symbol_by_name(_SENDERS[channel.kind])(name, channel, self._message)
        return sender

    def quiet_ends(self, sender: Sender) -> float | None:
        quiet = self.settings.quiet
        if not quiet or not sender.channel.keeps_quiet or self._awake > self._now:
            return None
        end = quiet.ends(self._now, self.settings.tz)
        return end.timestamp() if end else None

    def report(self, name: str, progress: Progress, **line: str) -> None:
        self.progress[name] = progress
        given = {key: value for key, value in asdict(progress).items() if value}
        self._visit(report={name: to_json(given).decode()}, **line)

    def advance(self, name: str, *, urgent: bool) -> None:
        progress = self.progress.get(name, Progress())
        not_yet = progress.state == "retrying" and (progress.until or 0) > self._now
        if not_yet or progress.state in ("delivered", "silent", "failed"):
            return
        try:
            progress = self._try(self.sender(name), progress, urgent)
        except UsageError as error:
            progress = replace(
                progress, state="failed", reason=storable(str(error), 400), until=None
            )
        in_line = progress.until is not None and not self._is_overdue(progress)
        self.report(name, progress, **{} if in_line else {"leave": name})

    def _try(self, sender: Sender, progress: Progress, urgent: bool) -> Progress:
        if not (parts := sender.parts()):
            return Progress("silent")
        if sender.is_public and not self._was_approved():
            again = f"`duly retry {self._run.id} --from draft` asks for approval"
            return Progress("failed", reason=f"the channel has become a public one. {again}")
        progress = replace(progress, state="sending", parts=len(parts), reason=None, until=None)
        if sender.channel.keeps_quiet and not urgent:
            first = self._is_overdue(progress) or self._visit(join=sender.name).get("first")
            if ends := self.quiet_ends(sender):
                return replace(progress, state="held", reason="quiet hours", until=ends)
            if not first:
                reason = "earlier messages go first"
                return replace(progress, reason=reason, until=self._now + _LOOK_AGAIN)
        progress.since = progress.since or self._now
        try:
            for index in range(progress.sent, len(parts)):
                self.report(sender.name, progress)
                progress.url = self._send(sender, parts, index, progress)
                progress.sent = index + 1
        except Refused as refusal:
            return self._after_refusal(sender, progress, refusal)
        except Pause as doubt:
            if "effect" not in doubt.report:
                raise
            part = f"part {progress.sent + 1} of " * (len(parts) > 1)
            why = f" ({progress.reason})" if progress.reason else ""
            reason = f"{part}the message to {sender.name} may or may not have arrived{why}"
            self.doubts.append(Pause(**doubt.report | {"reason": reason}))
            return replace(progress, state="unknown", reason=reason, since=None)
        self._ledger.notices.clear(f"channel:{sender.name}")
        return replace(progress, state="delivered")

    def _send(self, sender: Sender, parts: list[str], index: int, progress: Progress) -> str | None:
        named = to_json([self._run.key, sender.name, index, self._digest, sender.version])
        key = f"msg_{hashlib.sha256(named).hexdigest()[:32]}"
        # A receiver remembers keys only for so long.
        recent = self._now - (progress.since or self._now) <= sender.channel.retry_for
        once = partial(
            self._run.once,
            key,
            partial(sender.send, parts, index, key),
            idempotent=sender.is_idempotent and recent,
            not_sent=(Refused, UsageError),
        )
        try:
            return once()
        except Unsure as doubt:
            if sender.is_idempotent:
                raise Refused(str(doubt)) from None
            progress.reason = storable(str(doubt), 300)
            return once()  # it finds its own open intent, and so asks a person

    def _after_refusal(self, sender: Sender, progress: Progress, refusal: Refused) -> Progress:
        self._visit()  # for the time: the try may have been a long one
        why, limit = storable(str(refusal), 400), sender.channel.retry_for
        backoff = min(_FIRST_RETRY * 2.0 ** min(progress.tries, 20), _LONGEST_RETRY)
        since, until = progress.since or self._now, self._now + max(backoff, refusal.after)
        progress = replace(progress, tries=progress.tries + 1, reason=why)
        self._attempt.log.add("warning", f"Not sent to {sender.name}: {why}")
        if refusal.final:
            return replace(progress, state="failed")
        if until > since + limit:
            reason = f"{why}; its {in_words(limit)} of retries have run out"
            return replace(progress, state="failed", reason=reason)
        if self._is_overdue(progress):
            text = (
                f"messages to {sender.name} are not getting through, and are being retried: {why}"
            )
            self._ledger.notices.post(f"channel:{sender.name}", sender.name, text)
        return replace(progress, state="retrying", until=until)

    def _was_approved(self) -> bool:
        """Whether the `draft` step before this one took its branch. A URL can change meanwhile."""
        frame, _, indices = split_address(self._attempt.claim.address)
        first = self._attempt.graph.heads(self._attempt.position.up or 0)[0]
        address = ".".join([f"{frame}{first}", *indices])
        return "place" in self._ledger.history.fields(self._run.id, "step", [address])[address]

    def _is_overdue(self, progress: Progress) -> bool:
        return bool(progress.tries and progress.since and self._now - progress.since > _PATIENCE)

    def _visit(self, **request: Any) -> Record:
        attempt = self._attempt
        reply = self._ledger.outbox.visit(attempt.shift.desk.executor, attempt.claim, **request)
        self._now: float = reply["now"] / 1000
        self._awake: float = reply.get("awake", 0) / 1000
        return reply
