"""Links that let the owner answer an alert from any channel, without signing in.

A link is made as its message is sent, so no run's record has it, and only its digest is stored
(`duly:chat:link:DIGEST`). So whoever can read runs, or has a copy of the ledger, can approve nothing.
"""

import json
import secrets
from contextlib import suppress
from dataclasses import replace
from math import ceil

from duly.celery.app import current_engine
from duly.chat.bots import digest
from duly.chat.settings import ChatSettings
from duly.delivery.extensions import ItemRef, Message
from duly.errors import Full, UsageError
from duly.ledger.connection import Connection
from duly.web import address
from duly.web.sign_in import declared_url

PATH = "/answer/"


def added_to(channel: str, message: Message) -> Message:
    engine = current_engine()
    lasts, workspace = engine.config.settings.of(ChatSettings).approval_links, engine.workspace
    with suppress(UsageError, Full):  # with a bad address or a full ledger, the alert must still go
        if lasts and workspace and (base := declared_url(workspace) or address.find(workspace)):
            token, stored = secrets.token_hex(20), json.dumps([channel, message.items])
            engine.ledger.connection.call("SET", _key(token), stored, "PX", ceil(lasts * 1000))
            text = f"{message.text}\n{base}{PATH}{token}"
            return replace(message, text=text, value=text)
    return message


def read(connection: Connection, token: str) -> tuple[str, list[ItemRef]] | None:
    """Return the channel that a link went to and its items, unless it has expired or never was."""
    if not (stored := connection.call("GET", _key(token))):
        return None
    channel, items = json.loads(stored)
    return channel, [ItemRef(*item) for item in items]


def _key(token: str) -> str:
    return f"duly:chat:link:{digest(token, length=64)}"
