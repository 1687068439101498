"""What the runs with some tags have spent. The ledger's totals are by name, so this adds up calls."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, datetime
from zoneinfo import ZoneInfo

from duly.budgets.accounts import Accounts, Day, UnderWay
from duly.config.durations import midnight
from duly.ledger import Ledger, RunRecord
from duly.ledger.records import parent_of
from duly.ledger.spend import Total


def days(
    ledger: Ledger, tags: Sequence[tuple[str, str]], first: date, zone: ZoneInfo
) -> tuple[dict[str, dict[date, Day]], list[UnderWay]]:
    """Return what `Spend.days` does, from the day `first` on, and which calls are under way.

    A child counts for its outermost run.
    """
    calls = sorted(ledger.history.model_calls(tags, midnight(first, zone)), key=lambda x: x[1])
    outermost, counted = _outermost(ledger, {run for run, _, _ in calls}), set[str]()
    found = defaultdict[str, defaultdict[date, Day]](lambda: defaultdict(Day))
    accounts = defaultdict[tuple[str, date, str], Counter[str]](Counter)
    for caller, at, use in calls:
        run, day = outermost[caller], datetime.fromtimestamp(at, zone).date()
        account = accounts[run["name"], day, use["model"]]
        account.update({name: x for name, x in use.items() if isinstance(x, int | float)})
        account.update(calls=1, tokens=use.get("input", 0) + use.get("output", 0))
        if run["id"] not in counted:
            counted.add(run["id"])
            is_sample, spent = bool(run.keys() & {"sample", "shadow"}), found[run["name"]][day]
            spent.samples, spent.runs = spent.samples + is_sample, spent.runs + (not is_sample)
    for (name, day, model), account in accounts.items():
        found[name][day].models[model] = Total.of(account)
    under_way = [call for call in Accounts(ledger).under_way() if call.run in outermost]
    return {name: dict(past) for name, past in found.items()}, under_way


def _outermost(ledger: Ledger, ids: set[str]) -> dict[str, RunRecord]:
    runs = {run["id"]: run for run in ledger.history.records(list(ids))}
    parents = {k: parent_of(run) for k, run in runs.items() if "parent" in run}
    above = _outermost(ledger, set(parents.values())) if parents else {}
    return {k: above.get(parents.get(k, ""), run) for k, run in runs.items()}
