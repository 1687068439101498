"""Turns the chat that a job reported to into a channel that reaches it with no runner between."""

import re
import shlex

from duly.importers.entry import Channel, fingerprint, slug

_LOCAL = ("", "last", "origin", "all", "cli", "websocket", "webchat", "bot-chat", "api_server")
_TELEGRAM = re.compile(r"(?:telegram:|tg:|group:|user:)*(-?\d+|@\w+)(?::(?:topic:)?(\d+))?")
_SLACK = re.compile(r"(?:slack:|channel:|user:)*(?:([CDGU][A-Z0-9]{6,})|#([\w-]{1,32}))")
_OPENCLAW_THREADS = {"slack", "telegram"}
_OPENCLAW = _OPENCLAW_THREADS | {"discord", "googlechat", "imessage", "matrix", "mattermost"}
_OPENCLAW |= {"msteams", "signal", "whatsapp", "feishu"}
_TAKES_URL = ". Its variable takes that chat's Apprise URL"
_PREFIXED = re.compile(f"({'|'.join(sorted(_OPENCLAW))}):(.+)", re.I)


def channel(
    platform: object, to: object = None, thread: object = None, bot: object = None
) -> Channel:
    """`bot` names one of several accounts on the platform."""
    platform, to, thread = str(platform or "").strip().lower(), str(to or "").strip(), thread or ""
    # Either may have both, as in "discord:123".
    if found := _PREFIXED.fullmatch(to if platform in ("", "last") else platform):
        platform, to = found[1].lower(), found[2] if platform in ("", "last") else to or found[2]
    to = to.removeprefix(f"{platform}:")
    to = to.removeprefix("channel:") if platform == "discord" else to
    if platform in _LOCAL and not (to and platform == ""):
        about = "the chat that it reported to, which the job does not name" + _TAKES_URL
        return Channel("chat", _table("${CHAT_URL}"), about, is_private=True, is_unknown=True)
    is_named = re.fullmatch(r"[a-z][a-z_-]*", platform)
    kind = slug(platform) if is_named else "chat"
    bot = "" if bot in (None, "default") else slug(str(bot))
    name = f"{kind}-{fingerprint(platform, to, str(thread), bot)[:6]}"
    name = name if to or bot or not is_named else kind
    token = _variable(kind, bot, "bot-token")
    about = " ".join(filter(None, [platform, to, f"(thread {thread})" * bool(thread)]))
    about += f", as the account {bot}" * bool(bot)
    if kind == "telegram" and (chat := _TELEGRAM.fullmatch(to)):
        topic = str(thread or chat[2] or "")
        url = f"tgram://{token}/{chat[1]}" + f":{topic}" * topic.isdecimal()
        return Channel(name, _table(url), about, is_private=chat[1].isdecimal())
    if kind == "slack" and (chat := _SLACK.fullmatch(to)):
        target = f"%2B{chat[1]}" if chat[1] else f"%23{chat[2]}"  # Apprise's +ID and #name
        target += f":{thread}" * bool(re.fullmatch(r"[\d.]+", str(thread)))
        return Channel(name, _table(f"slack://{token}/{target}"), about, to[:1] in "DU")
    if kind == "telegram" and not to:
        url = f"tgram://{token}/${{TELEGRAM_HOME_CHANNEL}}"
        return Channel(name, _table(url), "your home chat on telegram", is_private=True)
    about += _TAKES_URL
    return Channel(
        name, _table(_variable(name, "url")), about, is_private=bool(is_named and not to)
    )


def _variable(*parts: str) -> str:
    return "${" + re.sub(r"[^A-Z0-9]+", "_", "-".join(parts).upper()) + "}"


def _table(url: str) -> dict[str, object]:
    """Neither quiet hours nor an approval held these messages before, so none does now."""
    return {"url": url, "quiet": False, "public": False}


def through_openclaw(delivery: dict[str, object]) -> dict[str, object] | None:
    """Return a channel that calls `openclaw message send`, if the delivery names its chat."""
    flags = {"channel": "channel", "to": "target", "accountId": "account", "threadId": "thread-id"}
    given = {flag: delivery[key] for key, flag in flags.items() if delivery.get(key)}
    plain = all(isinstance(x, str | int) and str(x).isprintable() for x in given.values())
    chat = given.get("channel")
    if not plain or chat not in _OPENCLAW or "target" not in given or "://" in str(given["target"]):
        return None
    if "thread-id" in given and chat not in _OPENCLAW_THREADS:
        return None
    options = shlex.join(f"--{flag}={value}" for flag, value in given.items())
    return {"command": f'openclaw message send {options} --message="$(cat)"'}
