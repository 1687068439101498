"""What a person can do about an inbox item from a message, by a button or on a link's page."""

from dataclasses import dataclass

from duly.chat.bots import digest
from duly.delivery.extensions import ItemRef
from duly.ledger import Ledger, notices
from duly.operations import inbox, runs
from duly.operations.deployment import HasEngine

APPROVE, REJECT, RETRY, DISMISS = "Approve", "Reject", "Retry", "Dismiss"
DONE = {APPROVE: "Approved", REJECT: "Rejected", RETRY: "Retried", DISMISS: "Dismissed"}


@dataclass
class Choices:
    item: inbox.Item
    actions: dict[str, str]  # with what each does
    stamp: str  # it changes whenever an action would do something else than it would have

    def done(self, action: str, *, edited: bool = False) -> str:
        """Say what an action has done."""
        if self.item.kind == "alert":
            return f"{DONE[action]}."
        return f"{DONE[action]}{' with your edit' * edited}: {self.actions[action]}."


def current(
    ledger: Ledger, about: ItemRef, run: str | None = None, *, previews: bool = False
) -> Choices | None:
    """Return None once the item has left the inbox, even if another has taken its id.

    `run` is one that has been retried from the message. If it fails again, that is the same item.
    """
    if not (item := inbox.at(ledger, (about.run, about.address), previews=previews)):
        return None
    is_same = item.version.partition("-")[0] == about.version.partition("-")[0]
    if not is_same and not (run and item.run == run and about.address == notices.ADDRESS):
        return None
    if item.kind not in ("alert", "review"):
        actions = {APPROVE: item.if_approved}
        actions |= {} if item.kind == "restore" else {REJECT: item.if_rejected}
        return Choices(item, actions, digest(item.version))
    failed = ledger.runs.find(item.run) if item.run else None
    actions = {DISMISS: item.if_rejected}
    if failed and failed["state"] == "failed":
        actions = {RETRY: item.if_approved if item.kind == "review" else "retry the run"} | actions
    return Choices(
        item, actions, digest(item.version, item.run, failed and failed.get("generation"))
    )


def act(
    deployment: HasEngine, item: inbox.Item, action: str, edit: object = inbox.UNEDITED
) -> None:
    if action == RETRY and item.kind == "alert":  # which stays in the inbox until the job works
        runs.retry(deployment, runs.find(deployment.ledger, item.run or ""))
    else:
        inbox.decide(deployment, item, approved=action in (APPROVE, RETRY), edit=edit)


def outcome(ledger: Ledger, about: ItemRef) -> str:
    """Say what has become of an item that is no longer in the inbox."""
    if about.address == notices.ADDRESS:
        return "This is no longer in the inbox."
    step = ledger.history.step(about.run, about.address)
    if str(step.get("generation", 0)) != about.version.partition(".")[0]:
        return "The run has been retried since, so this is out of date."
    if decided := inbox.decided_by(ledger, about.run, about.address):
        return decided
    reason = (run := ledger.runs.find(about.run)) and run.get("reason")
    return f"Nobody answered: {reason}." if reason else "This no longer waits for an answer."
