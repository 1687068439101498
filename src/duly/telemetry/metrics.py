"""A deployment's metrics for Prometheus. A scrape reads runs only of jobs that are late."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from itertools import accumulate
from zoneinfo import ZoneInfo

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.core import GaugeMetricFamily as Gauge

from duly.budgets.accounts import WORKSPACE, Accounts
from duly.budgets.settings import BudgetSettings
from duly.config.settings import Settings
from duly.errors import Unavailable
from duly.jobs import health
from duly.jobs.health_records import HealthRecords
from duly.ledger import Ledger, keys
from duly.operations import status
from duly.schedule.slots import NEVER
from duly.telemetry.subscribers import DURATION_BOUNDS, Subscribers

_FINAL_STATES = ("succeeded", "skipped", "failed", "cancelled", "missed")


class Metrics:
    """A collector, in prometheus-client's sense."""

    def __init__(
        self, ledger: Ledger, settings: Settings | None, triggered: Iterable[str] = ()
    ) -> None:
        """Without `settings`, which may be unreadable, there are no figures of spend."""
        self._ledger, self._settings = ledger, settings
        self._triggered = triggered  # jobs that events start, which the scheduler does not publish

    def collect(self) -> list[Metric]:
        try:
            found = [*self._deployment(), *self._runs(), *self._health(), *self._spend()]
        except Unavailable:
            found = []
        return [Gauge("duly_ledger_up", "Whether Redis answers.", bool(found)), *found]

    def _deployment(self) -> Iterator[Metric]:
        history, now = self._ledger.history, status.status(self._ledger)
        yield Gauge("duly_scheduler_up", "Whether a scheduler leads.", now.beat)
        yield Gauge("duly_workers", "Workers that are alive.", len(now.workers))
        yield Gauge(
            "duly_steps_running", "Steps that are running.", sum(x.steps for x in now.workers)
        )
        yield Gauge("duly_runs_open", "Runs that have not ended.", now.open)
        yield Gauge("duly_inbox_items", "What waits for a person.", now.inbox)
        used = int(history.server()["used_memory"])
        yield Gauge("duly_ledger_memory_bytes", "The memory that Redis uses.", used)
        ready, unserved = Counter[str](), Counter[str]()
        for ready_queue, size in history.ready_queues().items():
            ready[keys.split_ready_queue(ready_queue)[1]] += size
        for work in now.unserved:
            unserved[work.queue] += work.count
        yield _gauge("duly_steps_ready", "Steps that wait for a worker.", "queue", ready)
        yield _gauge("duly_steps_unserved", "Those that no worker can take.", "queue", unserved)

    def _runs(self) -> Iterator[Metric]:
        subscribers, jobs = (
            Subscribers(self._ledger.connection),
            list(self._ledger.jobs.published()),
        )
        subscribers.keep_on("metrics")
        # A series that began at one would hide a job's first failure from increase().
        counters = {
            job: dict[str, int]() for job in (*jobs, *self._triggered)
        } | subscribers.counters()
        runs = CounterMetricFamily("duly_runs", "Runs that have ended.", labels=["name", "state"])
        steps = CounterMetricFamily(
            "duly_step_failures", "Final failures of steps.", labels=["name"]
        )
        took = HistogramMetricFamily(
            "duly_run_duration_seconds",
            "From the first step to the end of the work.",
            labels=["name"],
        )
        for name, counts in counters.items():
            for state in _FINAL_STATES:
                runs.add_metric([name, state], counts.get(f"runs {state}", 0))
            steps.add_metric([name], counts.get("steps failed", 0))
            if "took ms" in counts:
                within = accumulate(counts.get(f"within {x}", 0) for x in DURATION_BOUNDS)
                buckets = list(zip(DURATION_BOUNDS, within, strict=True))
                took.add_metric([name], buckets, counts["took ms"] / 1000)
        yield from (runs, steps, took)
        for word, state in (("success", "succeeded"), ("failure", "failed")):
            last = {name: x.get(f"last {state}", 0) / 1000 for name, x in counters.items()}
            metric = f"duly_last_{word}_timestamp_seconds"
            yield _gauge(metric, f"When a run last {state}, or 0.", "name", last)
        slots = {job: at for job, at in self._ledger.jobs.cursors(jobs).items() if 0 < at < NEVER}
        yield _gauge("duly_next_slot_timestamp_seconds", "A job's next slot.", "name", slots)

    def _health(self) -> Iterator[Metric]:
        troubles, records = (
            health.troubles(self._ledger),
            HealthRecords(self._ledger.connection).all(),
        )
        well = {name: name not in troubles for name in (*records, *troubles)}
        yield _gauge("duly_job_healthy", "Whether a job does what it is for.", "name", well)
        states = Gauge("duly_job_trouble", "What is wrong with one.", labels=["name", "state"])
        for trouble in troubles.values():
            states.add_metric([trouble.name, trouble.state], 1)
        yield states
        done = {name: record.get("done", 0) / 1000 for name, record in records.items()}
        about = "When a job last did its work or found none to do, or 0."
        yield _gauge("duly_job_last_done_timestamp_seconds", about, "name", done)

    def _spend(self) -> Iterator[Metric]:
        if not self._settings:
            return
        today = datetime.fromtimestamp(self._ledger.history.now(), ZoneInfo(self._settings.tz))
        spent = {
            x: y.usd for x, y in Accounts(self._ledger).so_far(WORKSPACE, today.date()).items()
        }
        budget = self._settings.of(BudgetSettings).budget
        caps = {period: cap for period, cap in budget.caps().items() if period in spent}
        yield _gauge("duly_spend_dollars", "Spent or reserved in this period.", "period", spent)
        yield _gauge("duly_budget_dollars", "The workspace's cap.", "period", caps)


def _gauge(name: str, description: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = Gauge(name, description, labels=[label])
    for key, value in values.items():
        gauge.add_metric([key], value)
    return gauge
