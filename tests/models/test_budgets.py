from datetime import UTC, datetime

import pytest
from pydantic import BaseModel

from duly import ask, each, flow, perform, record_spend, schedules, step, wait_for
from duly.ai.settings import Price
from duly.budgets.accounts import Accounts
from duly.errors import DefinitionError
from duly.graph.retries import RetryPolicy
from duly.jobs.current import job_registry
from duly.ledger import keys
from duly.ledger.connection import Connection
from duly.operations.checks import doctor
from support.provider import Failure, Reply, calls

FORTY_CENTS = '[prices."local/dear"]\ninput = 0\noutput = 400\n'  # for a thousand tokens


@pytest.fixture
def dear(home, provider):
    home.settings(FORTY_CENTS)
    provider.answer = lambda request: Reply(
        output=min(1000, cap := request.body["max_tokens"]), cut=cap < 1000
    )


def test_a_poller_stops_at_its_daily_cap_with_one_alert_and_goes_on_the_next_day(
    home, provider, dear
):
    home.job('cron = "*/5 * * * *"\nmax_tokens = 1000\nbudget = { day = 5 }', "local/dear")
    runs = []
    for _ in range(20):
        runs.append(home.fire())
        home.kit.advance("5m")
    assert [run.state for run in runs] == ["succeeded"] * 12 + ["failed"] * 8
    assert 4.8 <= sum(run.cost_usd for run in runs) <= 5 + 1e-9
    assert len(provider.requests) == 13  # the last twenty cents bought too short a reply
    [alert] = home.alerts
    assert "job has reached its budget of $5.00 a day" in alert and "budget.day" in runs[-1].error
    home.kit.advance("12h")
    assert home.fire().state == "succeeded" and home.alerts == []


def test_a_dismissed_alert_is_not_raised_again_that_day(home):
    home.job("budget = { day = 0 }")
    home.run()
    assert home.ledger.notices.clear("budget:job:day:usd")
    assert home.run().state == "failed" and home.alerts == []


def test_a_run_that_a_cap_stopped_goes_on_from_its_last_call_under_a_higher_one(
    home, provider, dear
):
    provider.script = [Reply("", [("read", {"path": "."})], output=1000)] * 2
    options = 'tools = ["read"]\nmax_tokens = 1000\non_failure = "retry"\n'
    home.job(options + "budget = { run = 0.85 }", "local/dear")
    run = home.run()
    assert run.error.startswith("BudgetExceeded") and run.steps[0].attempts == 1
    home.job(options + "budget = { run = 2 }", "local/dear")
    run = home.kit.retry(run)
    assert (run.state, run.cost_usd, home.alerts) == ("succeeded", 1.2, [])
    assert [request.turn for request in provider.requests] == [0, 1, 2]


def test_the_workspace_has_caps_by_default_which_its_jobs_share(home, provider):
    @step
    def buy(usd: float) -> None:
        record_spend(usd, "translations")

    assert home.kit.run(flow("buyer", buy.s()), 25).cost_usd == 25
    home.job()
    assert "the workspace has reached its budget of $25.00 a day" in home.run().error
    home.settings("budget = { day = inf }")
    assert home.run().state == "succeeded"


@pytest.mark.parametrize(
    ("period", "last", "first"),
    [("day", "02-03", "02-04"), ("week", "02-07", "02-08"), ("month", "02-28", "03-01")],
)
def test_periods_turn_at_midnight_in_the_workspaces_zone(home, dear, period, last, first):
    home.write("policies/zone.toml", 'tz = "America/New_York"')
    home.job(f"max_tokens = 1000\nbudget = {{ {period} = 0.45 }}", "local/dear")
    home.kit.now = datetime(2027, 2, 3, 12, tzinfo=UTC)
    assert home.run().state == "succeeded"
    home.kit.now = datetime.fromisoformat(f"2027-{last}T23:59:59-05:00")
    assert home.run().state == "failed"
    home.kit.now = datetime.fromisoformat(f"2027-{first}T00:00:00-05:00")
    assert home.run().state == "succeeded"


def test_child_runs_spend_their_parents_budget(home, provider, dear):
    child = flow("child", ask("Go.", model="local/dear", max_tokens=1000))
    parent = flow("parent", each(child.s()), budget={"run": 0.85})
    run = home.kit.run(parent, [1, 2, 3, 4])
    assert (run.state, run.cost_usd, len(provider.requests)) == ("failed", 0.8, 2)


def test_a_model_with_no_price_costs_unknown_and_is_held_by_tokens(home, provider):
    provider.answer = lambda request: Reply("", [("read", {"path": "."})], input=900, output=100)
    home.job('tools = ["read"]\nmax_tokens = 100\nbudget = { run_tokens = 6000 }', "local/other")
    run = home.run()
    assert run.cost_usd is None and "6,000 unpriced tokens" in run.error
    assert 3000 <= run.tokens <= 6000


def test_the_cost_that_openrouter_reports_is_the_one_that_counts(home, provider):
    provider.script = [Reply(cost=0.0123)]
    home.job(model="openrouter/somebody/new-model")
    assert home.run().cost_usd == 0.0123


def test_a_call_whose_cost_is_hidden_stands_at_its_worst_and_a_refused_one_is_free(
    home, provider, dear
):
    home.job("max_tokens = 1000", "local/dear")
    provider.script = [Failure(500, {}), Failure(504, {}), Reply(input=0, output=0)]
    assert home.run().cost_usd == 0.8


def test_a_request_that_is_sent_twice_is_booked_once(home, provider, monkeypatch):
    once = Connection.run

    def twice(connection, script, *rest):
        if script.name in ("reserve", "settle", "charge"):
            once(connection, script, *rest)
        return once(connection, script, *rest)

    @step
    def buy(_: str) -> None:
        record_spend(1, "stamps")

    monkeypatch.setattr(Connection, "run", twice)
    run = home.kit.run(flow("both", ask("Go.", model="local/tiny") | buy.s()))
    assert (
        run.cost_usd == Accounts(home.ledger).so_far("", home.kit.now.date())["week"].usd == 1.0002
    )


def test_a_gate_that_finds_no_work_makes_no_call_and_a_broken_one_fails(home, provider):
    outcomes = []
    for gate in ('when = "false"', 'hydrate = "true"', 'when = "no-such-program"'):
        home.job(gate)
        outcomes.append(((run := home.run()).state, run.cost_usd))
    assert outcomes == [("skipped", 0), ("skipped", 0), ("failed", 0)]
    assert provider.requests == []
    home.job('hydrate = "echo pull request 7"')
    home.run()
    assert "pull request 7" in provider.requests[0].prompt


def test_an_agent_that_never_ends_is_stopped(home, provider):
    provider.answer = lambda request: calls("read", path=".")
    home.job('tools = ["read"]\nmax_turns = 4')
    assert "Raise `max_turns`" in home.run().error and len(provider.requests) == 4


def test_a_reply_that_the_last_of_a_budget_cut_short_raises_the_alert(home, provider, dear):
    home.job("budget = { run = 0.2 }", "local/dear")
    run = home.run()
    assert provider.requests[0].body["max_tokens"] in (499, 500) and run.cost_usd <= 0.2
    assert run.error.startswith("BudgetExceeded") and len(home.alerts) == 1


def test_dollar_caps_stop_an_unlisted_model_whose_provider_reports_its_cost(home, provider):
    provider.answer = lambda request: Reply(cost=0.6)
    home.job("budget = { day = 1 }", "openrouter/somebody/new-model")
    assert [home.run().state for _ in range(3)] == ["succeeded", "succeeded", "failed"]
    assert len(provider.requests) == 2


def test_another_servers_model_is_not_priced_as_openais_of_the_same_name(home):
    home.job(model="local/gpt-4o")
    assert home.run().cost_usd is None


def test_a_jobs_budget_leaves_standing_those_caps_of_its_flow_that_it_does_not_set(home, dear):
    flow("capped", ask("Go.", model="local/dear"), budget={"run": 0.01})
    home.jobs('[job]\nflow = "capped"\nbudget = { day = 5 }')
    assert "$0.010 a run" in home.run().error
    home.jobs('[job]\nflow = "capped"\nbudget = { run = 5 }')
    assert home.run().state == "succeeded"


def test_an_open_reservation_of_a_deleted_run_keeps_nobody_waiting(home, dear, monkeypatch):
    monkeypatch.setattr("duly.ai.calls._BUSY_RETRY", RetryPolicy(0, max_retries=0))
    home.job("max_tokens = 1000\nbudget = { month = 0.45 }", "local/dear")
    with monkeypatch.context() as patch:
        patch.setattr(Accounts, "settle", lambda *_, **__: None)
        home.ledger.connection.call("DEL", keys.RUN + home.run().id)
    assert "With $0.40 spent" in (home.start().error or "")


def test_a_price_is_finite():
    with pytest.raises(DefinitionError, match="finite"):
        Price.parse({"input": float("inf"), "output": 1})


def test_openrouter_is_held_to_the_price_that_was_reserved_for_an_unlisted_model(home, provider):
    home.job("budget = { run = 0.3 }", "openrouter/somebody/new-model")
    assert home.run().cost_usd is None
    [sent] = [request.body for request in provider.requests]
    assert sent["provider"]["max_price"] == {"prompt": 15, "completion": 75}
    assert 0.25 < (sent.get("max_tokens") or sent["max_completion_tokens"]) * 75e-6 < 0.3


@pytest.mark.parametrize(
    ("file", "typo"),
    [
        ("policies/more.toml", '[watchdog]\nlate_afer = "5m"'),
        ("beat/jobs.toml", '[job]\nprompt = "Go.'),
        ("beat/jobs.toml", '[job]\nprompt = "Go."\nbudgte = { run = 0.01 }'),
        ("beat/jobs.toml", '[job]\nprompt = "Go."\nbudget = 0.01'),
        ("beat/jobs.toml", '[job]\nflow = "mistyped"'),
        ("beat/jobs.toml", '[job]\nprompt = "Go."\ntz = "Nowhere"'),
    ],
)
def test_after_a_typo_a_published_job_goes_on_under_its_last_good_caps(home, dear, file, typo):
    home.job("budget = { run = 0.01 }", "local/dear")
    published = job_registry(home.deployment).prepare_run("job")
    home.write(file, typo)
    assert "$0.010 a run" in home.kit.show(home.ledger.runs.submit(published)).error


def test_doctor_names_a_model_that_no_dollar_cap_can_hold(home):
    home.settings("[prices.other]\ninput = 1\noutput = 1")
    home.job(model="local/other")
    [finding] = (x for x in doctor(home.deployment) if x.check == "prices")
    assert '[prices."local/other"]' in finding.fix


def test_a_dynamic_job_has_a_budget_of_its_own(home, provider):
    for name, day in (("poor", 0), ("rich", 1)):
        schedules.put(name, prompt="Go.", model="local/tiny", budget={"day": day})
    assert "poor has reached its budget" in home.run("poor").error
    assert (home.run("rich").state, len(provider.requests)) == ("succeeded", 1)


class Rating(BaseModel):
    stars: int


def test_a_function_flows_calls_share_its_budget_and_a_replay_pays_for_none(home, provider, dear):
    provider.answer = lambda request: Reply(
        '{"stars": 4}', output=min(1000, cap := request.body["max_tokens"]), cut=cap < 1000
    )
    seen = []

    @flow("rating", budget={"run": 1})
    def rating():
        while True:
            seen.append(
                perform(ask("Rate it.", model="local/dear", max_tokens=1000, returns=Rating))
            )
            perform(wait_for("next"))

    run = home.kit.run(rating)
    for _ in range(2):
        home.kit.restart()
        home.kit.emit("next")
        run = home.kit.show(run)
    assert run.error.startswith("BudgetExceeded") and 0.8 <= run.cost_usd <= 1
    assert (seen, len(provider.requests)) == ([Rating(stars=4)] * 5, 3)
