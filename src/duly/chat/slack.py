"""Slack's Web API, and Socket Mode: https://docs.slack.dev/apis/events-api/using-socket-mode"""

import html
import json
import logging
import re
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from duly.chat.bots import Contested, Update, digest
from duly.delivery import outcomes
from duly.delivery.apprise_sender import split
from duly.delivery.extensions import MaybeSent, NotSent
from duly.errors import DefinitionError

SHARED_SECONDS = 60  # for which a connection is kept, before the app's others are counted again
_SECTION = 3000  # characters
_TEMPORARY = {"ratelimited", "rate_limited", "service_unavailable", "request_timeout"}
_UNKNOWN = {"internal_error", "fatal_error"}  # Slack says that a part may have been done
_NO_LOG = logging.Logger("websockets", logging.CRITICAL)  # it would log the socket's secret URL


class Slack:
    service = "Slack"

    def __init__(self, channel: str, plugin: Any, app_token: str) -> None:
        """`plugin` is Apprise's, which has read the channel's URL."""
        target = plugin.channels[0] if len(plugin.channels) == 1 else None
        if not plugin.access_token or not re.fullmatch(r"[#+]?[\w-]+", target or ""):
            raise DefinitionError(
                f"Channel {channel!r} has `approvers`, so its `url` must have a bot's token and "
                "name one channel, as in slack://xoxb-TOKEN/C012AB3CD."
            )
        self.id, self._app_token = f"slack-{digest(app_token)}", app_token
        self._url, self._token = plugin.api_url, plugin.access_token
        self._channel = str(target).removeprefix("+")

    def post(self, text: str, buttons: dict[str, str]) -> str:
        plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
        content = _content(text, buttons) | plain
        sent = self._call("chat.postMessage", self._token, channel=self._channel, **content)
        return f"{sent['channel']}:{sent['ts']}"

    def edit(self, message: str, text: str, buttons: dict[str, str]) -> None:
        channel, ts = message.split(":")
        self._call("chat.update", self._token, channel=channel, ts=ts, **_content(text, buttons))

    def updates(self) -> Iterator[Update | bool]:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        was_shared = False
        while True:
            url = self._call("apps.connections.open", self._app_token)["url"]
            try:
                with connect(url, logger=_NO_LOG, close_timeout=1) as socket:
                    hello = json.loads(socket.recv(outcomes.TIMEOUTS[1]))
                    is_shared = hello.get("num_connections", 1) > 1
                    # Once may be a connection of duly's own, whose end Slack has yet to notice.
                    if is_shared and was_shared:
                        raise Contested(
                            "another program is connected to its Slack app, and gets some of the "
                            "taps. Give duly an app of its own, or stop that program"
                        )
                    was_shared = is_shared
                    yield from self._receive(socket, is_shared)
            except (WebSocketException, OSError) as error:
                raise NotSent(f"the connection broke ({type(error).__name__})") from None

    def _receive(self, socket: Any, is_shared: bool) -> Iterator[Update | bool]:
        """End when it is time for a new connection."""
        opened = time.monotonic()
        while not is_shared or time.monotonic() - opened < SHARED_SECONDS:
            yield not is_shared
            try:
                envelope = json.loads(socket.recv(1))
            except TimeoutError:
                continue
            if envelope.get("type") == "disconnect":
                return
            if update := self._read(envelope.get("payload", {})):
                yield update
            if "envelope_id" in envelope:
                socket.send(json.dumps({"envelope_id": envelope["envelope_id"]}))

    def _read(self, payload: dict[str, Any]) -> Update | None:
        if payload.get("type") == "block_actions" and "message_ts" in payload["container"]:
            user, action, where = payload["user"], payload["actions"][0], payload["container"]
            channel, name = where["channel_id"], user.get("username") or user.get("name", "")
            tell = partial(self._whisper, channel, user["id"])
            message, tap = f"{channel}:{where['message_ts']}", action["action_ts"]
            return Update(tap, user["id"], name, message, action.get("value"), None, tell)
        event = payload.get("event", {})
        said = event["message"] if event.get("subtype") == "message_changed" else event
        if event.get("type") != "message" or "bot_id" in said or "user" not in said:
            return None
        if (thread := said.get("thread_ts")) in (None, said["ts"]):
            return None
        # A link's preview also changes a message, but only its writer's edit makes it a new one.
        number = said.get("edited", said)["ts"]
        tell = partial(self._whisper, event["channel"], said["user"], thread_ts=thread)
        text = _as_typed(said.get("text", ""))
        return Update(number, said["user"], "", f"{event['channel']}:{thread}", None, text, tell)

    def _whisper(self, channel: str, user: str, text: str, **where: str) -> None:
        fields = {"channel": channel, "user": user, "text": _escaped(text)} | where
        self._call("chat.postEphemeral", self._token, **fields)

    def _call(self, method: str, token: str, **fields: object) -> Any:
        headers = {"Authorization": f"Bearer {token}"}
        headers["Content-Type"] = "application/json; charset=utf-8"
        url = self._url.format(method)
        response = outcomes.request("POST", url, data=json.dumps(fields), headers=headers)
        if failure := outcomes.of_response(response):
            raise failure
        try:
            if (answer := response.json())["ok"]:
                return answer
        except (ValueError, LookupError, TypeError):
            raise MaybeSent("its answer is not Slack's") from None
        why = f"Slack refused{outcomes.quoted(error := str(answer.get('error')), [token])}"
        raise MaybeSent(why) if error in _UNKNOWN else NotSent(why, final=error not in _TEMPORARY)


def _content(text: str, buttons: dict[str, str]) -> dict[str, object]:
    def plain(text: str) -> dict[str, object]:
        return {"type": "plain_text", "text": text, "emoji": False}

    def fits(part: str) -> bool:
        return len(_escaped(part).encode("utf-16-le")) <= 2 * _SECTION

    parts = list(map(_escaped, split(text, _SECTION, fits)))
    blocks: list[object] = [{"type": "section", "text": plain(part)} for part in parts]
    row = [
        {"type": "button", "text": plain(label), "action_id": label, "value": data}
        for data, label in buttons.items()
    ]
    blocks += [{"type": "actions", "elements": row}] if row else []
    return {"text": _escaped(text[:300]), "blocks": blocks}  # the text is for notifications


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)


def _as_typed(text: str) -> str:
    """Undo what Slack does to a message: it escapes three characters, and brackets its links."""

    def link(found: re.Match[str]) -> str:
        target, _, label = found[1].partition("|")
        if target[0] in "#@!":
            return f"{target[0].replace('!', '@')}{label.lstrip('@') or target[1:]}"
        return label or target if target.endswith(label) else f"{label} ({target})"

    text = re.sub(r"<([^<>|][^<>]*)>", link, text)
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
