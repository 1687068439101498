"""What waits for a person: approvals, failures under review, doubts and alerts."""

import getpass
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from duly.errors import DulyError, InvalidValue, NotFound, UsageError
from duly.graph.contracts import dump
from duly.ledger import Ledger, notices
from duly.ledger.previews import Previews
from duly.ledger.work import split_address
from duly.operations.deployment import Deployment
from duly.operations.history import runs
from duly.operations.history.views import error_of, moment
from duly.secrets import redact

UNEDITED: Any = object()

_CHOICES = {
    "approval": ("go on", "cancel the run"),
    "rerun": ("run it again", "fail the run"),
    "effect": ("send it now", "go on without sending"),
    "review": ("retry the run", "leave it failed"),
    "restore": ("let it all go on", "go on holding"),
    "alert": ("dismiss it", "dismiss it"),
}


@dataclass
class Item:
    id: str
    kind: str
    run: str | None
    name: str
    address: str  # of the step that waits, or the key of a notice
    question: str
    draft: Any
    if_approved: str
    if_rejected: str
    created_at: datetime | None
    expires_at: datetime | None
    whole: bool = True  # whether `draft` is all of the draft


def items(ledger: Ledger) -> list[Item]:
    """Return the inbox, oldest first."""
    found = [_item(ledger, run, address) for run, address in ledger.history.inbox()]
    return [item for item in reversed(found) if item]


def page(ledger: Ledger, first: int, count: int) -> list[Item]:
    """Return part of the inbox, oldest first, with large drafts cut short."""
    entries = ledger.browser.inbox(first, count)
    return [item for entry in entries if (item := _item(ledger, *entry, Previews(ledger.link)))]


def find(ledger: Ledger, text: str) -> Item:
    """Return the item that has this id, or the one item of the run whose id starts so."""
    entries = list(ledger.history.inbox())
    named = [
        entry
        for entry in entries
        if text in (notices.item_id(*entry), entry[0].removeprefix("review:"))
    ]
    named = named or [entry for entry in entries if len(text) >= 4 and entry[0].startswith(text)]
    if len(named) > 1:
        raise UsageError(f"{text!r} fits {len(named)} items. Give an id from `duly inbox`.")
    if not named or not (item := _item(ledger, *named[0])):
        raise NotFound(f"Nothing in the inbox has the id {text!r}. It may have been answered.")
    return item


def check_edit(deployment: Deployment, item: Item, edit: Any) -> None:
    """Refuse an edit that the next step could not take, while the person is still there."""
    from duly.celery.canvas import contract_of

    ledger, (prefix, number, _) = deployment.engine.ledger, split_address(item.address)
    run = item.run or ""
    holder = (
        ledger.history.fields(run, "frame", [prefix])[prefix] if prefix else ledger.runs.get(run)
    )
    positions = ledger.graphs.load(holder["graph"]).positions
    node = None if (following := positions[number].next) is None else positions[following].node
    if node and not node.immutable and (contract := contract_of(node.step)):
        try:
            contract.load_one(contract.match(1, [], whole=False)[0], dump(edit, "The edit"))
        except InvalidValue as error:
            raise InvalidValue(
                f"{error}. An edit replaces the whole draft; nothing was approved."
            ) from None


def decide(
    ledger: Ledger,
    item: Item,
    *,
    approved: bool,
    by: str | None = None,
    note: str | None = None,
    edit: Any = UNEDITED,
) -> None:
    if edit is not UNEDITED and item.kind != "approval":
        raise UsageError(f"Item {item.id} has no draft to edit.")
    if item.kind == "restore" and not approved:
        return
    if item.kind in ("review", "alert", "restore"):
        if approved and item.kind == "review" and item.run:
            runs.retry(ledger, runs.find(ledger, item.run))
        ledger.notices.clear(item.address)
        return
    edited = None if edit is UNEDITED else dump(edit, "The edit")
    by = by or getpass.getuser()
    if not ledger.runs.decide(
        item.run or "", item.address, approved=approved, by=by, note=note, edit=edited
    ):
        raise DulyError(f"Item {item.id} has just been answered by someone else.")


def _notice(ledger: Ledger, key: str) -> Item | None:
    if not (notice := ledger.notices.get(key)):
        return None
    kind, run = notice["kind"], notice.get("run")
    error = run and error_of(ledger, run, (ledger.runs.find(run) or {}).get("error"))[0]
    text = redact(notice["text"]) + (f" ({error})" if error else "")
    since = moment(notice["at"])
    return Item(
        notices.item_id(key, notices.ADDRESS),
        kind,
        run,
        notice["name"],
        key,
        text,
        None,
        *_CHOICES[kind],
        since,
        None,
    )


def _item(ledger: Ledger, run: str, address: str, cut: Previews | None = None) -> Item | None:
    if address == notices.ADDRESS:
        return _notice(ledger, run)
    step = ledger.history.fields(run, "step", [address]).get(address, {})
    if step.get("wait") != "person":
        return None
    kind = step["asks"]
    value = step["input"] if kind == "approval" else None
    draft, whole = cut.read(run, value) if cut else (ledger.values.shown(run, value), True)
    return Item(
        notices.item_id(run, address),
        kind,
        run,
        ledger.runs.get(run)["name"],
        address,
        redact(step["reason"]),
        draft,
        *_CHOICES[kind],
        moment(step.get("started")),
        moment(step.get("due")),
        whole,
    )
