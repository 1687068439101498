"""Starts and stops pollers as the channels in `policies/` change."""

import threading
from contextlib import suppress

from duly.celery.engine import Engine
from duly.chat import poller
from duly.chat.bots import Bot
from duly.chat.channels import ChatChannel, with_approvers
from duly.config.files import expand
from duly.errors import DefinitionError, Full, Unavailable, UsageError
from duly.extras import MissingExtra


class Pollers:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._running = engine, dict[str, poller.Poller]()
        self.stopping = threading.Event()

    def run(self) -> None:
        """Return once no channel has approvers."""
        served = None
        try:
            while served != {} and not self.stopping.wait(poller.CHECK_SECONDS / 4):
                with suppress(UsageError, Unavailable, Full):
                    channels = with_approvers(self._engine.config.settings)
                    if served != (wanted := {k: _expanded(x) for k, x in channels.items()}):
                        self._serve(channels)
                        served = wanted
        finally:
            for each in self._running.values():
                each.stop()

    def _serve(self, channels: dict[str, ChatChannel]) -> None:
        by_id: dict[str, dict[str, Bot]] = {}
        for name, channel in channels.items():
            try:
                bot = channel.bot(name)
                by_id.setdefault(bot.id, {})[name] = bot
            except (DefinitionError, MissingExtra) as error:
                poller.report(self._engine, name, str(error))
        for name in self._engine.ledger.notices.names(poller.NOTICE) - channels.keys():
            self._engine.ledger.notices.clear(poller.NOTICE + name)
        for gone in self._running.keys() - by_id.keys():
            self._running.pop(gone).stop()
        for key, bots in by_id.items():
            each = self._running.get(key) or poller.Poller(self._engine)
            each.serve(bots, {name: channels[name].approver_ids() for name in bots})
            if key not in self._running:
                self._running[key] = each
                each.start()


def _expanded(channel: ChatChannel) -> list[str]:
    texts = (channel.url, channel.app_token, channel.api, *channel.approvers)
    return [expand(text, "") for text in texts]
