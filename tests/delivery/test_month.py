"""Forty jobs through a month on the fast clock, with faults planted at random.

The jobs note for themselves when they have worked. The owner knows only what reaches a webhook.
"""

import os
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

import pytest

from duly import Skip, approval, flow, sleep, step, wait_for
from duly.celery import registry
from duly.delivery import alerts, without_workers
from duly.delivery.app import stand_in
from duly.jobs import health
from duly.jobs.watchdog import Watchdog
from support.provider import Failure, Provider, Reply

HOUR, DAY = 3600, 86_400
STEP = LATE_AFTER = 2 * HOUR  # the clock moves so far at a time
START = int(datetime(2027, 3, 1, tzinfo=UTC).timestamp())
PERIODS = [12 * HOUR, DAY, DAY, 2 * DAY, 2 * DAY, 3 * DAY]
SEED = int(os.environ.get("MONTH_SEED", 1))

# Each kind of job's options, and the faults that it can have, with the words that their alerts must use.
SHELL = "command = 'sh scripts/{name}'"
KINDS = {
    "command": (
        SHELL,
        {"exit 3": "status 3", "exec no-such-program": "not found", "kill -9 $$": "kill"},
    ),
    "retried": (SHELL + "\non_failure = 'retry'", {"exit 4": "after 3 tries"}),
    "reviewed": (SHELL + "\non_failure = 'review'", {"exit 5": "waits for review"}),
    "gated": (
        "when = 'sh scripts/{name}; exit 1'\ncommand = 'true'",
        {"echo bad login >&2; exit": "bad login"},
    ),
    "expected": (
        "hydrate = 'sh scripts/{name}'\ncommand = 'cat'\nexpect = '{expect}s'",
        {"exit": "nothing out"},
    ),
    "checked": ("command = 'true'\nverify = 'sh scripts/{name}'", {"exit 6": "CheckFailed"}),
    "configured": (SHELL + "\nneeds = 'TOKEN_{name}'", {"unset": "it needs TOKEN_"}),
    "delivered": ("command = 'echo news'\ndeliver = 'chat'", {"refused": "404"}),
    "prompt": (
        "prompt = 'Hi'\nmodel = '{name}/{name}'\nmax_tokens = 100\nbudget = {{ day = {cap} }}",
        {
            "rate limit": "rate limit|429",
            "bad key": "key|401",
            "outage": "no answer",
            "cap": "budget|cap",
        },
    ),
    "flow": (
        "flow = '{name}'\nlock = 'lock-{name}'",
        {
            "error": "ZeroDivisionError",
            "endless retries": "keeps failing: OSError",
            "renamed step": "no worker knows work_",
            "event that never comes": "never",
            "long sleep": "sleeping",
            "unanswered approval": "Go on",
            "stuck child": "no worker knows lost",
            "held lock": "the lock lock-",
            "damaged entry": "cannot be read",
        },
    ),
}
SLOW = {
    "event that never comes",
    "long sleep",
    "held lock",
    "exit",
    "unanswered approval",
}  # not stuck
RECOVERY = r"it (works|is on|answers|has put something out) again|its messages arrive again"
OUTAGES = {"no worker": "no worker is running", "no scheduler": "no scheduler is running"}
OUTAGES |= {"host down": "missed"}


@dataclass
class Job:
    name: str
    kind: str
    period: int
    offset: int
    fault: str | None = None
    owed: int | None = None  # its first slot since it last worked
    told: bool = False
    alerts: list[str] = field(default_factory=list)


class Month:
    def __init__(self, post, owner, chat, provider, monkeypatch):
        self.post, self.kit, self.owner, self.monkeypatch = post, post.kit, owner, monkeypatch
        self.random, self.outage, self.heard = random.Random(SEED), None, 0
        self.plot: dict[int, list[Callable[[], object]]] = {}
        kinds = [kind for kind, (_, faults) in KINDS.items() for _ in faults]
        kinds += self.random.choices([x for x in KINDS if x != "prompt"], k=40 - len(kinds))
        self.jobs = {}
        for number, kind in enumerate(kinds):
            period = self.random.choice(PERIODS[3:] if kind == "prompt" else PERIODS)
            job = Job(f"job{number}", kind, period, self.random.randrange(0, period, STEP))
            self.jobs[job.name] = job
            self._define(job)
        provider.answer, chat.answer = self._answer, self._receive
        models = "".join(
            f"providers.{x}.base_url = '{provider.url}/v1'\n"
            f"prices.'{x}/{x}' = {{ input = 1.0, output = 1.0 }}\n"
            for x, job in self.jobs.items()
            if job.kind == "prompt"
        )
        post.write(
            "policies/channels.toml", f"channels.me = {{ webhook = '{owner.url}', own = true }}"
        )
        post.policies(
            f"channels.chat.webhook = '{chat.url}'\nwatchdog.late_after = {LATE_AFTER}\n{models}"
        )
        self.kit.now = datetime.fromtimestamp(START, UTC)
        post.ledger.connection.call("CONFIG", "SET", "appendfsync", "no")
        self.publish()
        self.watchdog = Watchdog(post.engine, post.clock)

    def _define(self, job):
        def work() -> object:
            if job.fault == "endless retries":
                raise OSError("the shop is down")
            waits = {"event that never comes": wait_for("never"), "long sleep": sleep("99d")}
            waits |= {"unanswered approval": approval("Go on?"), "stuck child": stuck.s()}
            if job.fault in waits:
                return waits[job.fault]
            job.owed = None if job.fault != "error" else 1 / 0
            if self.random.random() < 0.2:
                raise Skip("nothing new")
            return "done"

        if job.kind == "flow":
            retried = {
                "autoretry_for": (OSError,),
                "max_retries": None,
                "default_retry_delay": HOUR,
            }
            flow(job.name, step(work, name=f"work_{job.name}", **retried).s())
            stuck = flow(f"stuck_{job.name}", step(lambda: None, name=f"lost_{job.name}").s())
            flow(f"holder_{job.name}", wait_for("never"), lock=f"lock-{job.name}")
            del registry.tasks[f"lost_{job.name}"]
        self.monkeypatch.setenv(f"TOKEN_{job.name}", "set")
        self._write_script(job)

    def _write_script(self, job):
        output = "; echo news" * (job.kind == "expected")
        self.post.write(f"scripts/{job.name}", f"{job.fault or ''}\n: > {job.name}.worked{output}")

    def _answer(self, request):
        job = self.jobs[request.body["model"]]
        if status := {"rate limit": 429, "bad key": 401, "outage": 500}.get(job.fault):
            return Failure(
                status, {"message": job.fault}, {"Retry-After": "7200"} if status == 429 else {}
            )
        job.owed = None
        return Reply()

    def _receive(self, request):
        job = self.jobs[request.json["job"]]
        job.owed = job.owed if job.fault else None
        return 404 if job.fault else 200

    def publish(self):
        self.post.publish(
            "".join(
                f"[{x.name}]\nevery = {x.period}\noffset = {x.offset}\n"
                + KINDS[x.kind][0].format(
                    name=x.name, expect=x.period + STEP, cap=1e-6 if x.fault == "cap" else 9
                )
                + "\n"
                for x in self.jobs.values()
            )
        )

    def plant(self, job, fault):
        """Start a fault, and return what mends it."""
        job.fault, ledger, name = fault, self.post.ledger, f"work_{job.name}"
        task = registry.tasks.get(name)
        self._write_script(job)
        if fault == "renamed step":
            del registry.tasks[name]
        elif fault == "held lock":
            registry.tasks[f"holder_{job.name}"].delay()
        elif fault == "damaged entry":
            ledger.connection.call("HSET", f"redbeat:{job.name}", "definition", "{", "version", "x")
        elif fault in ("unset", "cap"):
            self.monkeypatch.delenv(f"TOKEN_{job.name}")
            self.publish()

        def mend():
            job.fault, job.owed = None, None if fault == "unset" else job.owed  # it had no slots
            self._write_script(job)
            self.monkeypatch.setenv(f"TOKEN_{job.name}", "set")
            if fault == "renamed step":
                registry.tasks[name] = task
            elif fault in SLOW | {"stuck child"}:
                for stuck in (job.name, f"holder_{job.name}"):
                    for run in ledger.history.runs(stuck, "waiting"):
                        ledger.runs.cancel(run["id"], "as the alert advised")
            elif fault in ("unset", "cap", "damaged entry"):
                self.publish()

        return mend

    def set_outage(self, outage):
        self.outage = outage

    def at(self, moment, action):
        self.plot.setdefault(moment, []).append(action)

    def live(self):
        for now in range(START + STEP, START + 30 * DAY, STEP):
            self._step(now)
            if self.outage != "host down":
                self._check(now)
            for action in self.plot.get(now, ()):
                action()

    def _step(self, now):
        post, outage = self.post, self.outage
        for job in self.jobs.values():
            if (now - job.offset) % job.period == 0:
                job.owed = job.owed or now
        self.kit.now = moment = datetime.fromtimestamp(now, UTC)
        if outage == "host down":
            return
        post.ledger.connection.call("DEL", "redbeat::lock")
        if outage != "no scheduler":
            post.ledger.connection.call("SET", "redbeat::lock", "held")
            post.tick(moment.isoformat(), work=False)
        if outage != "no worker":
            self.kit.advance(0)
            if any(x.fault == "exit 4" for x in self.jobs.values()):  # its tries take three minutes
                self.kit.advance(200)
                self.kit.advance(0)
        if outage == "no scheduler":
            stand_in(post.engine, STEP)
            self.kit.advance(0)
            return
        self.watchdog.tick(self.kit.now.timestamp())
        if alerts.dispatch(post.engine):
            without_workers.send_alerts(post.engine) if outage == "no worker" else self.kit.advance(
                0
            )

    def _check(self, now):
        for path in self.post.root.glob("*.worked"):
            self.jobs[path.stem].owed = None
            path.unlink()
        for request in self.owner.requests[self.heard :]:
            for paragraph in request.json["text"].split("\n\n"):
                names, _, text = paragraph.partition(": ")
                for job in filter(None, map(self.jobs.get, names.split(", "))):
                    job.told = not re.match(
                        RECOVERY,
                        text,
                    )
                    job.alerts += [text] * job.told
        self.heard = len(self.owner.requests)
        for job in self.jobs.values():
            # A run that may only be slow has its period. Any other is reported sooner.
            retry_for = LATE_AFTER + (job.period if job.fault in SLOW or not job.fault else 0)
            if job.owed and now >= job.owed + retry_for + (
                LATE_AFTER if job.fault == "outage" else 0
            ):
                assert job.told, f"{job} stopped unseen, with the seed {SEED}"


@pytest.fixture
def month(post, owner, chat, monkeypatch):
    with Provider() as provider:
        yield Month(post, owner, chat, provider, monkeypatch)


def test_a_month_with_no_fault_sends_no_alert(month):
    month.live()
    assert (month.owner.requests, month.post.inbox, health.troubles(month.post.ledger)) == (
        [],
        [],
        {},
    )
    assert not [job for job in month.jobs.values() if job.owed]


@pytest.mark.long
def test_every_job_that_stops_in_a_month_of_faults_is_reported_in_time_and_once(month):
    choose, planted, during_outages = month.random, {}, {}
    for kind, (_, faults) in KINDS.items():
        victims = choose.sample([x for x in month.jobs.values() if x.kind == kind], len(faults))
        for job, (fault, words) in zip(victims, faults.items(), strict=True):
            begins = START + choose.randrange(10 * DAY, 18 * DAY, STEP)
            ends = begins + 2 * job.period + choose.randrange(3 * STEP, DAY, STEP)
            month.at(begins, lambda x=job, y=fault, z=ends: month.at(z, month.plant(x, y)))
            planted[job.name] = fault, words
    for day, outage in enumerate(choose.sample(sorted(OUTAGES), len(OUTAGES))):
        begins = START + day * 2 * DAY + choose.randrange(STEP, 12 * HOUR, STEP)
        month.at(begins, lambda x=outage: month.set_outage(x))
        month.at(
            begins + choose.randrange(26 * HOUR, 32 * HOUR, STEP), lambda: month.set_outage(None)
        )

    def set_outages_aside():
        assert not [job for job in month.jobs.values() if job.told or job.owed]
        for job in month.jobs.values():
            during_outages[job.name], job.alerts = job.alerts, []

    month.at(START + 10 * DAY - STEP, set_outages_aside)
    month.live()

    assert len(planted) + len(OUTAGES) >= 20
    said = " ".join(text for texts in during_outages.values() for text in texts)
    assert [outage for outage, words in OUTAGES.items() if words not in said] == []
    for job in month.jobs.values():
        fault, words = planted.get(job.name, (None, None))
        # A question and a paused provider have alerts of their own, and a cap has one each day.
        most = {None: 0, "unanswered approval": 2, "bad key": 2, "cap": 4}.get(fault, 1)
        assert len(job.alerts) <= most, (fault, job)
        assert not fault or re.search(words, job.alerts[0], re.I), (fault, job)
        assert not (job.told or job.owed), (fault, job)
    assert health.troubles(month.post.ledger) == {}
