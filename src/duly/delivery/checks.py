"""What can be told of a job's deliveries before it runs."""

from itertools import islice

from duly.errors import DefinitionError
from duly.policies.jobs import JobPolicy
from duly.policies.settings import Settings

_SLOTS = 200


def check_delivery(policy: JobPolicy, settings: Settings) -> None:
    for name in policy.deliver:
        if settings.channel(name).pull_request and not (policy.capsule and policy.capsule.repo):
            error = DefinitionError(
                f"channel {name!r} opens a pull request, so the job needs a worktree: "
                'capsule = { repo = "PATH" }.'
            )
            error.option = "deliver"
            raise error


def holding(policy: JobPolicy, settings: Settings, now: float) -> str | None:
    """Say so, if quiet hours will hold the messages of any of a job's coming slots."""
    people = any(settings.channel(name).keeps_quiet for name in policy.deliver)
    return held_hours(policy, settings, now) if people and not policy.urgent else None


def held_hours(policy: JobPolicy, settings: Settings, now: float) -> str | None:
    if not (quiet := settings.quiet):
        return None
    slots = list(islice(policy.slots(now), _SLOTS))
    held = sum(bool(quiet.ends(slot, settings.tz)) for slot in slots)
    # So many slots within a day may not have reached the night, or left it.
    frequent = len(slots) == _SLOTS and slots[-1] - slots[0] < 86_400
    until = f"until {quiet.end:%H:%M} ({quiet.tz or settings.tz})"
    if held and held == len(slots) and not frequent:
        return f"its messages are held {until}"
    return f"its messages are held from {quiet.start:%H:%M} {until}" if held or frequent else None
