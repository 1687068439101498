"""Reading and answering the inbox. An agent can only read it."""

from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from duly.api.caller import Caller
from duly.api.operation import OFFSET, Cursor, Limit, Page, operation, read_cursor, write_cursor
from duly.errors import NotFound, UsageError, blaming
from duly.operations import inbox

Id = Annotated[str, Field(max_length=100, description="An item's id.")]
Note = Annotated[str | None, Field(max_length=10_000, description="Recorded with the decision.")]
Version = Annotated[
    str | None,
    Field(max_length=60, description="The item's. If it has changed since, nothing is done."),
]


@operation("GET", "/inbox", "read")
def list_inbox(caller: Caller, limit: Limit = 20, cursor: Cursor = None) -> Page[inbox.Item]:
    """List what waits for a person: approvals, failures under review, and alerts.

    If an item's `whole` is false, its draft has been cut short.
    """
    first = read_cursor(OFFSET, cursor) if cursor else 0
    if caller.grant.flows:
        own = (x for x in inbox.items(caller.ledger) if caller.grant.sees(x.name))
        items = list(islice(own, first, first + limit + 1))
    else:
        items = inbox.page(caller.ledger, first, limit + 1)
    return Page(items[:limit], write_cursor(first + limit) if items[limit:] else None)


@operation("GET", "/inbox/{item}", "read", agents=None)
def get_item(caller: Caller, item: Id) -> inbox.Item:
    """Read one item, with its whole draft."""
    return _find(caller, item, None)


@operation("POST", "/inbox/{item}/approve", "manage", agents=None)
def approve(
    caller: Caller,
    item: Id,
    edit: Annotated[Any, Field(description="The draft to go on with, unless it is null.")] = None,
    note: Note = None,
    version: Version = None,
) -> inbox.Item:
    """Say yes to an item. Its `if_approved` says what that does."""
    found = _find(caller, item, version)
    with blaming("edit"):
        draft = inbox.UNEDITED if edit is None else edit
        inbox.decide(caller.deployment, found, approved=True, note=note, edit=draft)
    return found


@operation("POST", "/inbox/{item}/reject", "manage", agents=None)
def reject(caller: Caller, item: Id, note: Note = None, version: Version = None) -> inbox.Item:
    """Say no to an item. Its `if_rejected` says what that does."""
    found = _find(caller, item, version)
    inbox.decide(caller.deployment, found, approved=False, note=note)
    return found


def _find(caller: Caller, item: str, version: str | None) -> inbox.Item:
    missing = NotFound(f"Nothing in the inbox has the id {item!r}. It may have been answered.")
    with blaming("item"):
        try:
            found = inbox.find(caller.ledger, item)
        except UsageError:
            raise missing from None
        if item not in (found.id, found.run) or not caller.grant.sees(found.name):
            raise missing
    return inbox.find(caller.ledger, found.id, version) if version else found
