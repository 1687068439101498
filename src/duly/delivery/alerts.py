"""Turns the alerts that the ledger has posted into runs, which send them like any other message."""

from contextlib import suppress

from pydantic_core import to_json

from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.delivery.canvas import deliver
from duly.errors import Conflict, UsageError
from duly.graph import Graph
from duly.ledger import Launch, Ledger, Record, notices
from duly.policies import needs
from duly.policies.channels import DeliverySettings
from duly.policies.settings import read_settings
from duly.secrets import storable

NAME = "duly.alert"  # of their runs; lua/lib/waits.lua knows it


def dispatch(engine: Engine) -> list[str]:
    """Start a run for the alerts that are waiting, and one for the critical ones. Return the ids.

    With no channel there is nothing to add: they are in the inbox and the failure log already.
    """
    ledger, started = engine.ledger, []
    for batch, alerts in ledger.outbox.alerts():
        try:
            settings = read_settings(engine.workspace) if engine.workspace else DeliverySettings()
        except UsageError:
            break  # they wait until the policies can be read
        channels = [x for x in settings.alert_channels if not needs.unset(settings.channels[x])]
        for critical in (True, False) if channels else ():
            chosen = [alert for alert in alerts if bool(alert.get("critical")) == critical]
            if text := "\n\n".join(filter(None, (_words(ledger, alert) for alert in chosen))):
                chain = compile_canvas(deliver(*channels, urgent=critical), NAME)
                launch = Launch(NAME, Graph(engine.bind(chain, None)), to_json([[text], {}]))
                with suppress(Conflict):  # another scheduler was first, and worded it otherwise
                    run = f"{NAME}@{batch}{'-critical' * critical}"
                    started.append(ledger.runs.submit(launch, run))
    return started


def _words(ledger: Ledger, alert: Record) -> str | None:
    lines, run = [f"{alert['name']}: {storable(alert['text'], 600)}"], alert.get("run")
    if alert["kind"] == "question" and run:
        address = alert["address"]
        step = ledger.history.fields(run, "step", [address]).get(address, {})
        if step.get("wait") != "person":
            return None  # it has been answered
        if step["asks"] == "approval" and isinstance(
            x := ledger.values.read(run, step["input"]), str
        ):
            lines.append(storable(x.strip(), 1000))
        item = notices.item_id(run, address)
        lines.append(f"duly approve {item}, or duly reject {item}")
    elif run and (record := ledger.runs.find(run)):
        if error := ledger.values.read(run, record.get("error")):
            lines.append(storable(f"{error['type']}: {error['message']}", 400))
        lines.append(f"duly {'retry' if 'worked' in record else 'show'} {run}")
    return "\n".join(lines)
