"""Telegram's Bot API on loopback, as far as buttons need it. It refuses what Telegram refuses.

with Telegram() as telegram:
    site.write("policies/chat.toml", telegram.channel())
    card = telegram.wait_for("Send this")       # a message that has buttons
    assert "Approved" in telegram.told(telegram.tap(card, "Approve"))
"""

import copy
import html
import itertools
import json
import re
import threading
from urllib.parse import parse_qsl

from support import until
from support.receivers import Receiver

TOKEN, CHAT = "123456:stand-in-token", 42
ADA = {"id": 42, "is_bot": False, "first_name": "Ada"}
BOB = {"id": 77, "is_bot": False, "first_name": "Bob"}
_TAGS = {"b", "strong", "i", "em", "u", "ins", "s", "strike", "del", "a", "code", "pre"}
_TAGS |= {"span", "tg-spoiler", "tg-emoji", "blockquote"}


class Refusal(Exception):
    def __init__(self, description, status=400, **parameters):
        prefix = "Bad Request: " * (status == 400)
        self.body = {"ok": False, "error_code": status, "description": prefix + description}
        self.body |= {"parameters": parameters} if parameters else {}


def size(text):
    return len(text.encode("utf-16-le")) // 2


class Telegram(Receiver):
    def __init__(self):
        self.messages, self.pending, self.answers, self.refused = [], [], {}, []
        self.webhook = None
        self.floods = {}  # for a method, how many of its next calls get 429
        self._numbers, self._poll, self._taps = itertools.count(100), None, set()
        self._allowed, self._changed = None, threading.Condition()
        super().__init__()

    def channel(self, name="me", approvers=(ADA,), chat=CHAT):
        users = [str(user["id"]) for user in approvers]
        return (
            f'[channels.{name}]\nurl = "tgram://{TOKEN}/{chat}"\napi = "{self.url}"\n'
            f"approvers = {json.dumps(users)}\nquiet = false\n"
        )

    # What people do and see.

    @staticmethod
    def buttons(message):
        rows = message.get("reply_markup", {}).get("inline_keyboard", [])
        return {button["text"]: button["callback_data"] for row in rows for button in row}

    def wait_for(self, text, buttons=True):
        """Return the latest message with this text, as it is now. It does not follow edits."""

        def fits(message):
            return text in message["text"] and bool(self.buttons(message)) == buttons

        return copy.deepcopy(until(lambda: list(filter(fits, self.messages)))[-1])

    def tap(self, message, label, user=ADA):
        tap = {"id": str(next(self._numbers)), "from": user, "chat_instance": "1"}
        self._taps.add(tap["id"])
        self._push(
            "callback_query", tap | {"message": message, "data": self.buttons(message)[label]}
        )
        return tap["id"]

    def told(self, tap):
        return until(lambda: self.answers.get(tap))

    def reply(self, to, text, user=ADA, kind="message"):
        message = {"message_id": next(self._numbers), "from": user, "chat": to["chat"], "date": 1}
        self._push(kind, message | {"reply_to_message": to} | ({"text": text} if text else {}))

    def _push(self, kind, content):
        with self._changed:
            if not self._allowed or kind in self._allowed:
                self.pending.append({"update_id": next(self._numbers), kind: content})
                self._changed.notify_all()

    @property
    def is_polled(self):
        return self._poll is not None

    def __exit__(self, *_):
        with self._changed:
            self._poll = None
            self._changed.notify_all()
        super().__exit__()

    # The API.

    def answer(self, request):
        token, _, method = request.path.removeprefix("/bot").partition("/")
        is_json = "json" in request.headers.get("Content-Type", "")
        fields = request.json if is_json else dict(parse_qsl(request.body.decode()))
        try:
            if token != TOKEN:
                raise Refusal("Unauthorized", 401)
            if self.floods.get(method):
                self.floods[method] -= 1
                raise Refusal("Too Many Requests: retry after 1", 429, retry_after=1)
            if not hasattr(self, f"api_{method}"):
                raise Refusal("Not Found", 404)
            with self._changed:
                result = copy.deepcopy(getattr(self, f"api_{method}")(**fields))
            return 200, {}, {"ok": True, "result": result}
        except Refusal as refusal:
            self.refused.append(refusal.body["description"])
            return refusal.body["error_code"], {}, refusal.body

    def api_getUpdates(self, offset=0, timeout=0, allowed_updates=None):
        if self.webhook:
            raise Refusal("Conflict: can't use getUpdates method while webhook is active", 409)
        self._allowed = self._allowed if allowed_updates is None else allowed_updates
        self.pending[:] = [x for x in self.pending if x["update_id"] >= offset]
        self._poll = mine = object()
        self._changed.notify_all()
        self._changed.wait_for(lambda: self.pending or self._poll is not mine, timeout)
        if self._poll is not mine:  # it is the earlier poll that is refused
            raise Refusal("Conflict: terminated by other getUpdates request", 409)
        self._poll = None
        return self.pending[:100]

    def api_sendMessage(self, chat_id, text, reply_markup=None, parse_mode=None, **_):
        message = {"message_id": next(self._numbers), "chat": {"id": int(chat_id)}, "date": 1}
        self.messages.append(message | _content(text, reply_markup, parse_mode))
        return self.messages[-1]

    def api_editMessageText(
        self, chat_id, message_id, text, reply_markup=None, parse_mode=None, **_
    ):
        named = (chat_id, message_id)
        found = [x for x in self.messages if (x["chat"]["id"], x["message_id"]) == named]
        if not found:
            raise Refusal("message to edit not found")
        if found[0] | (content := _content(text, reply_markup, parse_mode)) == found[0]:
            raise Refusal("message is not modified")
        found[0].update(content)
        return found[0]

    def api_answerCallbackQuery(self, callback_query_id, text=""):
        if size(text) > 200:
            raise Refusal("MESSAGE_TOO_LONG")
        if callback_query_id not in self._taps:
            raise Refusal("query is too old and response timeout expired or query ID is invalid")
        self._taps.remove(callback_query_id)
        self.answers[callback_query_id] = text
        return True


def _content(text, reply_markup, parse_mode):
    if parse_mode == "HTML":
        text = _without_markup(text)
    elif parse_mode and any(len(re.findall(rf"(?<!\\)[{x}]", text)) % 2 for x in "*_`"):
        raise Refusal("can't parse entities: can't find end of the entity")
    if not text.strip():
        raise Refusal("message text is empty")
    if size(text) > 4096:
        raise Refusal("message is too long")
    rows = (reply_markup or {}).get("inline_keyboard", [])
    if not all(1 <= len(x["callback_data"].encode()) <= 64 for row in rows for x in row):
        raise Refusal("BUTTON_DATA_INVALID")
    return {"text": text.strip(), "reply_markup": {"inline_keyboard": rows}}


def _without_markup(text):
    opened = []
    for closes, tag in re.findall(r"<(/?)([\w-]*)", text):
        if tag not in _TAGS or (closes and opened[-1:] != [tag]):
            raise Refusal(f'can\'t parse entities: unsupported or unmatched tag "{tag}"')
        opened = opened[:-1] if closes else [*opened, tag]
    if opened:
        raise Refusal("can't parse entities: can't find end tag")
    return html.unescape(re.sub(r"<[^>]*>", "", text))
