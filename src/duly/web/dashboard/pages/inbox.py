"""What waits for a person."""

from typing import Any

from starlette.responses import Response

from duly.errors import DulyError, UsageError
from duly.graph.contracts import dump
from duly.operations import inbox
from duly.web.dashboard import forms
from duly.web.dashboard.rendering import value_text
from duly.web.dashboard.visits import Visit

_PAGE = 20


def show(visit: Visit) -> Response:
    first = visit.number("from")
    items = inbox.page(visit.ledger, first, _PAGE)
    if first and not items:
        return visit.redirect("/inbox")
    return visit.page("inbox", items=[(x, _version(x)) for x in items], first=first, size=_PAGE)


def _version(item: inbox.Item) -> str:
    """A retried run asks again under the same id, and perhaps of another draft."""
    return f"{item.id}-{item.created_at.timestamp() if item.created_at else 0:.3f}"


def act(visit: Visit) -> Response:
    form = visit.form
    if form.get("do") not in ("approve", "reject"):
        raise UsageError("An item can be approved or rejected.")
    item = inbox.find(visit.ledger, form.get("item", "").partition("-")[0])
    if _version(item) != form.get("item"):
        raise DulyError("This item has changed since it was shown. Read it again.")
    approved = form["do"] == "approve"
    edit = _edit(item, form["draft"]) if approved and "draft" in form else inbox.UNEDITED
    if edit is not inbox.UNEDITED:
        inbox.check_edit(visit.deployment, item, edit)
    note = form.get("note") or None
    inbox.decide(visit.ledger, item, approved=approved, by=visit.person, note=note, edit=edit)
    said = f"Approved{' with your edit' * (edit is not inbox.UNEDITED)}: {item.if_approved}."
    said = said if approved else f"Rejected: {item.if_rejected}."
    return visit.redirect(visit.here(), "Dismissed." if item.kind == "alert" else said)


def _edit(item: inbox.Item, typed: str) -> Any:
    text = forms.lines(typed)
    if text == forms.lines(value_text(item.draft)).replace("\0", "\ufffd"):  # as HTML has it
        return inbox.UNEDITED
    if isinstance(item.draft, str):
        return text
    edit = forms.as_json(text, "The draft")
    return inbox.UNEDITED if dump(edit, "The edit") == dump(item.draft, "The draft") else edit
