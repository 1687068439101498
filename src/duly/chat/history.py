"""A card's texts are erased with the run that has sent it."""

from collections.abc import Iterable
from typing import Any

from duly.chat.cards import Cards, card_id
from duly.delivery.extensions import ItemRef
from duly.delivery.history import message_of
from duly.ledger import Ledger, RunRecord, notices
from duly.ledger.erasing import HistoryExtension
from duly.operations import inbox


class CardHistory(HistoryExtension):
    def erase(self, ledger: Ledger, run: RunRecord) -> Iterable[tuple[str, Any]]:
        message, cards = message_of(ledger, run), Cards(ledger.connection)
        for about in (ItemRef(*x) for x in message.get("items", ()) if "channel" in message):
            # A question that is still open needs its draft. A failure's card reads the inbox.
            is_asking = about.address != notices.ADDRESS and inbox.at(ledger, about[:2])
            if not is_asking and (card := cards.get(card_id(message["channel"], about))):
                cards.erase(card)
        return ()


HISTORY_EXTENSIONS = [CardHistory()]
