"""Takes one message as far as it can go now, on each of its channels."""

import hashlib
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from kombu.utils.imports import symbol_by_name
from pydantic_core import from_json, to_json

from duly.agents.rules import current_rules
from duly.delivery.sender import Message, Refused, Sender, Unsure
from duly.errors import InvalidValue, UsageError
from duly.graph.differences import differences
from duly.ledger import Record
from duly.ledger.outbox import ALERT
from duly.ledger.work import split_address
from duly.policies.channels import Channel
from duly.policies.durations import in_words
from duly.runtime.attempt import Pause
from duly.runtime.context import current_attempt, current_run
from duly.secrets import redact_value, storable
from duly.stages.reports import as_text
from duly.stages.run_info import used_a_model

_SENDERS = {  # imported on use: Apprise alone takes a quarter of a second
    "url": "duly.delivery.services:Service",
    "webhook": "duly.delivery.webhooks:Webhook",
    "command": "duly.delivery.commands:Command",
    "pull_request": "duly.delivery.pull_requests:PullRequest",
}
_FIRST_RETRY, _LONGEST_RETRY = 2, 600
_PATIENCE = 900  # seconds of failure after which it alerts
_LOOK_AGAIN = 300  # in line it is woken, unless the message ahead of it was cancelled


@dataclass
class Progress:
    state: str = "sending"
    parts: int = 0
    sent: int = 0
    tries: int = 0
    reason: str | None = None
    until: float | None = None
    url: str | None = None
    cut: str = ""  # of the parts that `sent` counts
    since: float | None = None  # when it was first free to go
    failing: float | None = None  # when the part in hand was first refused
    alerted: bool = False


class Delivery:
    def __init__(self, value: Any) -> None:
        self._attempt, self._run = current_attempt(), current_run()
        self._ledger, self.settings = self._attempt.context.ledger, current_rules().settings
        # Part of each key, so that work which a person has run anew is a message of its own.
        self._digest = hashlib.sha256(to_json(value)).hexdigest()
        self._question: list[str] | None = None  # the run and address of the step that asks
        if self._run.name == ALERT and isinstance(value, dict):
            value, self._question = value["text"], value["question"]
        self._value = value
        self._from_model = used_a_model(self._ledger, self._ledger.runs.get(self._run.id))
        found = self._visit()
        self.is_trial = bool(found.get("trial"))
        self.progress = {k: Progress(**from_json(x)) for k, x in found.get("progress", {}).items()}
        self.doubts: list[Pause] = []

    def sender(self, name: str) -> Sender:
        channel = self.settings.channel(name)
        sender: Sender = symbol_by_name(_SENDERS[channel.kind])(
            name, channel, self.message(channel)
        )
        return sender

    def message(self, channel: Channel) -> Message:
        """A program gets the data as it is, but for the workspace's own secrets."""
        run, for_people = self._run, channel.kind not in ("webhook", "command")
        value = redact_value(self._value, urls=for_people)
        for change in () if for_people else differences(self._value, value):
            if not isinstance(change.sent, str):  # a program would misread a new key or type
                raise InvalidValue(
                    f"output{change.path} has a secret as a key or a number, so it cannot be sent "
                    "as it is. Leave it out, or if it is no secret, name its variable in "
                    "DULY_NOT_SECRET."
                )
        return Message(run.name, run.id, run.slot, value, as_text(value), self._from_model)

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

    def advance(self, name: str, *, urgent: bool, approve: bool) -> None:
        progress = self.progress.get(name, Progress())
        not_yet = progress.state == "retrying" and (progress.until or 0) > self._now
        if not_yet or progress.state in ("delivered", "silent", "failed"):
            return
        try:
            progress = self._try(self.sender(name), progress, urgent, approve)
        except UsageError as error:
            progress = replace(
                progress, state="failed", reason=storable(str(error), 400), until=None
            )
        self.report(name, progress, **{} if progress.until else {"leave": self._line(name)})

    def _line(self, name: str) -> str:
        """Alerts have a line of their own, so that one can tell of a message that is stuck."""
        return f"{name} {ALERT}" if self._run.name == ALERT else name

    def _try(self, sender: Sender, progress: Progress, urgent: bool, approve: bool) -> Progress:
        if not (parts := sender.parts()) or (not progress.sent and self._is_answered()):
            return Progress("silent")
        if (approve or sender.is_public) and not self._was_approved():
            again = f"`duly retry {self._run.id} --from draft` asks for it"
            return Progress("failed", reason=f"it has come to need approval. {again}")
        progress = replace(progress, state="sending", parts=len(parts), reason=None, until=None)
        if (cut := sender.cut if len(parts) > 1 else "") != progress.cut:
            progress.cut, progress.sent = cut, 0
        first = True
        if sender.channel.keeps_quiet and not urgent:
            first = self._visit(join=self._line(sender.name)).get("first", False)
            if ends := self.quiet_ends(sender):
                return replace(progress, state="held", reason="quiet hours", until=ends)
        # Its time runs in line too, or a dead channel's line would grow by all but one a day.
        progress.since = progress.since or self._now
        if not first:
            return replace(
                progress, reason="earlier messages go first", until=self._now + _LOOK_AGAIN
            )
        try:
            for index in range(progress.sent, len(parts)):
                self.report(sender.name, progress)
                progress.url = self._send(sender, parts, index, progress)
                progress.sent = index + 1
                if progress.sent < len(parts):
                    progress.tries, progress.failing = 0, None
        except Refused as refusal:
            return self._after_refusal(sender, progress, refusal)
        except Pause as doubt:
            if "effect" not in doubt.report:
                raise
            part = f"part {progress.sent + 1} of " * (len(parts) > 1)
            why = f" ({progress.reason})" if progress.reason else ""
            reason = f"{part}the message to {sender.name} may or may not have arrived{why}"
            self.doubts.append(Pause(**doubt.report | {"reason": reason}))
            return replace(progress, state="unknown", reason=reason, since=None, failing=None)
        if progress.alerted or self._run.name != ALERT:  # which may be about a stuck message
            self._ledger.notices.clear(f"channel:{sender.name}")
        return replace(progress, state="delivered")

    def _send(self, sender: Sender, parts: list[str], index: int, progress: Progress) -> str | None:
        whole = [self._run.key, sender.name, self._digest, sender.version]
        named = to_json([*whole, progress.cut, index])
        key = f"msg_{hashlib.sha256(named).hexdigest()[:32]}"
        # A receiver remembers keys only for so long.
        recent = self._now - (progress.since or self._now) <= sender.channel.retry_for
        # An alert that comes twice does less harm than one that waits, unseen, for a decision.
        repeatable = sender.is_idempotent or self._run.name == ALERT
        once = partial(
            self._run.once,
            key,
            partial(sender.send, parts, index, key),
            idempotent=repeatable and recent,
            not_sent=(Refused, UsageError),
        )
        try:
            return once()
        except Unsure as doubt:
            if repeatable:
                raise Refused(str(doubt), after=doubt.after) from None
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
        progress.failing = progress.failing or self._now
        if self._now - progress.failing > _PATIENCE and not progress.alerted:
            text = (
                f"messages to {sender.name} are not getting through, and are being retried: {why}. "
                f"If this one is at fault, `duly cancel {self._run.id}` drops it."
            )
            self._ledger.notices.post(f"channel:{sender.name}", sender.name, text)
            progress.alerted = True
        return replace(progress, state="retrying", until=until)

    def _is_answered(self) -> bool:
        if not self._question:
            return False
        run, address = self._question
        step = self._ledger.history.fields(run, "step", [address]).get(address, {})
        return step.get("wait") != "person"

    def _was_approved(self) -> bool:
        """Whether the `draft` step before this one took its branch. A URL can change meanwhile."""
        frame, _, indices = split_address(self._attempt.claim.address)
        first = self._attempt.graph.heads(self._attempt.position.up or 0)[0]
        address = ".".join([f"{frame}{first}", *indices])
        return "place" in self._ledger.history.fields(self._run.id, "step", [address])[address]

    def _visit(self, **request: Any) -> Record:
        attempt = self._attempt
        reply = self._ledger.outbox.visit(attempt.context.client.executor, attempt.claim, **request)
        self._now: float = reply["now"] / 1000
        self._awake: float = reply.get("awake", 0) / 1000
        return reply
