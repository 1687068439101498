import csv
import io
import json
import random
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from duly import ask, current_run, each, flow, step
from duly.budgets import commands as command
from duly.budgets import costs
from duly.errors import UsageError
from duly.jobs import samples
from support.provider import Reply

DAILY = ("steady", "noisy", "jumpy", "doubled", "strayed", "growing", "gated", "unpriced")


def define(home, strays_to="data"):
    own = {"strayed": f'model = "{strays_to}"', "gated": 'when = "test -e work"'}
    own["unpriced"] = 'model = "local/other"'
    tables = [f'[{x}]\ncron = "0 8 * * *"\nprompt = "{x}"\n{own.get(x, "")}\n' for x in DAILY]
    home.jobs("".join(tables) + '[manual]\nprompt = "manual"')


@pytest.fixture
def week(home, provider):
    """Seven days with one of each anomaly, among jobs that only look odd."""
    home.settings('[tiers.data]\nmodel = "local/tiny"')
    noise = random.Random(5)
    for day in range(7):
        tokens = {"growing": 1000 * 1.12**day, "noisy": noise.uniform(500, 2000)}
        tokens["jumpy"] = 1000 + day + 3000 * (day > 3)
        provider.answer = lambda request, tokens=tokens: Reply(
            input=0, output=int(tokens.get(request.prompt, 1000))
        )
        home.kit.now = datetime(2027, 2, 1 + day, 8, tzinfo=UTC)
        define(home, "judgment" if day == 4 else "data")
        (home.root / "work").touch() if day < 2 else (home.root / "work").unlink(missing_ok=True)
        for name in DAILY:
            home.fire(name)
        for name in ["manual"] * (day % 3) + ["doubled"] * (day == 3):
            home.run(name)
    return len(provider.requests)


def test_a_week_is_added_up_with_its_three_anomalies_and_no_others_in_every_format(
    home, provider, week, monkeypatch
):
    report = costs.costs(home.deployment)
    assert [(x.name, x.kind) for x in report.anomalies] == [
        ("doubled", "frequency"),
        ("growing", "growth"),
        ("strayed", "model"),
    ]
    assert "1 on 2027-02-04" in report.anomalies[0].message
    spenders = {spender.name: spender for spender in report.spenders}
    assert (spenders["doubled"].runs, spenders["doubled"].cost_usd) == (8, 0.016)
    assert (spenders["gated"].skipped, spenders["gated"].saved_usd) == (5, 0.01)
    assert spenders["strayed"].models == ["local/tiny", "anthropic/claude-sonnet-5-5"]
    assert (spenders["unpriced"].cost_usd, report.cost_usd) == (None, None)
    assert report.spenders[0].name == "jumpy" and sum(x.calls for x in report.spenders) == week
    assert sum(x.share or 0 for x in report.spenders) == pytest.approx(1)
    assert sum(day.known_usd for day in report.days) == pytest.approx(report.known_usd)
    assert {x.name: x.trend for x in costs.costs(home.deployment, 3).spenders}["steady"] == 0

    def printed(*options):
        return CliRunner().invoke(command.costs, options, catch_exceptions=False).stdout

    monkeypatch.setattr(command, "deployment", lambda: home.deployment)
    print(printed())
    assert "+ unknown" in printed() and "| unpriced | unknown |" in printed("--format", "markdown")
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(printed("--format", "csv")))}
    assert (rows["unpriced"]["cost_usd"], rows["growing"]["anomalies"]) == ("unknown", "growth")
    assert len(json.loads(printed("--json"))["anomalies"]) == 3
    assert len(provider.requests) == week


def test_slots_that_were_caught_up_on_a_later_day_are_no_anomaly(home):
    home.job('cron = "0 8 * * *"')
    for _ in range(3):
        home.fire()
        home.kit.advance(1)
    assert costs.costs(home.deployment).anomalies == []


def sample(home, name, size, given=None):
    run = home.kit.show(samples.start(home.deployment, name, given, size))
    assert run.state == "succeeded", run.traceback
    return samples.project(home.deployment, run.id)


def test_a_sample_takes_the_first_items_and_sends_saves_and_starts_nothing(home, provider):
    sent = []

    @step
    def publish(summary: str) -> str:
        current_run().once("digest", lambda: sent.append(summary))
        current_run().state["runs"] = current_run().state.get("runs", 0) + 1
        return str(current_run().state["runs"])

    one = ask("Go.", model="local/tiny")
    flow("digest", each(one) | one | publish.s())
    home.jobs(f"""
        [job]
        flow = "digest"
        every = "12h"
        input = {list(range(100))}
        [next]
        after = "job"
        command = "touch followed"
    """)
    assert sample(home, "job", 4) == samples.Projection(4, 100, 0.001, 0.0202, 60, 1.212)
    assert len(provider.requests) == 5 and not sent and not (home.root / "followed").exists()
    assert home.run(given=[1]).output == "1" and sent == ["Done."]


def test_a_sample_counts_what_child_runs_would_cost(home):
    flow("parent", each(flow("child", ask("Go.", model="local/tiny")).s()))
    assert sample(home, "parent", 2, list(range(10))).run_usd == 0.002


@pytest.mark.parametrize(
    ("hydrate", "data"), [("seq 50", "1\n2\n<"), ("echo [$(seq -s, 50)1]", "[1,2]")]
)
def test_the_items_of_hydrated_data_are_its_lines_or_its_array(home, provider, hydrate, data):
    home.job(f'hydrate = "{hydrate}"')
    assert sample(home, "job", 2) == samples.Projection(2, 50, 0.0002, 0.005, None, None)
    assert data in provider.requests[0].prompt


@pytest.mark.parametrize(
    "work",
    ['command = "true"', 'prompt = "Go."\ntools = ["exec"]', 'prompt = "Go."\nrunner = "claude"'],
)
def test_a_sample_refuses_work_that_could_send_by_itself_unless_it_is_harmless(home, work):
    home.jobs(f"[job]\n{work}")
    with pytest.raises(UsageError, match="harmless = true"):
        samples.start(home.deployment, "job", None, 1)
    home.jobs(f"[job]\n{work}\nharmless = true")
    assert samples.start(home.deployment, "job", None, 1)
