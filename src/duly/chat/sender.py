"""Sends an alert about one inbox item as a card."""

from dataclasses import replace

from duly.chat import choices, display
from duly.chat.bots import Bot
from duly.chat.cards import Card, Cards, card_id
from duly.delivery.extensions import Channel, Message, Sender
from duly.errors import Full
from duly.ledger import notices
from duly.worker.context import current_attempt


class CardSender(Sender):
    def __init__(self, name: str, channel: Channel, message: Message, bot: Bot) -> None:
        super().__init__(name, channel, message)
        self._bot, self._ledger = bot, current_attempt().context.ledger
        self._cards, about = Cards(self._ledger.connection), message.items[0]
        self._card: Card | None = None
        self._parts = list[str]()
        if not (now := choices.current(self._ledger, about)):
            # A failure that is over is still news, since the word of its recovery follows.
            if about.address == notices.ADDRESS:
                self._parts = [display.plain(message.text)]
            return
        before, text, heading = display.first_texts(now.item)
        new = Card(name, about, now.item.name, now.item.kind, text, heading, message.run)
        card = self._cards.get(card_id(name, about)) or new
        # A question is asked once, but a failure that has become worse has a second alert.
        if card.alert == message.run or not card.shows or about.address == notices.ADDRESS:
            self._card, self._parts = replace(card, alert=message.run), [*before, text]

    def parts(self) -> list[str]:
        return self._parts

    def send(self, parts: list[str], index: int, key: str) -> None:
        card, shown = self._card, display.Display(parts[index], {})
        try:
            if card:  # first, so that a tap finds it even if this process dies in sending
                self._cards.add(card)
        except Full:  # the alert must still go
            card = None
        is_last = index == len(parts) - 1
        if card and is_last:
            shown = display.of(self._ledger, card)
        message = self._bot.post(shown.text, shown.buttons)
        if card:
            self._cards.link(card, self._bot.id, message)
        if card and is_last:
            self._cards.save_shown(card, message, shown.digest)
