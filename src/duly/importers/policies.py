"""The channels and providers that imported jobs need, and that `policies/` does not have yet."""

import shutil
from collections import Counter

from duly.config.needs import unset
from duly.config.settings import Settings
from duly.delivery.settings import DeliverySettings
from duly.importers.entry import Channel, Entry
from duly.jobs.toml_text import table_text

_ALERTS = Channel("alerts", {"url": "${ALERTS_URL}"}, "an Apprise URL that reaches you")


class NewPolicies:
    def __init__(self, settings: Settings) -> None:
        self._delivery = settings.of(DeliverySettings)
        self._providers = getattr(settings, "providers", {})
        self._tables: dict[tuple[str, str], dict[str, object]] = {}
        self._about: dict[str, list[str]] = {}
        self._has_openclaw = bool(shutil.which("openclaw"))
        self._alerts: Counter[str] = Counter()  # each channel's claim to get the alerts
        self._channels: dict[str, Channel] = {}

    def add(self, entry: Entry, notes: list[str]) -> list[str]:
        """Take what a job needs, and return the names of the channels that it delivers to."""
        for name, table in entry.providers.items():
            if name not in self._providers:
                self._tables.setdefault(("providers", name), table)
        names = [x for channel in entry.channels for x in self._deliver_to(channel, notes)]
        for channel in entry.alert_channels:
            self._channels.setdefault(channel.name, channel)
            self._alerts[channel.name] += 10**12
            notes.append(
                f"Its failures went to {channel.about}. They now go where the workspace's alerts do."
            )
        return list(dict.fromkeys(names))

    def _deliver_to(self, channel: Channel, notes: list[str]) -> list[str]:
        own = [name for name, x in self._delivery.channels.items() if x.own and x.takes_alerts]
        if channel.is_unknown and own and channel.name not in self._delivery.channels:
            notes.append(f"It does not name its chat, so it delivers to your own channel {own[0]}.")
            return own[:1]
        self._add_channel(channel)
        notes.append(f"It delivers to the channel {channel.name}: {channel.about}.")
        if "webhook" not in channel.table:
            self._alerts[channel.name] += 10**6 if channel.is_private else 1
        return [channel.name]

    def _add_channel(self, channel: Channel) -> None:
        self._channels.setdefault(channel.name, channel)
        if channel.name in self._delivery.channels or channel.name in self._about:
            return
        table, self._about[channel.name] = channel.table, [channel.about]
        # OpenClaw has the credentials that duly lacks, so while it is here the job can deliver.
        if channel.through_openclaw and self._has_openclaw and unset(table):
            url = f'To do without OpenClaw, replace `command` by url = "{table["url"]}"'
            table, self._about[channel.name] = channel.through_openclaw, [channel.about, url]
            table = table | {"quiet": False}
        self._tables["channels", channel.name] = dict(table)

    def choose_alerts(self) -> str | None:
        """If no channel gets alerts, have the one that the old runner told of failures get them."""
        if self._delivery.alert_channels or self._delivery.alerts is not None:
            return None
        new = (
            name for name, _ in self._alerts.most_common() if name not in self._delivery.channels
        )
        channel = self._channels.get(next(new, ""), _ALERTS)
        if channel.name in self._delivery.channels:
            return None
        self._add_channel(channel)
        self._tables["channels", channel.name]["own"] = True
        return channel.name

    def text(self) -> str:
        tables = (
            f"[{kind}.{table_text(name, table, self._about.get(name, []))[1:]}"
            for (kind, name), table in self._tables.items()
        )
        return "\n\n".join(tables)
