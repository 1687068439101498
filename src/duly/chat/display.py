"""The text and the buttons of a card."""

from dataclasses import dataclass
from itertools import islice

from duly.chat import choices
from duly.chat.bots import digest
from duly.chat.cards import Card
from duly.delivery.apprise_sender import split
from duly.delivery.extensions import without_mentions
from duly.jobs.reports import as_text
from duly.ledger import Ledger, notices
from duly.operations import inbox
from duly.secrets import redact_value, storable

UNDO = "Undo edit"
# In UTF-16 units, of which Telegram takes 4,096 in a message. A card needs room for its last lines.
_PART, _CARD, _HEADING = 4000, 3200, 400
_PARTS = 10


@dataclass
class Display:
    text: str
    buttons: dict[str, str]
    is_final: bool = False

    @property
    def digest(self) -> str:
        return digest(self.text, self.buttons)


def first_texts(item: inbox.Item) -> tuple[list[str], str, str]:
    """Return the messages that go before an item's card, if it is long; its text; and its heading."""
    whole = heading = f"{item.name}: {item.question}"
    if item.draft is not None:
        whole += f"\n\n{as_text(redact_value(item.draft))}"
    whole, heading = _safe(whole, 2 * _PART * _PARTS), _cut(_safe(heading), _HEADING)
    if _size(whole) <= _CARD:
        return [], whole, heading
    *parts, last = islice(split(whole, _PART, lambda part: _size(part) <= _PART), _PARTS + 1)
    if len(parts) < _PARTS:
        return [*parts, last], f"{heading}\n\nThe whole text is above.", heading
    return parts, f"{heading}\n\nOnly the start is above. The dashboard has all of it.", heading


def plain(text: str) -> str:
    return _cut(_safe(text), _PART)


def stamp(card: Card, now: choices.Choices) -> str:
    """Return what a button carries, to show that whoever taps it has seen things as they are."""
    return digest(now.stamp, len(card.edit.updates))


def of(ledger: Ledger, card: Card) -> Display:
    text, edit, tap = card.text, card.edit, card.tap
    if edit.text is not None:
        text = f"{card.heading}\n\nEdited by {edit.by}:\n"
        text += _cut(_safe(edit.text), _CARD - _size(text), "… (the reply has the rest)")
    # A run that was retried here may yet fail again, and no other message would say so.
    run = ledger.runs.find(tap.run) if tap and tap.run and tap.action == choices.RETRY else None
    if not (now := choices.current(ledger, card.about, tap.run if tap else None, previews=True)):
        return Display(f"{text}\n\n{outcome(ledger, card)}", {}, not run or "ended" in run)
    item, actions, lines = now.item, list(now.actions), list[str]()
    if item.kind in ("alert", "review"):
        text = _cut(_safe(f"{item.name}: {item.question}"), _CARD - _HEADING)
        lines += [f"duly show {item.run}"] if item.run else []
        if tap and tap.action == choices.RETRY and tap.stamp != now.stamp:
            again = " It has failed again." if choices.RETRY in actions else ""
            lines.append(f"Retried by {tap.by}.{again}")
    lines += [f"This has happened {item.count:,} times."] if item.count > 1 else []
    if item.kind != "alert":
        lines.append(" ".join(f"{action}: {does}." for action, does in now.actions.items()))
    if item.takes_edit:
        lines.append("To replace the draft, reply with the new one.")
    actions += [UNDO] if edit.text is not None else []
    buttons = {f"{card.id} {stamp(card, now)} {action}": action for action in actions}
    return Display("\n".join([text, "", *lines]).rstrip(), buttons)


def outcome(ledger: Ledger, card: Card) -> str:
    if card.about.address == notices.ADDRESS and (tap := card.tap):
        return f"{choices.DONE[tap.action]} by {tap.by}."
    said = _cut(_safe(choices.outcome(ledger, card.about)), _HEADING // 2)
    if card.edit.text is not None and not (card.tap and card.tap.by in said):
        said += " The edit was not used."
    return said


def _safe(text: str, most: int = 2 * _PART) -> str:
    return without_mentions(storable(text, len(text))[:most])


def _size(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _cut(text: str, most: int, mark: str = "…") -> str:
    if _size(text) <= most:
        return text
    return text.encode("utf-16-le")[: 2 * (most - len(mark))].decode("utf-16-le", "ignore") + mark
