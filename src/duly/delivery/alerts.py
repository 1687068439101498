"""Turns the alerts that the ledger has posted into runs, which send them like any other message."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from pydantic_core import to_json

from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.config import needs
from duly.delivery import summary
from duly.delivery.canvas import deliver
from duly.delivery.outbox import ALERT, Outbox
from duly.delivery.settings import DeliverySettings
from duly.errors import Conflict, UsageError, format_error
from duly.graph import Graph
from duly.ledger import Ledger, NewRun, notices
from duly.ledger.records import ALERT_PRIORITY, Notice
from duly.operations import inbox
from duly.operations.formatting import adds_to
from duly.secrets import storable

_PARAGRAPHS, _NAMES = 20, 50  # in one message, and in one of its paragraphs


def summarise(engine: Engine) -> None:
    with suppress(UsageError):  # it waits until the policies can be read
        summary.send_if_due(engine.ledger, engine.config.settings.of(DeliverySettings))


def dispatch(engine: Engine) -> list[str]:
    """Start runs for the alerts that are waiting, and return their ids.

    Critical alerts get runs of their own, to pass quiet hours. So does each channel, so that a
    broken one holds up no other. With no channel, alerts are only in the inbox and the failure log.
    """
    ledger, started = engine.ledger, []
    for batch, alerts in Outbox(ledger.connection).alerts():
        try:
            settings = engine.config.settings.of(DeliverySettings)
        except UsageError:
            break  # they wait until the policies can be read
        channels = [x for x in settings.alert_channels if not needs.unset(settings.channels[x])]
        for (number, name), critical in product(enumerate(channels), (True, False)):
            chosen = (alert for alert in alerts if bool(alert.get("critical")) == critical)
            for suffix, message in _messages(ledger, chosen, own=settings.channels[name].own):
                chain = compile_canvas(deliver(name, urgent=critical), ALERT)
                new_run = NewRun(ALERT, Graph(engine.bind(chain, None)), to_json([[message], {}]))
                new_run.priority = ALERT_PRIORITY
                with suppress(Conflict):  # another scheduler was first, and worded it otherwise
                    run = f"{ALERT}@{batch}-{number}{'-critical' * critical}{suffix}"
                    started.append(ledger.runs.submit(new_run, run))
    return started


@dataclass
class _Paragraph:
    names: list[str]
    text: str
    command: str | None  # that tells more, if it is about one name

    def __str__(self) -> str:
        command = "duly list" if self.command and self.names[1:] else self.command
        return "\n".join(
            filter(None, [f"{summary.listed(self.names, _NAMES)}: {self.text}", command])
        )


def _messages(
    ledger: Ledger, alerts: Iterable[Notice], *, own: bool
) -> Iterator[tuple[str, object]]:
    """Yield each run id's suffix and message. A question goes alone, so it can be withdrawn."""
    others, repeats = list[Notice](), None
    for index, alert in enumerate(alerts):
        if alert["kind"] == "summary":
            yield f"-s{index}", storable(alert["text"], 10_000)
        elif alert["kind"] == "question" and (run := alert.get("run")):
            if repeats is None:
                repeats = {entry for rest in inbox.repeats(ledger).values() for entry in rest}
            text = (run, alert["address"]) not in repeats and _question(ledger, alert, own=own)
            if text:
                yield f"-q{index}", {"text": text, "question": [run, alert["address"]]}
        else:
            others.append(alert)
    if paragraphs := _paragraphs(ledger, others):
        texts = list(map(str, paragraphs[:_PARAGRAPHS]))
        if rest := dict.fromkeys(name for x in paragraphs[_PARAGRAPHS:] for name in x.names):
            texts.append(f"There is news of {summary.listed(rest, _NAMES)} too.\nduly inbox")
        yield "", "\n\n".join(texts)


def _paragraphs(ledger: Ledger, alerts: list[Notice]) -> list[_Paragraph]:
    """What is the same for several jobs is said once, with all their names."""
    runs = {x["id"]: x for x in ledger.history.records([x["run"] for x in alerts if "run" in x])}
    paragraphs, first_with, named = list[_Paragraph](), dict[str, _Paragraph](), set[str]()
    for alert in alerts:
        name, text, command = alert["name"], storable(alert["text"], 900), None
        if text.startswith(f"{name} "):
            text = f"it{text.removeprefix(name)}"
        if run := runs.get(alert.get("run", "")):
            error = ledger.values.read(run["id"], run.get("error"))
            if error and adds_to(text, said := storable(format_error(error), 400)):
                text += f"\n{said}"
            elif error and error["type"] not in text:
                text += f" ({error['type']})"
            if run["id"] not in text:
                command = f"duly {'retry' if 'worked' in run else 'show'} {run['id']}"
        # A job's second alert keeps its place, or a failure could come before the recovery that it followed.
        if text in first_with and name not in named:
            first_with[text].names.append(name)
        else:
            paragraphs.append(_Paragraph([name], text, command))
            first_with.setdefault(text, paragraphs[-1])
        named.add(name)
    return paragraphs


def _question(ledger: Ledger, alert: Notice, *, own: bool) -> str | None:
    run, address = alert["run"], alert["address"]
    step = ledger.history.step(run, address)
    if step.get("wait") != "person":
        return None  # it has been answered
    lines = [f"{alert['name']}: {storable(alert['text'], 600)}"]
    # Only the owner's channel gets the draft, or an alert would publish it unapproved.
    quoted = own and step["asks"] == "approval" and ledger.values.shown(run, step["input"])
    if isinstance(quoted, str):
        lines.append(storable(quoted.strip(), 1000))
    item = notices.item_id(run, address)
    return "\n".join([*lines, f"duly approve {item}, or duly reject {item}"])
