"""What waits for a person."""

from starlette.responses import Response

from duly.errors import UsageError
from duly.graph.contracts import dump
from duly.operations import inbox
from duly.web.dashboard import PageRequest, forms
from duly.web.dashboard.rendering import value_text

_PAGE = 20


def show(request: PageRequest) -> Response:
    sections = {}
    for name, entries in inbox.sections(request.ledger).items():
        # The last page may just have been answered.
        first = min(request.number(name), max(0, len(entries) - 1) // _PAGE * _PAGE)
        items = inbox.previews_of(request.ledger, entries[first : first + _PAGE])
        sections[name] = {"listed": items, "paging": (first, _PAGE, len(entries), name)}
    return request.page("inbox", sections=sections)


def act(request: PageRequest) -> Response:
    form = request.form
    if form.get("do") not in ("approve", "reject"):
        raise UsageError("An item can be approved or rejected.")
    item_id, _, version = form.get("item", "").partition("-")
    item = inbox.find(request.ledger, item_id, version or "?")
    approved = form["do"] == "approve"
    # After Back, a browser puts what was typed into whichever field has the same name.
    draft, note = (form.get(f"{name}.{form['item']}") for name in ("draft", "note"))
    edit = typed_edit(item, draft) if approved and draft is not None else inbox.UNEDITED
    inbox.decide(
        request.deployment,
        item,
        approved=approved,
        by=request.person,
        note=note or None,
        edit=edit,
    )
    flash = f"Approved{' with your edit' * (edit is not inbox.UNEDITED)}: {item.if_approved}."
    flash = flash if approved else f"Rejected: {item.if_rejected}."
    return request.redirect(request.here(), "Dismissed." if item.kind == "alert" else flash)


def typed_edit(item: inbox.Item, typed: str) -> object:
    """Return the edited draft, or UNEDITED if the form came back as it was shown."""
    text = forms.lines(typed)
    if text == forms.lines(value_text(item.draft)).replace("\0", "\ufffd"):  # HTML replaces NUL
        return inbox.UNEDITED
    if not text.strip():
        raise UsageError("The draft is empty. Write one, or reject it. Nothing was done.")
    if isinstance(item.draft, str):
        return text
    edit = forms.as_json(text, "The draft")
    return inbox.UNEDITED if dump(edit, "The edit") == dump(item.draft, "The draft") else edit
