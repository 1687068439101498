"""One message a day: what ran, failed, waits and cost.

duly:summary   hash   since: when the last one was made. "OUTCOME JOB" -> its runs since then
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

from duly.budgets.accounts import WORKSPACE, Accounts
from duly.config.schedules import Schedule
from duly.delivery.settings import DeliverySettings
from duly.jobs import health
from duly.ledger import Ledger, scans
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script
from duly.operations import inbox
from duly.operations.formatting import cost_text, one_line

_KEY, _SCRIPT = "duly:summary", Script("summary", Reply)
_NAMED, _ITEMS = 10, 200  # how many of a kind are named, and how much of the inbox is read
_HEADINGS = {"succeeded": "Ran", "skipped": "Found no work", "failed": "Failed"}
_HEADINGS |= {"missed": "Missed", "cancelled": "Cancelled"}


def send_if_due(ledger: Ledger, settings: DeliverySettings) -> None:
    """After an outage there is one summary, for all the time since the last."""
    connection, now, at = ledger.connection, ledger.history.now(), settings.summary
    since = int(connection.call("HGET", _KEY, "since") or 0)
    if at is None:
        if since:
            connection.call("DEL", _KEY)
    elif not since:
        connection.run(_SCRIPT, {})
    elif since / 1000 > now + 86_400:  # the clock has been set back
        connection.run(_SCRIPT, {"since": since})
    elif (
        next(Schedule(cron=f"{at.minute} {at.hour} * * *", tz=settings.tz).slots(since / 1000))
        <= now
    ):
        counts = {k: int(x) for k, x in scans.fields(connection, _KEY).items() if k != "since"}
        zone = ZoneInfo(settings.tz)
        heading = f"Summary since {datetime.fromtimestamp(since / 1000, zone):%a %d %b, %H:%M}"
        today = datetime.fromtimestamp(now, zone).date()
        lines = [heading, *_runs(counts), *_troubles(ledger), _waits(ledger), _cost(ledger, today)]
        connection.run(_SCRIPT, {"since": since, "counts": counts, "text": "\n".join(lines)})


def _runs(counts: dict[str, int]) -> Iterator[str]:
    by_outcome: dict[str, Counter[str]] = defaultdict(Counter)
    for field, count in sorted(counts.items()):
        outcome, _, name = field.partition(" ")
        by_outcome[outcome][name] = count
    for outcome, heading in _HEADINGS.items():
        if by_outcome[outcome] or outcome in ("succeeded", "failed"):
            yield f"{heading}: {_counted(by_outcome[outcome])}"


def _troubles(ledger: Ledger) -> Iterator[str]:
    troubles = list(health.troubles(ledger).values())
    for trouble in troubles[:_NAMED]:
        yield f"Still {trouble.state}: {trouble.name} ({one_line(trouble.cause, 120)})"
    if more := len(troubles[_NAMED:]):
        yield f"{more:,} more jobs are in trouble; `duly list` has all"


def _waits(ledger: Ledger) -> str:
    items = inbox.page(ledger, 0, _ITEMS)
    asking = Counter(f"{item.name}'s {item.kind}" for item in items if item.kind != "alert")
    return f"Waits for you: {_counted(asking)}" + "; see `duly inbox`" * bool(asking)


def _cost(ledger: Ledger, today: date) -> str:
    days = {"yesterday": today - timedelta(1), "today": today}
    totals = {word: Accounts(ledger).so_far(WORKSPACE, day)["day"] for word, day in days.items()}
    return "Cost: " + ", ".join(
        f"{cost_text(x.cost, x.known)} {word}" for word, x in totals.items()
    )


def _counted(counts: Counter[str]) -> str:
    return listed(f"{name} ({n:,})" if n > 1 else name for name, n in counts.most_common())


def listed(names: Iterable[str], most: int = _NAMED) -> str:
    every = list(names)
    more = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more or "nothing"
