"""How a run's delivery appears in `duly show`, in `duly run --follow` and in a run's JSON."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from duly.cli.output import one_line, plain, time_text
from duly.delivery import progress
from duly.graph import Node
from duly.ledger import Ledger, RunRecord
from duly.operations.views import RunExtension, RunView, StepView

_ADVICE = {
    "held": "The work is done. `duly awake` sends the message now, if a worker is running.",
    "awaiting approval": "The work is done. `duly approve {}` sends the draft, which `duly inbox` shows.",
    "unknown": "The work is done. `duly inbox` asks whether to send the message again.",
    "retrying": "The work is done, and the sending is retried for as long as a worker is running.",
    "sending": "The work is done, and the message goes out in its turn.",
}


class _Delivery(RunExtension):
    field_types = {"delivery": progress.DeliveryView}

    def fields(self, ledger: Ledger, run: RunRecord, *, detailed: bool) -> Mapping[str, object]:
        delivery = progress.delivery_of(run)
        if detailed and "shadow" in run:
            delivery.unsent = progress.unsent(ledger, run)
        return {"delivery": delivery}

    def facts(self, run: RunView) -> Mapping[str, str]:
        return {"delivery": "; ".join(channel_lines(run))}

    def footer(self, run: RunView) -> Iterator[str]:
        return unsent_lines(run)

    def note(self, run: RunView) -> str | None:
        delivery = progress.of_view(run)
        return delivery.state if delivery.channels else None

    def approval_choices(self, branch: Node) -> tuple[str, str] | None:
        return ("send it", "send nothing") if branch.step == "duly.draft" else None

    def flatten_group(
        self, node: Node, rows: Callable[[], list[StepView]]
    ) -> list[StepView] | None:
        """Show the group that `deliver()` builds as plain stages: draft, approve and deliver."""
        if not node.through or (last := node.branches[0][-1]).step != "duly.deliver":
            return None
        draft, approval, send = rows()
        asked = approval.state not in ("pending", "skipped")
        # `draft` only decides whether to ask for approval, so it shows only if the run is stuck on it.
        stages = [
            (draft, "draft", not asked and draft.state in ("queued", "waiting", "failed")),
            (approval, "approve", asked),
            (send, f"deliver {', '.join(last.args[0])}", True),
        ]
        return [
            replace(row, label=label, depth=draft.depth, opens=None)
            for row, label, shown in stages
            if shown
        ]


RUN_EXTENSIONS = [_Delivery()]


def channel_lines(run: RunView) -> list[str]:
    return [f"{each.channel}: {_in_words(each)}" for each in progress.of_view(run).channels]


def advice(run: RunView) -> str | None:
    """Say what happens next to a run that has done its work and waits to deliver."""
    text = _ADVICE.get(progress.of_view(run).state) if run.state == "waiting" else None
    return text and text.format(run.id)


def unsent_lines(run: RunView) -> Iterator[str]:
    """Yield what a shadow run would have sent."""
    for message in progress.of_view(run).unsent:
        for number, part in enumerate(message["parts"], 1):
            which = f", part {number} of {len(message['parts'])}" * (len(message["parts"]) > 1)
            after = f", {message['reason']}" if message["reason"] else ""
            yield plain(f"\nwould send to {message['channel']}{which}{after}")
            yield textwrap.indent(plain(part).rstrip(), "  | ", lambda _: True)


def _in_words(each: progress.ChannelView) -> str:
    until = {"held": "until", "retrying": "next try"}.get(each.state)
    remarks = [
        each.state,
        0 < each.sent < each.parts and f"{each.sent} of {each.parts} parts sent",
        until and each.due_at and f"{until} {time_text(each.due_at)}",
        each.url,
        each.reason != each.channel and each.reason,
    ]
    return ", ".join(one_line(str(remark), 300) for remark in remarks if remark)
