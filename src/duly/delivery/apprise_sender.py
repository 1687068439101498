"""Chats, mail and the other services that Apprise sends to."""

import html
import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import apprise
from apprise.conversion import convert_between

from duly import limits
from duly.delivery import markdown, outcomes
from duly.delivery.apprise_patch import ResponseRecorder
from duly.delivery.extensions import Channel, Message, Sender, without_mentions
from duly.errors import DefinitionError

# By the names of Apprise's plugins.
MAIL = {"email", "acs", "brevo", "deltachat", "groundmail", "mailersend", "mailgun", "office365"}
MAIL |= {"pingram", "postmark", "resend", "sendgrid", "sendpulse", "sequenzy", "ses", "smtp2go"}
MAIL |= {"sparkpost", "unlimitedmessaging"}
SOCIAL = {"bluesky", "github", "humhub", "instagram", "mastodon", "misskey", "nostr", "reddit"}
SOCIAL |= {"sogs", "supabird", "twitter", "vk"}
# These read markup and mentions in whatever they are given, and Apprise passes text on as it is.
_ALWAYS_MARKDOWN = {"discord", "fluxer", "guilded", "mattermost", "revolt", "rocketchat", "zulip"}
_READ_MENTIONS = _ALWAYS_MARKDOWN | {"google_chat", "matrix", "slack", "telegram"}
_MARKUP = re.compile(r"(https?://[^\s<>\[\]()*|`]+)|[\\*_~`|\[<]|^[ \t]*[>#]|^-#", re.M)
_READ_NONE_IN_CODE = {"mattermost", "telegram"}
_SLACK_MENTION = re.compile(r"<(?=!(?:everyone|channel|group|here|subteam)|[@#][A-Z])")
_NTFY_JSON_BYTES = 7000  # it refuses a request of over 8,192, with the title and the topic
_COUNTER = len(" [100/100]")


class AppriseSender(Sender):
    def __init__(self, name: str, channel: Channel, message: Message) -> None:
        super().__init__(name, channel, message)
        # With a time limit Apprise sends in another thread, and may report failure while that goes on.
        asset = apprise.AppriseAsset(
            app_id="duly", app_desc="duly", async_mode=False, service_timeout=0
        )
        with outcomes.no_library_logs():
            plugin: Any = apprise.Apprise.instantiate(self.option("url"), asset=asset)
        if plugin is None or not plugin.enabled:
            raise DefinitionError(
                f"Apprise cannot use the `url` of channel {name!r}. `apprise --dry-run URL` says why."
            )
        # With Apprise's 4 s, a slow send would have an unknown outcome.
        plugin.socket_connect_timeout = max(plugin.socket_connect_timeout, outcomes.TIMEOUTS[1])
        plugin.socket_read_timeout = max(plugin.socket_read_timeout, outcomes.TIMEOUTS[1])
        # duly does the splitting and the retries.
        plugin.overflow_mode, plugin.retry = apprise.OverflowMode.UPSTREAM, 0
        plugin.optional = False  # or its failure would be reported as success
        self._format = self.option("format")
        self._plugin, self._service = plugin, type(plugin).__module__.split(".")[2]
        self._title = (self._service in MAIL and message.heading) or message.name
        if self._service in SOCIAL and self._service not in ("github", "reddit"):
            self._title = ""  # it would become part of the post

    @property
    def plugin(self) -> Any:
        """Apprise's object for the service, which has the parts of the URL."""
        return self._plugin

    @property
    def is_public(self) -> bool:
        return self.channel.public or (self._service in MAIL | SOCIAL and not self.channel.own)

    @property
    def split_rule(self) -> str:
        return (
            f"{self._service} {self._plugin.body_maxlen} {self._format}"
            + " fenced" * self._mends_fences
        )

    @property
    def _mends_fences(self) -> bool:
        return self._format == "markdown" and self._service in _READ_MENTIONS

    def parts(self) -> list[str]:
        whole = super().parts()
        if not whole or self._service == "email" or self._plugin.body_maxlen <= 0:
            return whole
        titled = self._plugin.title_maxlen <= 0 or self._plugin.overflow_amalgamate_title
        room = self._plugin.body_maxlen
        room -= len(self._title) + _COUNTER + 16 if titled and self._title else 0
        cut, fits = partial(split, whole[0], max(room, 1)), partial(self._fits, room=room)
        parts = list(markdown.fenced(cut, fits) if self._mends_fences else cut(fits))
        limits.MESSAGE_PARTS.check(len(parts), f"For channel {self.name!r}, the message")
        return parts

    def send(self, parts: list[str], index: int, key: str) -> None:
        counter = f" [{index + 1}/{len(parts)}]" if self._title and len(parts) > 1 else ""
        recorder = ResponseRecorder()
        with recorder.recording(), outcomes.no_library_logs():
            sent = self._notify(self._title + counter, self._escaped(parts[index]))
        if not sent:
            by_requests = hasattr(sys.modules[type(self._plugin).__module__], "requests")
            raise recorder.failure(complete=by_requests or self._service == "email")

    def _notify(self, title: str, body: str) -> bool:
        if self._service == "telegram" and self._format == "text":
            # Apprise's own way from text to Telegram's HTML drops blank lines and indentation.
            body = f"<b>{html.escape(title)}</b>\n{html.escape(body, quote=False)}"
            return bool(self._plugin.send(body, body_format="html", body_passthrough=False))
        service = apprise.Apprise(asset=self._plugin.asset)
        service.add(self._plugin)
        return bool(service.notify(body, title, body_format=self._format))

    def _escaped(self, text: str) -> str:
        if self._service in _READ_MENTIONS and self._format == "markdown":
            text = markdown.without_mentions(text, code_is_safe=self._service in _READ_NONE_IN_CODE)
        elif self._service in _READ_MENTIONS:
            text = without_mentions(text)
        if self._service in _ALWAYS_MARKDOWN and self._format == "text":
            return _MARKUP.sub(lambda x: x[1] or f"{x[0][:-1]}\\{x[0][-1]}", text)
        if self._service == "slack" and self._format == "markdown":
            return _SLACK_MENTION.sub("<\u200b", text)
        if self._service == "google_chat":
            return text.replace("<users/", "<\u200busers/")
        return text

    def _fits(self, part: str, room: int) -> bool:
        plugin, given = self._plugin, self._format
        if 0 < plugin.body_max_line_count <= part.count("\n") + 1:
            return False
        part = self._escaped(part)
        if self._service != "telegram":  # which counts what is left once the markup is read
            wanted = plugin.resolve_format(given)
            part = convert_between(given, wanted, part)  # type: ignore[no-untyped-call]
            part = plugin.dialect_convert(part, wanted)
        as_json = json.dumps(part, ensure_ascii=False) if self._service == "ntfy" else ""
        if len(as_json.encode()) > _NTFY_JSON_BYTES:
            return False
        size = len(part.encode()) if plugin.maxlen_in_bytes else len(part.encode("utf-16-le")) // 2
        return size <= room


def split(text: str, most: int, fits: Callable[[str], bool]) -> Iterator[str]:
    """Yield parts of up to `most` characters that `fits` accepts, which it may do by their markup.

    A cut falls between paragraphs, lines or words where it can. Only the space at a cut is lost.
    """
    start = 0
    while start < len(text):
        size = min(most, len(text) - start)
        while size > 1 and not fits(text[start : start + size]):
            size = size * 7 // 8
        end = start + size
        for gap in ("\n\n", "\n", " ") if end < len(text) else ():
            if (cut := text.rfind(gap, start + size // 2, end)) > start:
                end = cut + len(gap)
                break
        if part := text[start:end].rstrip().lstrip("\r\n"):
            yield part
        start = end
