"""Keeps the cards in a chat true to the inbox, wherever their items are answered."""

from duly.celery.engine import Engine
from duly.chat import display
from duly.chat.bots import Bot
from duly.chat.cards import Card, Cards, card_id
from duly.delivery import alerts
from duly.delivery.extensions import ItemRef, NotSent
from duly.ledger import notices
from duly.operations import inbox

_CARDS = 25  # that are checked at a time
_ENTRIES = 2000  # of the inbox, among which a run's next question is looked for


def update_cards(engine: Engine, channel: str, bot: Bot) -> None:
    """Raise NotSent or MaybeSent if the service cannot be reached, or says to slow down."""
    cards = Cards(engine.ledger.connection)
    for name in cards.due(channel, _CARDS):
        # First, so that one which raises holds up no other, and a change meanwhile is not missed.
        cards.postpone(channel, name)
        if not (card := cards.get(name)):
            cards.close(channel, name)
            continue
        shown = display.of(engine.ledger, card)
        for message in (x for x, shows in card.shows.items() if shows != shown.digest):
            try:
                bot.edit(message, shown.text, shown.buttons)
            except NotSent as refusal:
                if not refusal.final:  # which it is for a message that somebody has deleted
                    raise
            cards.save_shown(card, message, shown.digest)
        if shown.is_final and card.about.address != notices.ADDRESS:
            _ask_next(engine, cards, card)
        if shown.is_final:
            cards.close(channel, name)
            # Its sender may have stored one more message just before that.
            if (latest := cards.get(name)) and latest.shows.keys() != card.shows.keys():
                cards.postpone(channel, name)


def _ask_next(engine: Engine, cards: Cards, card: Card) -> None:
    """A run's questions have one alert among them, and so have a job's that ask the same."""
    ledger = engine.ledger
    entries = [x for x in ledger.history.inbox_page(0, _ENTRIES) if x[1] != notices.ADDRESS]
    runs = {card.about.run}
    if card.kind != "approval":
        records = ledger.history.records([run for run, _ in entries])
        runs |= {x["id"] for x in records if x["name"] == card.name}
    repeats = {entry for rest in inbox.repeats(ledger).values() for entry in rest}
    for entry in entries:
        item = entry[0] in runs and entry not in repeats and inbox.at(ledger, entry, previews=True)
        if item and not cards.get(
            name := card_id(card.channel, ItemRef(entry[0], entry[1], item.version))
        ):
            alerts.ask(engine, card.channel, item, name)
            return
