"""Turns a job's delivery to a chat into a channel that calls `openclaw message send`."""

import shlex

from duly.importers.entry import fingerprint

_WITH_THREADS = {"slack", "telegram"}
_CHATS = _WITH_THREADS | {"discord", "googlechat", "imessage", "matrix", "mattermost", "msteams"}
_CHATS |= {"signal", "whatsapp"}
_FLAGS = {"channel": "channel", "to": "target", "accountId": "account", "threadId": "thread-id"}


def channel_for(delivery: dict[str, object]) -> tuple[str, dict[str, object]] | None:
    """Return the channel's name and table, unless only OpenClaw's sessions know where the message went."""
    given = {flag: delivery[key] for key, flag in _FLAGS.items() if delivery.get(key)}
    plain = all(isinstance(x, str | int) and str(x).isprintable() for x in given.values())
    chat = given.get("channel")
    if not plain or chat not in _CHATS or "target" not in given or "://" in str(given["target"]):
        return None
    if "thread-id" in given and chat not in _WITH_THREADS:
        return None
    flags = shlex.join(f"--{flag}={value}" for flag, value in given.items())
    command = f'openclaw message send {flags} --message="$(cat)"'
    return f"{chat}-{fingerprint(flags)[:6]}", {"command": command, "quiet": True}
