"""`slot_time()`: the one "now" of a run."""

from datetime import datetime
from zoneinfo import ZoneInfo

from duly.agents.meter import Meter
from duly.celery import registry
from duly.celery.flows import Flow


def slot_time() -> datetime:
    """Return the calling step's slot, or else when its run was made, in its job's zone.

    It is the same in every step and attempt, so a retry or a backfill reads the same days.
    """
    meter = Meter()
    run, flow = meter.outermost, registry.tasks.get(meter.outermost["name"])
    declared = flow.job.tz if isinstance(flow, Flow) and flow.job else None
    zone = meter.rules.tables.get(run["name"], {}).get("tz") or declared or meter.settings.tz
    return datetime.fromtimestamp(run.get("slot") or run["created"] / 1000, ZoneInfo(zone))
