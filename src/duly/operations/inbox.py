"""What waits for a person: approvals, failures under review, unknown outcomes and alerts."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

from duly import extras
from duly.errors import InvalidValue, NotFound, Stale, UsageError
from duly.graph.contracts import dump
from duly.graph.nodes import Position
from duly.ledger import Ledger, notices
from duly.ledger.previews import Previews
from duly.ledger.records import split_address
from duly.operations import audit, runs
from duly.operations.deployment import HasEngine
from duly.operations.formatting import adds_to
from duly.operations.views import RUN_EXTENSIONS, error_of, moment
from duly.secrets import redact

UNEDITED = object()
Entry = tuple[str, str]  # a run and a step's address, or a notice's key and notices.ADDRESS
_MOST_COMPARED = 2000  # of the oldest entries, in looking for repeats
_MOST_LISTED = 20_000
Section = Literal["questions", "failures", "alerts"]
_SECTIONS: dict[str, Section] = {"review": "failures", "alert": "alerts"}

# For each kind of item: what approving it does, and what rejecting it does.
_CHOICES = {
    "approval": ("go on", "cancel the run"),
    "rerun": ("run it again", "fail the run"),
    "effect": ("send it now", "treat it as sent"),
    "mismatch": ("replay it, with the code as it is now", "fail the run"),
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
    # The id stays when a run asks again, as after a retry, but this changes. See `find`.
    version: str
    whole: bool = True  # False if `draft` was cut short
    count: int = 1  # how many failures it stands for
    # The run and address of each later step that asks the same, and gets the same answer.
    repeats: list[Entry] = field(default_factory=list)

    @property
    def takes_edit(self) -> bool:
        """A run of duly's own, such as an agent's proposal, can only be approved as it stands."""
        return self.draft is not None and not self.name.startswith("duly.")


def items(ledger: Ledger) -> list[Item]:
    """Return the inbox, oldest first."""
    return _items(ledger, list(ledger.history.inbox())[::-1])


def sections(ledger: Ledger) -> dict[Section, list[Entry]]:
    """Return the inbox's entries, oldest first. Alerts and failures are apart, and hide no question."""
    later = {entry for rest in repeats(ledger).values() for entry in rest}
    kinds = ledger.notices.kinds()
    found: dict[Section, list[Entry]] = {"questions": [], "failures": [], "alerts": []}
    for entry in ledger.history.inbox_page(0, _MOST_LISTED):
        kind = kinds.get(entry[0], "") if entry[1] == notices.ADDRESS else ""
        if entry not in later:
            found[_SECTIONS.get(kind, "questions")].append(entry)
    return found


def previews_of(ledger: Ledger, entries: list[Entry]) -> list[Item]:
    """Return some items, with large drafts cut short."""
    return _items(ledger, entries, previews=True)


def page(ledger: Ledger, first: int, count: int) -> list[Item]:
    """Return part of the inbox, questions first, with large drafts cut short."""
    entries = chain.from_iterable(sections(ledger).values())
    return previews_of(ledger, list(islice(entries, first, first + count)))


def repeats(ledger: Ledger) -> dict[Entry, list[Entry]]:
    """Return the first step to ask about each failure, and the later ones of its name that do."""
    entries = [x for x in ledger.history.inbox_page(0, _MOST_COMPARED) if x[1] != notices.ADDRESS]
    steps = dict(zip(entries, ledger.history.open_steps(entries), strict=True))
    failures = {entry: x for entry, x in steps.items() if x.get("asks") in ("rerun", "effect")}
    names = {x["id"]: x["name"] for x in ledger.history.records([run for run, _ in failures])}
    alike: dict[object, list[Entry]] = {}
    for entry, step in failures.items():
        alike.setdefault((names.get(entry[0]), step["asks"], step.get("reason")), []).append(entry)
    return {first: rest for first, *rest in alike.values() if rest}


def find(ledger: Ledger, text: str, version: str | None = None) -> Item:
    """Return the item that has this id, or the only item of the run with this id prefix.

    With the `version` that a person was shown, it raises Stale unless the item still asks the same.
    The item then stands only for the failures that they saw, and not for later ones.
    """
    entries = list(ledger.history.inbox())
    named = [entry for entry in entries if text in (notices.item_id(*entry), entry[0])]
    named = named or [
        (key, address)
        for key, address in entries
        if key.startswith("review:")
        and text in (key[len("review:") :], *ledger.notices.failures(key))
    ]
    named = named or [entry for entry in entries if len(text) >= 4 and entry[0].startswith(text)]
    if len(named) > 1:
        raise UsageError(f"{text!r} fits {len(named)} items. Give an id from `duly inbox`.")
    if not named or not (item := _item(ledger, *named[0])):
        if version:
            raise Stale("This has been answered already, or has expired. Nothing was done.")
        raise NotFound(f"Nothing in the inbox has the id {text!r}. It may have been answered.")
    later = repeats(ledger).get(named[0], [])
    if not version:
        return _with_repeats(item, later)
    question, _, extent = version.partition("-")
    if question != item.version.partition("-")[0] or not extent.isdecimal():
        raise Stale("This has changed since it was shown, so nothing was done. Read it again.")
    item = _with_repeats(item, later[: int(extent)])
    item.version = version
    return item


def at(ledger: Ledger, entry: Entry, *, previews: bool = False) -> Item | None:
    """Return the item of one entry, if it is still in the inbox, without reading all the others."""
    item = _item(ledger, *entry, Previews(ledger.connection, ledger.store) if previews else None)
    if item and item.kind in ("rerun", "effect"):
        return _with_repeats(item, repeats(ledger).get(entry, []))
    return item


def decided_by(ledger: Ledger, run: str, address: str) -> str | None:
    """Return a sentence on who has answered a step's question, if anybody has."""
    if not (decision := ledger.history.step(run, address).get("decision")):
        return None
    return f"{'Approved' if decision['approved'] else 'Rejected'} by {decision['by']}."


def _items(ledger: Ledger, entries: list[Entry], *, previews: bool = False) -> list[Item]:
    grouped = repeats(ledger)
    later = {entry for rest in grouped.values() for entry in rest}
    return [
        _with_repeats(item, grouped.get(entry, []))
        for entry in entries
        if entry not in later
        and (
            item := _item(
                ledger, *entry, Previews(ledger.connection, ledger.store) if previews else None
            )
        )
    ]


def _with_repeats(item: Item, later: list[Entry]) -> Item:
    item.repeats, item.count = later, item.count + len(later)
    if later:
        item.version = f"{item.version.partition('-')[0]}-{len(later)}"
    return item


def check_edit(deployment: HasEngine, item: Item, edit: object) -> None:
    """Refuse an edit that the next step could not take, before it is approved and fails the run."""
    from duly.celery.registry import contract_of

    if item.kind != "approval":
        raise UsageError(f"Item {item.id} has no draft to edit.")
    if item.draft is not None and not item.takes_edit:
        raise InvalidValue(f"Item {item.id} cannot be edited. Approve it as it is, or reject it.")
    ledger, run = deployment.engine.ledger, item.run or ""  # which also imports the steps
    step = ledger.history.step(run, item.address)
    if "draft" in step:  # it goes back to the step that has asked
        _check_schema(json.loads(step.get("schema", "{}")), json.loads(dump(edit, "The edit")))
        return
    positions, own = _positions(ledger, run, item.address)
    node = None if own.next is None else positions[own.next].node
    if node and not node.immutable and (contract := contract_of(node.step)):
        try:
            contract.load_one(contract.match(1, [], whole=False)[0], dump(edit, "The edit"))
        except InvalidValue as error:
            raise InvalidValue(
                f"{error}. An edit replaces the whole draft; nothing was approved."
            ) from None


def _check_schema(schema: Any, edit: Any) -> None:
    """What cannot be checked here is left to the step, which validates the edit in any case."""
    if not extras.is_installed("jsonschema"):
        return
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    kind = validators.validator_for(schema, Draft202012Validator)
    with suppress(Unresolvable):  # the registry is empty, or it would fetch a $ref
        if error := next(kind(schema, registry=Registry()).iter_errors(edit), None):
            where = ".".join(map(str, error.absolute_path)) or "the edit"
            raise InvalidValue(
                f"In {where}, {error.message[-200:]}. An edit replaces the whole draft; nothing "
                "was approved."
            )


def decide(
    deployment: HasEngine,
    item: Item,
    *,
    approved: bool,
    by: str | None = None,
    note: str | None = None,
    edit: object = UNEDITED,
) -> None:
    """Answer an item, as the current actor unless `by` names another."""
    with audit.acting_as(by):
        _decide(deployment, item, approved, note, edit)
        action = "inbox.approve" if approved else "inbox.reject"
        detail = item.question + " (edited)" * (edit is not UNEDITED)
        audit.record(deployment.ledger, action, item.name, item.run, detail)


def _decide(
    deployment: HasEngine, item: Item, approved: bool, note: str | None, edit: object
) -> None:
    ledger = deployment.ledger
    if edit is not UNEDITED:
        check_edit(deployment, item, edit)
    if item.kind == "restore" and not approved:
        return
    question, _, extent = item.version.partition("-")
    if item.kind in ("review", "alert", "restore"):
        if approved and item.kind == "review" and item.run:
            # Each retry takes its run out of the item. One that fails again meanwhile stays in it.
            failures = ledger.notices.failures(item.address) or {item.run: 0}
            if not (seen := [run for run, at in failures.items() if at <= int(extent)]):
                raise Stale("Those runs have been retried already. Others have failed since.")
            for run in seen:
                runs.retry(deployment, runs.find(ledger, run))
        else:
            ledger.notices.clear(item.address)
        return
    edited = None if edit is UNEDITED else dump(edit, "The edit")
    by = audit.actor().name
    answer = partial(ledger.runs.decide, approved=approved, by=by, note=note)
    if not answer(item.run or "", item.address, edit=edited, version=question):
        who = decided_by(ledger, item.run or "", item.address)
        raise Stale(f"Item {item.id} has just been answered, or has changed. {who or ''}".strip())
    for run, address in item.repeats:
        answer(run, address, edit=None)


def _notice(ledger: Ledger, key: str) -> Item | None:
    if not (notice := ledger.notices.get(key)):
        return None
    kind, run = notice["kind"], notice.get("run")
    record = ledger.runs.find(run) if run else None
    error = record and error_of(ledger, record["id"], record.get("error"))[0]
    text = redact(notice["text"])
    text += f" ({error})" if error and adds_to(text, error) else ""
    since, choices = moment(notice["at"]), _CHOICES[kind]
    failures = ledger.notices.failures(key) if kind == "review" else {}
    if kind == "review" and (count := notice.get("count", 1)) > 1:
        retried = len(failures)
        which = f"all {retried:,}" if retried == count else f"the latest {retried:,}"
        choices = (
            f"retry {which} runs" if retried > 1 else "retry the latest run",
            "leave them failed",
        )
    return Item(
        notices.item_id(key, notices.ADDRESS),
        kind,
        run,
        notice["name"],
        key,
        text,
        None,
        *choices,
        since,
        None,
        f"{ledger.notices.posted_at(key)}-{max(failures.values(), default=0)}",
        count=notice.get("count", 1),
    )


def _item(ledger: Ledger, run: str, address: str, previews: Previews | None = None) -> Item | None:
    if address == notices.ADDRESS:
        return _notice(ledger, run)
    step = ledger.history.step(run, address)
    if step.get("wait") != "person":
        return None
    kind = step["asks"]
    value = step.get("draft", step["input"]) if kind == "approval" else None
    draft, whole = (
        previews.read(run, value) if previews else (ledger.values.shown(run, value), True)
    )
    record, choices = ledger.runs.get(run), _CHOICES[kind]
    if kind == "approval" and "draft" in step:
        choices = "do it", "go on without it"
    elif kind == "approval":
        choices = _approval_choices(ledger, run, address)
    return Item(
        notices.item_id(run, address),
        kind,
        run,
        record["name"],
        address,
        redact(step["reason"]),
        draft,
        *choices,
        moment(step.get("started")),
        moment(step.get("due")),
        f"{step.get('generation', 0)}.{step.get('attempt', 0)}-0",  # as in lua/decide.lua
        whole,
    )


def _positions(ledger: Ledger, run: str, address: str) -> tuple[list[Position], Position]:
    """Return all the positions in a step's graph, and its own."""
    prefix, number, _ = split_address(address)
    positions = ledger.graph_of(run, prefix).positions
    return positions, positions[number]


def _approval_choices(ledger: Ledger, run: str, address: str) -> tuple[str, str]:
    positions, own = _positions(ledger, run, address)
    holders = [] if own.up is None else [positions[own.up].node]
    found = (x.approval_choices(node) for x in RUN_EXTENSIONS.items for node in holders)
    return next(filter(None, found), _CHOICES["approval"])
