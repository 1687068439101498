"""What waits for a person."""

from starlette.responses import Response

from duly.errors import UsageError
from duly.graph.contracts import dump
from duly.operations import inbox
from duly.web.dashboard import PageRequest, forms
from duly.web.dashboard.rendering import value_text

_PAGE = 20


def show(request: PageRequest) -> Response:
    first = request.number("from")
    items = inbox.page(request.ledger, first, _PAGE)
    if first and not items:
        return request.redirect("/inbox")
    return request.page(
        "inbox", items=[(x, f"{x.id}-{x.version}") for x in items], first=first, size=_PAGE
    )


def act(request: PageRequest) -> Response:
    form = request.form
    if form.get("do") not in ("approve", "reject"):
        raise UsageError("An item can be approved or rejected.")
    item_id, _, version = form.get("item", "").partition("-")
    item = inbox.find(request.ledger, item_id, version or "?")
    approved = form["do"] == "approve"
    edit = typed_edit(item, form["draft"]) if approved and "draft" in form else inbox.UNEDITED
    if edit is not inbox.UNEDITED:
        inbox.check_edit(request.deployment, item, edit)
    note = form.get("note") or None
    inbox.decide(request.ledger, item, approved=approved, by=request.person, note=note, edit=edit)
    flash = f"Approved{' with your edit' * (edit is not inbox.UNEDITED)}: {item.if_approved}."
    flash = flash if approved else f"Rejected: {item.if_rejected}."
    return request.redirect(request.here(), "Dismissed." if item.kind == "alert" else flash)


def typed_edit(item: inbox.Item, typed: str) -> object:
    """Return the edited draft, or UNEDITED if the form came back as it was shown."""
    text = forms.lines(typed)
    if text == forms.lines(value_text(item.draft)).replace("\0", "\ufffd"):  # HTML replaces NUL
        return inbox.UNEDITED
    if isinstance(item.draft, str):
        return text
    edit = forms.as_json(text, "The draft")
    return inbox.UNEDITED if dump(edit, "The edit") == dump(item.draft, "The draft") else edit
