"""Acts on a tap or a reply. Any update may come again after a crash, and then does nothing more."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from duly.celery.engine import Engine
from duly.chat import choices, display
from duly.chat.bots import Bot, Update
from duly.chat.cards import Card, Cards, Edit, Tap
from duly.delivery.extensions import without_mentions
from duly.errors import DulyError, Full, Stale, Unavailable
from duly.operations import audit, inbox
from duly.operations.formatting import one_line
from duly.secrets import storable
from duly.web.pages.inbox import typed_edit

_NOTHING = "Nothing was done."


@dataclass
class Answers:
    engine: Engine
    bot: Bot
    approvers: Mapping[str, list[str]]  # of each channel that has this bot

    def __post_init__(self) -> None:
        self.ledger, self._cards = self.engine.ledger, Cards(self.engine.ledger.connection)

    def handle(self, update: Update) -> str | None:
        """Return what to tell its sender. If the ledger cannot be written, raise."""
        named, _, rest = (update.button or "").partition(" ")
        card = self._cards.get(named or self._cards.of_message(self.bot.id, update.message) or "")
        if not card or card.channel not in self.approvers:
            return f"This message is out of date. {_NOTHING}" if update.reply is None else None
        if update.user not in self.approvers[card.channel]:
            refusal = f"You are not among this channel's approvers. Your id is {update.user}."
            return refusal if update.reply is None else None  # others may talk about it
        # If its sender died in sending, this is the first that is known of the message.
        if update.button and update.message not in card.shows:
            self._cards.save_shown(card, update.message, "")
        name = without_mentions(one_line(storable(update.name, 200), 60))
        by = f"{name} ({update.user})" if name else update.user
        try:
            with audit.acting_as(by, self.bot.service.lower()):
                if update.reply is not None:
                    return self._edit(card, update.id, update.reply, by)
                stamp, _, action = rest.partition(" ")
                return self._tap(card, update.id, stamp, action, by)
        except (Unavailable, Full):
            raise
        except DulyError as error:
            return storable(str(error), 1000)

    def _current(self, card: Card) -> choices.Choices:
        if not (
            now := choices.current(self.ledger, card.about, card.tap.run if card.tap else None)
        ):
            raise Stale(f"{display.outcome(self.ledger, card)} {_NOTHING}")
        return now

    def _tap(self, card: Card, update: str, stamp: str, action: str, by: str) -> str:
        last, is_again = card.tap, bool(card.tap and card.tap.update == update)
        if last and is_again and card.kind == "review" and action == choices.RETRY:
            with suppress(Stale):  # a crash may have left some of its runs to retry
                item = inbox.find(self.ledger, self._current(card).item.id, last.version)
                choices.act(self, item, action)
            return f"Retried by {by}."
        now = self._current(card)
        if stamp != display.stamp(card, now) or action not in (*now.actions, display.UNDO):
            done = f"{choices.DONE[last.action]} by {last.by}." if last else None
            raise Stale(f"{done or 'This has changed since it was shown.'} {_NOTHING}")
        if action == display.UNDO:
            card.edit = Edit(None, by, [*card.edit.updates, update])
            self._cards.save_edit(card)
            return "The draft is as it was at first."
        edit = inbox.UNEDITED
        if action == choices.APPROVE and card.edit.text is not None:
            edit = typed_edit(now.item, card.edit.text)
        card.tap = Tap(update, action, by, now.item.version, now.item.run, now.stamp)
        self._cards.save_tap(card)
        try:
            choices.act(self, now.item, action, edit)
        except (Unavailable, Full):
            raise
        except DulyError:
            card.tap = None if is_again else last
            self._cards.save_tap(card)
            raise
        return now.done(action, edited=edit is not inbox.UNEDITED)

    def _edit(self, card: Card, update: str, text: str, by: str) -> str | None:
        if update in card.edit.updates or card.kind != "approval":
            return None
        if not (item := self._current(card).item).takes_edit:
            return "This cannot be edited. Its buttons answer it."
        if not text.strip():
            return f"Only text can replace the draft. {_NOTHING}"
        if (edit := typed_edit(item, text)) is not inbox.UNEDITED:
            inbox.check_edit(self, item, edit)
        card.edit = Edit(text, by, [*card.edit.updates, update])
        self._cards.save_edit(card)
        return "That replaces the draft. Tap Approve to go on with it."
