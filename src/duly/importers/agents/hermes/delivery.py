"""Where a Hermes Agent job reports: `origin`, `all`, `PLATFORM` or `PLATFORM:CHAT[:THREAD]`."""

import re
from collections.abc import Iterator

from duly.importers.agents import chats
from duly.importers.agents.hermes.models import Job
from duly.importers.agents.installation import Installation
from duly.importers.entry import Channel

_NOWHERE = ("", "local", "none", "[silent]", "silent")
_HOME = re.compile(r"([A-Z_]+)_HOME_(CHANNEL|ROOM|ADDRESS)")


def channels(targets: list[str], job: Job, hermes: Installation) -> list[Channel]:
    homes, origin = dict(_homes(hermes)), job.origin
    made_in = origin and chats.channel(origin.platform, origin.chat_id, origin.thread_id)
    found = []
    for target in (x.strip() for x in targets if x.strip().lower() not in _NOWHERE):
        platform, _, chat = target.partition(":")
        platform = platform.lower()
        if platform == "origin" and made_in and not made_in.is_unknown:
            found.append(made_in)
        elif platform in ("origin", "all") and homes:
            found += list(homes.values())[: 1 if platform == "origin" else None]
        elif not chat and platform in homes:
            found.append(homes[platform])
        elif not chat and origin and made_in and origin.platform == platform:
            found.append(made_in)
        elif thread := re.fullmatch(r"([\w-]+):([\d.]+)", chat):
            found.append(chats.channel(platform, thread[1], thread[2]))
        else:
            found.append(chats.channel(platform, chat))
    return list({channel.name: channel for channel in found}.values())


def _homes(hermes: Installation) -> Iterator[tuple[str, Channel]]:
    """Yield each platform's home chat. `/sethome` has written them to either file."""
    given = (hermes.config if isinstance(hermes.config, dict) else {}) | hermes.variables
    for key in sorted(map(str, given), key=lambda x: (not x.startswith("TELEGRAM"), x)):
        if (found := _HOME.fullmatch(key)) and given[key]:
            thread = given.get(f"{found[1]}_CRON_THREAD_ID") or given.get(f"{key}_THREAD_ID")
            yield found[1].lower(), chats.channel(found[1], given[key], thread)
