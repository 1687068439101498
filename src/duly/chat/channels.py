"""Adds `approvers` to channels with a `url`, and buttons or a link to the alerts that ask something."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator

from duly.config.files import expand
from duly.config.needs import unset
from duly.config.settings import Settings
from duly.delivery.channels import AppriseChannel
from duly.delivery.extensions import Channel, Message, Secret, Sender
from duly.delivery.settings import DeliverySettings
from duly.errors import DefinitionError
from duly.extras import MissingExtra, require

if TYPE_CHECKING:
    from duly.chat.bots import Bot

# By a URL's scheme. A name will not do, since its owner can give it up and another take it.
_USER_IDS = {
    "tgram": (r"[0-9]+", 'Telegram\'s numbers for its users, such as "12345"'),
    "slack": (r"[UW][A-Z0-9]+", 'Slack\'s member ids, such as "U012AB3CD"'),
}


def _texts(given: object) -> object:
    return [str(x) if type(x) is int else x for x in (given if type(given) is list else [given])]


class ChatChannel(AppriseChannel):
    approvers: Annotated[list[str], BeforeValidator(_texts)] = []
    """The ids of the Telegram or Slack users whose taps and replies answer the inbox."""
    app_token: Secret = ""
    """Slack's app-level token, for Socket Mode."""
    api: str = ""
    """Replaces Telegram's or Slack's own address, for a Bot API server or a proxy."""

    @property
    def has_buttons(self) -> bool:
        return bool(self.approvers)

    @property
    def scheme(self) -> str:
        written = expand(self.url, "").strip().partition("://")[0].lower()
        return "tgram" if written == "telegram" else written  # Apprise takes both

    def fault(self) -> str | None:
        if self.approvers and self.public:
            return "it is `public`, and its `approvers` would get drafts there. Keep one"
        if self.api and not self.api.startswith(("https://", "http://", "${")):
            return "its `api` must start with https:// or http://"
        if (self.approvers or self.api) and not unset([self.url, self.approvers]):
            return self._service_fault() or super().fault()
        return super().fault()

    def _service_fault(self) -> str | None:
        if self.scheme not in _USER_IDS:
            return "`approvers` and `api` are for a `url` that starts with tgram:// or slack://"
        pattern, example = _USER_IDS[self.scheme]
        for user in self.approver_ids():
            if not re.fullmatch(pattern, user):
                return f"`approvers` has {user!r}, but takes {example}"
        if self.approvers and self.scheme == "slack" and not self.app_token:
            return "Slack's buttons need an `app_token`, which starts with xapp-"
        return None

    def approver_ids(self) -> list[str]:
        return [expand(user, "`approvers`").strip() for user in self.approvers]

    def sender(self, name: str, message: Message) -> Sender:
        sender: Any = super().sender(name, message)
        if api := sender.option("api").rstrip("/"):  # Apprise's URLs have no place for it
            sender.plugin.notify_url, sender.plugin.api_url = f"{api}/bot", f"{api}/{{}}"
        return sender  # type: ignore[no-any-return]

    def bot(self, name: str) -> Bot:
        """Raise DefinitionError or MissingExtra if its buttons could not work."""
        from duly.chat.slack import Slack
        from duly.chat.telegram import Telegram

        sender: Any = self.sender(name, Message("", "", None, "", ""))
        if self.scheme == "tgram":
            return Telegram(name, sender.plugin)
        require("slack", f"Channel {name!r}, for its buttons in Slack,")
        return Slack(name, sender.plugin, sender.option("app_token"))


def with_approvers(settings: Settings) -> dict[str, ChatChannel]:
    """Return the channels that have buttons, and whose variables are all set."""
    channels = settings.of(DeliverySettings).channels.items()
    return {
        k: x for k, x in channels if isinstance(x, ChatChannel) and x.approvers and not unset(x)
    }


def _with_answers(name: str, channel: Channel, message: Message) -> Sender | None:
    from duly.chat import links
    from duly.chat.sender import CardSender

    if isinstance(channel, ChatChannel) and channel.approvers:
        # The alert must still go, as plain text. The scheduler reports why it has no buttons.
        with suppress(DefinitionError, MissingExtra):
            return CardSender(name, channel, message, channel.bot(name))
        return None
    return channel.sender(name, links.added_to(name, message)) if channel.own else None


CHANNELS, ITEM_SENDERS = [ChatChannel], [_with_answers]
