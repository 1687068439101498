"""Says how far a run's messages have come, and what a shadow run would have sent."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import click

from duly.cli.output import one_line, plain, time_text

if TYPE_CHECKING:
    from duly.operations.history.deliveries import ChannelView
    from duly.operations.history.views import RunView

_ADVICE = {
    "held": "The work is done. `duly awake` sends the message now, if a worker is running.",
    "awaiting approval": "The work is done. `duly approve {}` sends the draft, which `duly inbox` shows.",
    "unknown": "The work is done. `duly inbox` asks whether to send the message again.",
    "retrying": "The work is done, and the sending is retried for as long as a worker is running.",
    "sending": "The work is done, and the message goes out in its turn.",
}


def lines(run: RunView) -> list[str]:
    return [f"{each.channel}: {_in_words(each)}" for each in run.delivery.channels]


def advice(run: RunView) -> str | None:
    text = _ADVICE.get(run.delivery.state) if run.state == "waiting" else None
    return text and text.format(run.id)


def print_unsent(run: RunView) -> None:
    for message in run.delivery.unsent:
        for number, part in enumerate(message["parts"], 1):
            which = f", part {number} of {len(message['parts'])}" * (len(message["parts"]) > 1)
            after = f", {message['reason']}" if message["reason"] else ""
            click.echo(plain(f"\nwould send to {message['channel']}{which}{after}"))
            click.echo(textwrap.indent(plain(part).rstrip(), "  | ", lambda _: True))


def _in_words(each: ChannelView) -> str:
    until = {"held": "until", "retrying": "next try"}.get(each.state)
    remarks = [
        each.state,
        0 < each.sent < each.parts and f"{each.sent} of {each.parts} parts sent",
        until and each.due_at and f"{until} {time_text(each.due_at)}",
        each.url,
        each.reason != each.channel and each.reason,
    ]
    return ", ".join(one_line(str(remark), 300) for remark in remarks if remark)
