"""Telegram's Bot API, with long polling: https://core.telegram.org/bots/api"""

from collections.abc import Iterator
from functools import partial
from typing import Any

from duly.chat.bots import Contested, Update
from duly.delivery import outcomes
from duly.delivery.extensions import MaybeSent, NotSent
from duly.errors import DefinitionError

POLL_SECONDS = 25  # less than a request waits for its answer
_KINDS = ["callback_query", "message", "edited_message"]
_TOAST = 200  # characters of the answer to a tap


class Telegram:
    service = "Telegram"

    def __init__(self, channel: str, plugin: Any) -> None:
        """`plugin` is Apprise's, which has read the channel's URL."""
        if len(plugin.targets) != 1:
            raise DefinitionError(
                f"Channel {channel!r} has `approvers`, so its `url` must name one chat, as in "
                "tgram://TOKEN/CHAT."
            )
        self.id = f"telegram-{plugin.bot_token.partition(':')[0]}"
        self._url = f"{plugin.notify_url}{plugin.bot_token}"
        chat, topic = plugin.targets[0]
        self._where = {"chat_id": chat, "disable_notification": bool(plugin.silent)}
        self._where |= {"message_thread_id": topic} if topic else {}

    def post(self, text: str, buttons: dict[str, str]) -> str:
        return _name(self._call("sendMessage", **self._where, **_content(text, buttons)))

    def edit(self, message: str, text: str, buttons: dict[str, str]) -> None:
        chat, number = map(int, message.split(":"))
        try:
            self._call(
                "editMessageText", chat_id=chat, message_id=number, **_content(text, buttons)
            )
        except NotSent as refusal:
            if "message is not modified" not in str(refusal):
                raise

    def updates(self) -> Iterator[Update | bool]:
        found: list[dict[str, Any]] = []
        while True:
            # An offset confirms all before it. It is not kept any longer than that, because after a
            # week with no updates Telegram numbers the next one at random.
            offset = {"offset": found[-1]["update_id"] + 1} if found else {}
            found = self._call("getUpdates", timeout=POLL_SECONDS, allowed_updates=_KINDS, **offset)
            yield from filter(None, map(self._read, found))
            yield not found  # another poller would have cut a whole wait short

    def _read(self, update: dict[str, Any]) -> Update | None:
        if tap := update.get("callback_query"):
            given, message, reply = tap, tap.get("message"), None
            button, tell = tap.get("data"), partial(self._answer, tap["id"])
        else:
            given = update.get("message") or update.get("edited_message") or {}
            message, reply = given.get("reply_to_message"), given.get("text", "")
            rows = (message or {}).get("reply_markup", {}).get("inline_keyboard") or [[{}]]
            button, tell = rows[0][0].get("callback_data"), partial(self._reply, given)
        if not message or not (user := given.get("from")):
            return None
        name = " ".join(filter(None, (user.get("first_name"), user.get("last_name"))))
        number = str(update["update_id"])
        return Update(number, str(user["id"]), name, _name(message), button, reply, tell)

    def _answer(self, tap: str, text: str) -> None:
        short = text.encode("utf-16-le")[: 2 * _TOAST].decode("utf-16-le", "ignore")
        self._call("answerCallbackQuery", callback_query_id=tap, text=short)

    def _reply(self, to: dict[str, Any], text: str) -> None:
        about = {"message_id": to["message_id"]}
        self._call("sendMessage", chat_id=to["chat"]["id"], reply_parameters=about, text=text)

    def _call(self, method: str, **fields: object) -> Any:
        response = outcomes.request("POST", f"{self._url}/{method}", json=fields)
        if response.status_code == 409 and method == "getUpdates":
            has_webhook = "webhook" in response.text.lower()
            raise Contested(
                "its bot has a webhook set, so Telegram sends the taps there. Give duly a bot of "
                "its own, or remove the webhook with Telegram's deleteWebhook"
                if has_webhook
                else "another program polls its bot, and Telegram allows one. Give duly a bot of "
                "its own, or stop that program"
            )
        if failure := outcomes.of_response(response):
            raise failure
        try:
            return response.json()["result"]
        except (ValueError, LookupError, TypeError):
            raise MaybeSent("its answer is not Telegram's") from None


def _content(text: str, buttons: dict[str, str]) -> dict[str, object]:
    """With no `parse_mode`, nothing in the text is markup."""
    row = [{"text": label, "callback_data": data} for data, label in buttons.items()]
    return {
        "text": text,
        "reply_markup": {"inline_keyboard": [row] if row else []},
        "link_preview_options": {"is_disabled": True},
    }


def _name(message: dict[str, Any]) -> str:
    return f"{message['chat']['id']}:{message['message_id']}"
