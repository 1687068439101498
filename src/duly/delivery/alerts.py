"""Turns the alerts that the ledger has posted into runs, which send them like any other message."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import product

from pydantic_core import to_json

from duly.agents.rules import current_rules
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.delivery.canvas import deliver
from duly.errors import Conflict, UsageError, worded
from duly.graph import Graph
from duly.ledger import Launch, Ledger, Record, notices
from duly.ledger.outbox import ALERT
from duly.policies import needs
from duly.secrets import storable


def dispatch(engine: Engine) -> list[str]:
    """Start runs for the alerts that are waiting, and return their ids.

    Critical ones go apart, and so does each channel: one that is broken must silence no other.
    With no channel there is nothing to add: they are in the inbox and the failure log already.
    """
    ledger, started = engine.ledger, []
    for batch, alerts in ledger.outbox.alerts():
        try:
            settings = current_rules().settings
        except UsageError:
            break  # they wait until the policies can be read
        channels = [x for x in settings.alert_channels if not needs.unset(settings.channels[x])]
        for (number, name), critical in product(enumerate(channels), (True, False)):
            chosen = (alert for alert in alerts if bool(alert.get("critical")) == critical)
            for suffix, message in _messages(ledger, chosen, own=settings.channels[name].own):
                chain = compile_canvas(deliver(name, urgent=critical), ALERT)
                launch = Launch(ALERT, Graph(engine.bind(chain, None)), to_json([[message], {}]))
                with suppress(Conflict):  # another scheduler was first, and worded it otherwise
                    run = f"{ALERT}@{batch}-{number}{'-critical' * critical}{suffix}"
                    started.append(ledger.runs.submit(launch, run))
    return started


def _messages(
    ledger: Ledger, alerts: Iterable[Record], *, own: bool
) -> Iterator[tuple[str, str | Record]]:
    """Yield messages with their ids' endings. A question goes alone, so that it can be withdrawn."""
    news = []
    for place, alert in enumerate(alerts):
        if not (text := _words(ledger, alert, own=own)):
            continue
        if alert["kind"] == "question" and alert.get("run"):
            yield f"-q{place}", {"text": text, "question": [alert["run"], alert["address"]]}
        else:
            news.append(text)
    if news:
        yield "", "\n\n".join(news)


def _words(ledger: Ledger, alert: Record, *, own: bool) -> str | None:
    lines, run = [f"{alert['name']}: {storable(alert['text'], 600)}"], alert.get("run")
    if alert["kind"] == "question" and run:
        address = alert["address"]
        step = ledger.history.fields(run, "step", [address]).get(address, {})
        if step.get("wait") != "person":
            return None  # it has been answered
        # Others who read the alerts must not get by this way what has yet to be approved.
        quoted = own and step["asks"] == "approval" and ledger.values.shown(run, step["input"])
        if isinstance(quoted, str):
            lines.append(storable(quoted.strip(), 1000))
        item = notices.item_id(run, address)
        lines.append(f"duly approve {item}, or duly reject {item}")
    elif run and (record := ledger.runs.find(run)):
        if error := ledger.values.read(run, record.get("error")):
            lines.append(storable(worded(error), 400))
        lines.append(f"duly {'retry' if 'worked' in record else 'show'} {run}")
    return "\n".join(lines)
