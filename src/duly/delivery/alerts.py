"""Turns the alerts that the ledger has posted into runs, which send them like any other message."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product

from pydantic_core import to_json

from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.config import needs
from duly.delivery import summary
from duly.delivery.canvas import deliver
from duly.delivery.extensions import Channel, ItemRef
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
_ALONE = 10  # failures that get a message each, with its buttons. More at once are one outage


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
            for suffix, message in _messages(ledger, chosen, settings.channels[name]):
                key = f"{batch}-{number}{'-critical' * critical}{suffix}"
                started += _start(engine, name, message, key, urgent=critical)
    return started


def ask(engine: Engine, channel: str, item: inbox.Item, key: str) -> None:
    """Send one channel a step's question, which has had no alert. One key sends one message."""
    alert = Notice(kind="question", name=item.name, text=item.question, address=item.address)
    alert["run"] = item.run or ""
    if message := _question(engine.ledger, alert, own=False):
        _start(engine, channel, message, key, urgent=False)


def _start(engine: Engine, channel: str, message: object, key: str, *, urgent: bool) -> list[str]:
    """A message is text, or has `text`, the `runs` that it quotes, and any `items` to answer."""
    if isinstance(message, dict):
        message = message | {"channel": channel}
    chain = compile_canvas(deliver(channel, urgent=urgent), ALERT)
    new_run = NewRun(ALERT, Graph(engine.bind(chain, None)), to_json([[message], {}]))
    new_run.priority = ALERT_PRIORITY
    try:
        return [engine.ledger.runs.submit(new_run, f"{ALERT}@{key}")]
    except Conflict:  # another scheduler was first, and worded it otherwise
        return []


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
    ledger: Ledger, alerts: Iterable[Notice], channel: Channel
) -> Iterator[tuple[str, object]]:
    """Yield each run id's suffix and message. A question goes alone, so it can be withdrawn."""
    others, repeats = dict[int, Notice](), None
    for index, alert in enumerate(alerts):
        if alert["kind"] == "summary":
            yield f"-s{index}", storable(alert["text"], 10_000)
        elif alert["kind"] == "question" and (run := alert.get("run")):
            if repeats is None:
                repeats = {entry for rest in inbox.repeats(ledger).values() for entry in rest}
            is_first = (run, alert["address"]) not in repeats
            if message := is_first and _question(ledger, alert, own=channel.own):
                yield f"-q{index}", message
        else:
            others[index] = alert
    found = ((index, _answerable(ledger, alert)) for index, alert in others.items())
    items = dict(islice(((index, x) for index, x in found if x), _PARAGRAPHS))
    if channel.has_buttons:
        for index, item in items.items() if len(items) <= _ALONE else ():
            alone = [others.pop(index)]
            text = str(_paragraphs(ledger, alone)[0])
            yield f"-i{index}", {"text": text, "items": [item], "runs": _runs(alone)}
        items = {}
    if paragraphs := _paragraphs(ledger, list(others.values())):
        texts = list(map(str, paragraphs[:_PARAGRAPHS]))
        if rest := dict.fromkeys(name for x in paragraphs[_PARAGRAPHS:] for name in x.names):
            texts.append(f"There is news of {summary.listed(rest, _NAMES)} too.\nduly inbox")
        about = {"items": list(dict.fromkeys(items.values())), "runs": _runs(others.values())}
        yield "", {"text": "\n\n".join(texts), **about}


def _runs(alerts: Iterable[Notice]) -> list[str]:
    return list(dict.fromkeys(alert["run"] for alert in alerts if "run" in alert))


def _answerable(ledger: Ledger, alert: Notice) -> ItemRef | None:
    """Return an alert's item, if a person can do more about it than dismiss it."""
    if not (key := alert.get("key")) or not (item := inbox.at(ledger, (key, notices.ADDRESS))):
        return None
    run = ledger.runs.find(item.run) if item.run else None
    if item.kind == "alert" and not (run and run["state"] == "failed"):
        return None
    return ItemRef(key, notices.ADDRESS, item.version)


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


def _question(ledger: Ledger, alert: Notice, *, own: bool) -> dict[str, object] | None:
    run, address = alert["run"], alert["address"]
    if not (item := inbox.at(ledger, (run, address))):
        return None  # it has been answered
    lines = [f"{alert['name']}: {storable(alert['text'], 600)}"]
    # Only the owner's channel gets the draft, or an alert would publish it unapproved.
    if own and isinstance(item.draft, str):
        lines.append(storable(item.draft.strip(), 1000))
    text = "\n".join([*lines, f"duly approve {item.id}, or duly reject {item.id}"])
    about = ItemRef(run, address, item.version)
    return {"text": text, "question": [run, address], "items": [about], "runs": [run]}
