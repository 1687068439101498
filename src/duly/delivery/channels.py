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
    """An Apprise URL, such as `tgram://TOKEN/CHAT`.

    Text is escaped for the service's markup, and mentions such as @everyone are
    disarmed. The title is the job's name, and a first line of `# Heading` is a mail's subject. Give
    each recipient a channel: if only some of a URL's recipients accept a message, its outcome is
    unknown."""
    format: Literal["text", "markdown"] = "text"
    """How the service at `url` renders messages. In Markdown, code is left fit to paste."""
    quiet: bool = True
    """Quiet hours hold its messages, and they leave in order. Urgent ones wait for no other."""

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
    """The webhook or command drops repeats, so duly may send again. It must remember a message's id
    for `retry_for`."""

    @property
    def is_idempotent(self) -> bool:
        return self.idempotent


class WebhookChannel(_ProgramChannel):
    key = "webhook"

    webhook: Secret
    """A URL to POST to. The body is `{id, job, run, slot, text, output}`. The id is the same in
    every try, and is also in the headers `Idempotency-Key` and `webhook-id`. Redirects are not
    followed."""
    secret: Secret = ""
    """Signs each request as Standard Webhooks specifies. After `whsec_` it is Base64."""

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
    """A shell line that gets the text on stdin. It runs in the workspace's root, with the message's
    id in `DULY_KEY`. It exits with 0 if it has sent the message, and with 75 if it has not and
    wants another try."""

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
