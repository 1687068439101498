"""Adds the delivery stage to a job that sets `deliver`."""

from datetime import datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

from duly.celery.canvas import compile_canvas
from duly.config.needs import unset
from duly.config.schedules import Schedule
from duly.delivery.canvas import delivery_canvas
from duly.delivery.extensions import Channel
from duly.delivery.settings import DeliveryOptions, DeliverySettings
from duly.errors import DefinitionError
from duly.graph import Node
from duly.jobs.extensions import JobDefinition, JobExtension, Plan
from duly.jobs.settings import JobSettings

_SLOTS = 200  # how many coming slots are compared with quiet hours


class Deliveries(JobExtension):
    def check(self, job: JobDefinition) -> None:
        for name in job.policy.of(DeliveryOptions).deliver:
            if fault := job.settings.of(DeliverySettings).channel(name).job_fault(job.policy):
                raise DefinitionError(f"channel {name!r} {fault}.", option="deliver")

    def plan(self, job: JobDefinition, plan: Plan) -> None:
        options = job.policy.of(DeliveryOptions)
        plan.urgent, plan.muted = options.urgent, not options.alerts
        if not options.deliver:
            return
        (sending,) = compile_canvas(delivery_canvas(options), job.name)
        channels = _channels(job)
        strictest = min((x.host for x in channels), key=("same", "preferred", "any").index)
        for node in sending.branches[0]:
            node.host = strictest
        # Whether a channel needs approval is known only on the worker.
        if plan.has_followers:
            sending.branches[0].insert(-1, Node("milestone"))
            plan.holds_followers = True
        plan.delivery += [Node("milestone"), sending]
        plan.output_is_data |= any(channel.for_programs for channel in channels)

    def unset(self, job: JobDefinition) -> list[str]:
        return unset(_channels(job))

    def delay(self, job: JobDefinition, now: float) -> str | None:
        if job.policy.of(DeliveryOptions).urgent or not any(x.quiet for x in _channels(job)):
            return None
        return held_hours(job.policy, job.settings.of(DeliverySettings), now)

    def quiet_hours(self, settings: JobSettings, start: int, end: int) -> list[tuple[float, float]]:
        if not (quiet := settings.of(DeliverySettings).quiet):
            return []
        zone = ZoneInfo(quiet.tz or settings.tz)
        first = datetime.fromtimestamp(start, zone).date()
        days = (first + timedelta(n) for n in range(-1, (end - start) // 86_400 + 2))
        starts = (datetime.combine(day, quiet.start, zone).timestamp() for day in days)
        spans = ((at, quiet.ends(at, settings.tz)) for at in starts if at < end)
        return [
            (max(a, start), min(b.timestamp(), end))
            for a, b in spans
            if b and b.timestamp() > start
        ]


JOB_EXTENSIONS = [Deliveries()]


def _channels(job: JobDefinition) -> list[Channel]:
    names = job.policy.of(DeliveryOptions).deliver
    return [job.settings.of(DeliverySettings).channel(name) for name in names]


def held_hours(policy: Schedule, settings: DeliverySettings, now: float) -> str | None:
    """Say so, if quiet hours would hold the messages of any of a job's coming slots."""
    if not (quiet := settings.quiet):
        return None
    slots = list(islice(policy.slots(now), _SLOTS))
    held = sum(bool(quiet.ends(slot, settings.tz)) for slot in slots)
    # If they span less than a day, they may all fall inside quiet hours, or all outside.
    frequent = len(slots) == _SLOTS and slots[-1] - slots[0] < 86_400
    until = f"until {quiet.end:%H:%M} ({quiet.tz or settings.tz})"
    if held and held == len(slots) and not frequent:
        return f"its messages are held {until}"
    return f"its messages are held from {quiet.start:%H:%M} {until}" if held or frequent else None
