"""Slack's Web API and Socket Mode on loopback, as far as buttons need them, with Slack's limits."""

import copy
import html
import itertools
import json
import threading
import uuid
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from support import until
from support.receivers import Receiver

BOT_TOKEN, APP_TOKEN, CHANNEL = "xoxb-1234-5678-standin", "xapp-1-A1-2-standin", "C012AB3CD"
ADA, BOB = {"id": "U012AB3CD", "username": "ada"}, {"id": "U045EF6GH", "username": "bob"}


class Refusal(Exception):
    """Slack answers these with HTTP 200."""


class Slack(Receiver):
    def __init__(self):
        self.messages, self.whispers, self.acknowledged, self.sockets = [], [], [], []
        self.other_connections = 0  # of other programs, to the same app
        self._numbers, self._tickets = itertools.count(100), set()
        self._socket_server = serve(self._connected, "127.0.0.1", 0, close_timeout=1)
        threading.Thread(target=self._socket_server.serve_forever, daemon=True).start()
        super().__init__()

    def __exit__(self, *_):
        self._socket_server.shutdown()
        super().__exit__()

    def channel(self, app_token=APP_TOKEN):
        return (
            f'[channels.team]\nurl = "slack://{BOT_TOKEN}/{CHANNEL}"\napi = "{self.url}"\n'
            f'app_token = "{app_token}"\napprovers = ["{ADA["id"]}"]\nquiet = false\n'
        )

    # What people do and see.

    @staticmethod
    def buttons(message):
        found = (x for block in message["blocks"] for x in block.get("elements", ()))
        return {x["text"]["text"]: x for x in found}

    @staticmethod
    def text(message):
        return html.unescape("\n".join(x["text"]["text"] for x in message["blocks"] if "text" in x))

    def wait_for(self, text, buttons=True):
        def fits(message):
            return text in self.text(message) and bool(self.buttons(message)) == buttons

        return copy.deepcopy(until(lambda: list(filter(fits, self.messages)))[-1])

    def tap(self, message, label, user=ADA):
        """Return what only that user is then told."""
        action = self.buttons(message)[label] | {"action_ts": self._ts()}
        container = {"type": "message", "message_ts": message["ts"], "channel_id": CHANNEL}
        tap = {"type": "block_actions", "user": user, "container": container, "actions": [action]}
        return self.push("interactive", tap)

    def reply(self, to, text, user=ADA):
        """`text` is as Slack sends it, with its escapes and its brackets around links."""
        event = {"type": "message", "channel": CHANNEL, "user": user["id"], "text": text}
        event |= {"ts": self._ts(), "thread_ts": to["ts"]}
        self.event(event)
        return event

    def event(self, event):
        return self.push("events_api", {"type": "event_callback", "event": event})

    def push(self, kind, payload):
        envelope, before = {"envelope_id": uuid.uuid4().hex, "type": kind}, len(self.whispers)
        until(lambda: self.sockets)[-1].send(json.dumps(envelope | {"payload": payload}))
        until(lambda: envelope["envelope_id"] in self.acknowledged)
        return "\n".join(self.whispers[before:])

    def refresh(self):
        """Slack asks for a new connection every few hours."""
        until(lambda: self.sockets)
        self.sockets.pop().send(json.dumps({"type": "disconnect", "reason": "refresh_requested"}))

    def _ts(self):
        return f"1800000000.{next(self._numbers):06}"

    # The API.

    def _connected(self, socket):
        self._tickets.remove(socket.request.path.partition("ticket=")[2])  # each works once
        count = len(self.sockets) + 1 + self.other_connections
        with suppress(ConnectionClosed):
            socket.send(json.dumps({"type": "hello", "num_connections": count}))
            self.sockets.append(socket)
            for text in socket:
                self.acknowledged.append(json.loads(text)["envelope_id"])
        with suppress(ValueError):
            self.sockets.remove(socket)

    def answer(self, request):
        method = request.path.strip("/").replace(".", "_")
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            if token not in (BOT_TOKEN, APP_TOKEN):
                raise Refusal("invalid_auth")
            if (token == APP_TOKEN) != (method == "apps_connections_open"):
                raise Refusal("not_allowed_token_type")
            if not hasattr(self, f"api_{method}"):
                raise Refusal("unknown_method")
            return 200, {}, {"ok": True} | getattr(self, f"api_{method}")(**request.json)
        except Refusal as refusal:
            return 200, {}, {"ok": False, "error": str(refusal)}

    def api_apps_connections_open(self):
        self._tickets.add(ticket := uuid.uuid4().hex)
        port = self._socket_server.socket.getsockname()[1]
        return {"url": f"ws://127.0.0.1:{port}/link/?ticket={ticket}"}

    def api_chat_postMessage(self, channel, text="", blocks=(), attachments=(), **_):
        if channel.removeprefix("#") != CHANNEL:
            raise Refusal("channel_not_found")
        for each in attachments:  # as Apprise sends them
            blocks = [*blocks, *each.get("blocks", [{"type": "attachment", "text": each}])]
        self.messages.append({"ts": self._ts()} | _content(text, blocks))
        return {"channel": CHANNEL, "ts": self.messages[-1]["ts"]}

    def api_chat_update(self, channel, ts, text="", blocks=None):
        if not (found := [x for x in self.messages if (CHANNEL, x["ts"]) == (channel, ts)]):
            raise Refusal("message_not_found")
        if len(text) > 4000:
            raise Refusal("msg_too_long")
        found[0].update(_content(text, blocks or []))
        return {"channel": channel, "ts": ts}

    def api_chat_postEphemeral(self, channel, user, text, thread_ts=None):
        if channel != CHANNEL or user not in (ADA["id"], BOB["id"]):
            raise Refusal("user_not_in_channel")
        self.whispers.append(html.unescape(text))
        return {"message_ts": self._ts()}


def _content(text, blocks):
    if not (text or blocks):
        raise Refusal("no_text")
    sections = [x["text"]["text"] for x in blocks if x["type"] == "section"]
    rows = [x["elements"] for x in blocks if x["type"] == "actions"]
    valid = [len(blocks) <= 50, *(0 < len(x) <= 3000 for x in sections)]
    for row in rows:
        valid += [0 < len(row) == len({x["action_id"] for x in row}) <= 25]
        valid += [len(x["text"]["text"]) <= 75 and len(x["value"]) <= 2000 for x in row]
    if not all(valid):
        raise Refusal("invalid_blocks")
    return {"text": text, "blocks": blocks}
