"""Sends one message to each of its channels, with their quiet hours, order and retries."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Unpack

from pydantic_core import from_json, to_json

from duly.celery.app import current_engine
from duly.config.durations import in_words
from duly.delivery.extensions import (
    Channel,
    ItemRef,
    MaybeSent,
    Message,
    NotSent,
    Sender,
    item_senders,
)
from duly.delivery.outbox import ALERT, Outbox, OutboxChange, OutboxReply
from duly.delivery.settings import DeliverySettings
from duly.errors import InvalidValue, UsageError
from duly.graph.differences import differences
from duly.graph.retries import RetryPolicy
from duly.jobs.reports import as_text
from duly.jobs.run_info import used_a_model
from duly.ledger.records import split_address
from duly.secrets import redact_value, storable
from duly.worker.attempt import EndAttempt
from duly.worker.context import current_attempt, current_run

_RETRIES = RetryPolicy(first_delay=2, max_delay=600)
_ALERT_AFTER = 900  # seconds of failure
# A waiting message is woken when its turn comes, except when the one ahead of it is cancelled.
_RECHECK_SECONDS = 300
_DIGEST_PARTS = 10  # a longer digest leaves its last messages to the next


@dataclass
class Progress:
    """One channel's state. It is stored as JSON under these names."""

    state: str = "sending"
    parts: int = 0
    sent: int = 0
    tries: int = 0
    reason: str | None = None
    until: float | None = None  # when to try next
    url: str | None = None
    cut: str = ""  # the sender's `split_rule` for the parts that `sent` counts
    since: float | None = None  # when `retry_for` began to count
    failing: float | None = None  # when the current part first failed
    alerted: bool = False
    held: bool = False  # quiet hours have held it, and it may go in a digest
    digest: list[str] | None = None  # the entries whose messages it sends with its own


class Delivery:
    def __init__(self, value: object) -> None:
        self._attempt, self._run = current_attempt(), current_run()
        self._ledger = self._attempt.context.ledger
        self.settings = current_engine().config.settings.of(DeliverySettings)
        # Part of each idempotency key, so that a retried run sends again if its output changed.
        self._digest = hashlib.sha256(to_json(value)).hexdigest()
        # For an alert about an inbox question: the run and address of the step that asks it.
        self._question: list[str] | None = None
        self._items: tuple[ItemRef, ...] = ()
        if self._run.name == ALERT and isinstance(value, dict):
            self._items = tuple(ItemRef(*x) for x in value.get("items", ()))
            value, self._question = value["text"], value.get("question")
        self._value = value
        self._from_model = used_a_model(self._ledger, self._ledger.runs.get(self._run.id))
        found = self._sync()
        self.is_dry_run = bool(found.get("trial"))
        self.progress = {k: Progress(**from_json(x)) for k, x in found.get("progress", {}).items()}
        self.unknown_outcomes: list[EndAttempt] = []  # each puts a question in the inbox

    def sender(self, name: str) -> Sender:
        channel = self.settings.channel(name)
        return self.sender_of(name, self.message(channel))

    def sender_of(self, name: str, message: Message) -> Sender:
        channel = self.settings.channel(name)
        for sender_for in item_senders.items if message.items else ():
            if sender := sender_for(name, channel, message):
                return sender
        return channel.sender(name, message)

    def message(self, channel: Channel) -> Message:
        """A program gets the data as it is, but for the workspace's own secrets."""
        run, for_people = self._run, not channel.for_programs
        value = redact_value(self._value, urls=for_people)
        for change in () if for_people else differences(self._value, value):
            if not isinstance(change.sent, str):  # a program would misread a new key or type
                raise InvalidValue(
                    f"output{change.path} has a secret as a key or a number, so it cannot be sent "
                    "as it is. Leave it out, or if it is no secret, name its variable in "
                    "DULY_NOT_SECRET."
                )
        text = as_text(value)
        return Message(run.name, run.id, run.slot, value, text, self._from_model, self._items)

    def quiet_ends(self, sender: Sender) -> float | None:
        quiet = self.settings.quiet
        if not quiet or not sender.channel.quiet or self._awake_until > self._now:
            return None
        end = quiet.ends(self._now, self.settings.tz)
        return end.timestamp() if end else None

    def report(self, name: str, progress: Progress, leave: str | None = None) -> None:
        """Store a channel's progress. With `leave`, also leave that outbox."""
        self.progress[name] = progress
        given = {key: value for key, value in asdict(progress).items() if value}
        report = {name: to_json(given).decode()}
        change: OutboxChange = {"report": report, "leave": leave} if leave else {"report": report}
        # If the digest has failed for good, its other messages try by themselves.
        if leave and progress.digest and progress.state != "failed":
            change["digested"] = progress.digest
        self._sync(**change)

    def advance(self, name: str, *, urgent: bool, approve: bool) -> None:
        """Send what can be sent to one channel now, and store how far that got."""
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
        self.report(name, progress, None if progress.until else self._outbox(name))

    def _outbox(self, name: str) -> str:
        """Alerts have their own, or one about a stuck message would wait behind that message."""
        return f"{name} {ALERT}" if self._run.name == ALERT else name

    def _try(self, sender: Sender, progress: Progress, urgent: bool, approve: bool) -> Progress:
        if not (parts := sender.parts()) or (not progress.sent and self._is_answered()):
            return Progress("silent")
        if (approve or sender.is_public) and not self._was_approved():
            again = f"`duly retry {self._run.id} --from draft` asks for it"
            return Progress("failed", reason=f"it has come to need approval. {again}")
        progress = replace(progress, state="sending", parts=len(parts), reason=None, until=None)
        first = True
        if sender.channel.quiet and not urgent:
            place = self._sync(join=self._outbox(sender.name), gather=progress.held)
            if place.get("in_digest"):
                return replace(progress, state="delivered", sent=len(parts), reason="in a digest")
            if ends := self.quiet_ends(sender):
                # A question must be able to go alone, or not at all.
                alone = self._question or (self._items and sender.channel.has_buttons)
                held = sender.channel.digest and not alone
                held &= progress.held or progress.since is None  # it has not begun to be sent
                return replace(progress, state="held", reason="quiet hours", until=ends, held=held)
            first = place.get("first", False)
            if (
                first and progress.held
            ):  # this is stored before any part goes, so every try is the same
                progress.held, progress.digest = False, self._fitting(sender, list(place["held"]))
        if progress.digest:
            parts = (sender := self._digest_sender(sender, progress.digest)).parts()
            progress.parts = len(parts)
        if (cut := sender.split_rule if len(parts) > 1 else "") != progress.cut:
            progress.cut, progress.sent = cut, 0
        # `retry_for` counts while it waits too, or a dead channel would drop only one message a day.
        progress.since = progress.since or self._now
        if not first:
            return replace(
                progress, reason="earlier messages go first", until=self._now + _RECHECK_SECONDS
            )
        try:
            for index in range(progress.sent, len(parts)):
                self.report(sender.name, progress)
                progress.url = self._send(sender, parts, index, progress)
                progress.sent = index + 1
                if progress.sent < len(parts):
                    progress.tries, progress.failing = 0, None
        except NotSent as refusal:
            return self._retry_or_fail(sender, progress, refusal)
        except EndAttempt as ending:
            if "effect" not in ending.outcome:
                raise
            part = f"part {progress.sent + 1} of " * (len(parts) > 1)
            why = f" ({progress.reason})" if progress.reason else ""
            reason = f"{part}the message to {sender.name} may or may not have arrived{why}"
            ending.outcome["reason"] = reason
            self.unknown_outcomes.append(ending)
            return replace(progress, state="unknown", reason=reason, since=None, failing=None)
        # An alert that gets through may be about a message that is still stuck on this channel.
        if progress.alerted or self._run.name != ALERT:
            self._ledger.notices.clear(f"channel:{sender.name}")
        return replace(progress, state="delivered")

    def _fitting(self, sender: Sender, entries: list[str]) -> list[str]:
        """Return the first of the held messages, as many as make a digest of a few parts."""
        while entries:
            with suppress(UsageError):  # it would have too many parts to be sent at all
                if len(self._digest_sender(sender, entries).parts()) <= _DIGEST_PARTS:
                    break
            entries = entries[: len(entries) // 2]
        return entries

    def _digest_sender(self, sender: Sender, entries: list[str]) -> Sender:
        own, ledger = sender.message, self._ledger
        sections = [(own.name, own.text)]
        for address, _, run in (entry.partition(" ") for entry in entries):
            value = ledger.values.shown(run, ledger.history.step(run, address)["input"])
            if own.name == ALERT and isinstance(value, dict):
                value = value["text"]
            sections.append((ledger.runs.get(run)["name"], as_text(redact_value(value, urls=True))))
        text = "\n\n".join(
            text.strip() if name == ALERT else f"{name}:\n{text.strip()}" for name, text in sections
        )
        name = own.name if own.name == ALERT else f"{len(sections)} messages"
        return self.sender_of(
            sender.name, replace(own, name=name, value=text, text=text, from_model=False)
        )

    def _send(self, sender: Sender, parts: list[str], index: int, progress: Progress) -> str | None:
        whole = [self._run.key, sender.name, self._digest, sender.version]
        named = to_json([*whole, progress.cut, index, *(progress.digest or ())])
        key = f"msg_{hashlib.sha256(named).hexdigest()[:32]}"
        # An idempotent receiver is trusted to remember a key only for `retry_for`.
        recent = self._now - (progress.since or self._now) <= sender.channel.retry_for
        # An alert that comes twice does less harm than one that waits, unseen, for a decision.
        repeatable = sender.channel.is_idempotent or self._run.name == ALERT
        once = partial(
            self._run.once,
            key,
            partial(sender.send, parts, index, key),
            idempotent=repeatable and recent,
            not_sent=(NotSent, UsageError),
        )
        try:
            return once()
        except MaybeSent as error:
            if repeatable:
                raise NotSent(str(error), retry_after=error.retry_after) from None
            progress.reason = storable(str(error), 300)
            return once()  # sends nothing: it finds the first call unfinished, and asks a person

    def _retry_or_fail(self, sender: Sender, progress: Progress, refusal: NotSent) -> Progress:
        self._sync()  # refreshes the clock, since the try may have taken long
        why, limit = storable(str(refusal), 400), sender.channel.retry_for
        since = progress.since or self._now
        until = self._now + _RETRIES.delay(progress.tries, refusal.retry_after)
        progress = replace(progress, tries=progress.tries + 1, reason=why)
        self._attempt.log.add("warning", f"Not sent to {sender.name}: {why}")
        if refusal.final:
            return replace(progress, state="failed")
        if until > since + limit:
            reason = f"{why}; its {in_words(limit)} of retries have run out"
            return replace(progress, state="failed", reason=reason)
        progress.failing = progress.failing or self._now
        if self._now - progress.failing > _ALERT_AFTER and not progress.alerted:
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
        step = self._ledger.history.step(run, address)
        return step.get("wait") != "person"

    def _was_approved(self) -> bool:
        """Whether the `draft` step asked for approval. A channel may have become public since."""
        frame, _, indices = split_address(self._attempt.claim.address)
        first = self._attempt.graph.heads(self._attempt.position.up or 0)[0]
        address = ".".join([f"{frame}{first}", *indices])
        return "chosen" in self._ledger.history.step(self._run.id, address)

    def _sync(self, **change: Unpack[OutboxChange]) -> OutboxReply:
        """Update the outbox in the ledger, and read the ledger's clock."""
        attempt = self._attempt
        outbox = Outbox(self._ledger.connection)
        reply = outbox.update(attempt.context.client.executor, attempt.claim, **change)
        self._now: float = reply["now"] / 1000
        self._awake_until: float = reply.get("awake", 0) / 1000
        return reply
