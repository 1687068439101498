"""The built-in kinds of channel. Senders are imported on use: Apprise alone takes 0.25 s."""

from functools import lru_cache
from typing import Literal

from pydantic import Field

from duly.config.files import expand
from duly.config.needs import FOR_A_SHELL, unset
from duly.delivery.extensions import Channel, Message, Secret, Sender


class AppriseChannel(Channel):
    key = "url"
    may_be_public = True

    url: Secret
    """An Apprise URL, such as `tgram://TOKEN/CHAT`."""
    format: Literal["text", "markdown"] = "text"
    """How the service at `url` renders messages."""
    quiet: bool = True

    def fault(self) -> str | None:
        if "${" not in self.url and "://" not in self.url:
            return "its `url` must be one of Apprise's, such as tgram://TOKEN/CHAT"
        if not unset(self.url) and _is_unknown_web_address(expand(self.url, "").strip()):
            return "Apprise knows no service at its `url`. To POST to that address, write `webhook`"
        return None

    def sender(self, name: str, message: Message) -> Sender:
        from duly.delivery.apprise_sender import AppriseSender

        return AppriseSender(name, self, message)


class _ProgramChannel(Channel):
    for_programs = True

    idempotent: bool = False
    """The webhook or command drops repeats, so duly may send again."""

    @property
    def is_idempotent(self) -> bool:
        return self.idempotent


class WebhookChannel(_ProgramChannel):
    key = "webhook"

    webhook: Secret
    """A URL to POST to."""
    secret: Secret = ""
    """The key that signs the webhook."""

    def fault(self) -> str | None:
        if not self.webhook.startswith(("http://", "https://", "${")):
            return "its `webhook` must start with https:// or http://"
        return None

    def sender(self, name: str, message: Message) -> Sender:
        from duly.delivery.webhooks import WebhookSender

        return WebhookSender(name, self, message)


class CommandChannel(_ProgramChannel):
    key = "command"
    host = "preferred"  # it may look for files that the work has left

    command: str = Field(json_schema_extra=FOR_A_SHELL)
    """A shell line that gets the message. `DULY_KEY` is the same if it is sent again."""

    def sender(self, name: str, message: Message) -> Sender:
        from duly.delivery.shell import CommandSender

        return CommandSender(name, self, message)


CHANNELS = [AppriseChannel, WebhookChannel, CommandChannel]


@lru_cache(maxsize=256)
def _is_unknown_web_address(url: str) -> bool:
    """Apprise takes the addresses that some services hand out, such as Discord's and Slack's."""
    if not url.lower().startswith(("http://", "https://")):
        return False
    import apprise

    services = apprise.plugins.N_MGR.plugins()  # type: ignore[no-untyped-call]
    return not any(service.parse_native_url(url) for service in services)
