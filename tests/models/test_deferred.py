"""Calls that go through the providers' batch APIs."""

import os
import signal
import uuid
from contextlib import suppress
from dataclasses import replace

import pytest
from retention.traces import PRIVATE, forget, traces

from duly import ask, each, flow
from duly.ai.batches import store, submission
from duly.budgets.commands import _summary
from duly.budgets.costs import costs
from duly.jobs import samples, trials
from duly.jobs.overview import overview
from duly.local.trial_command import print_comparisons
from support import alive, kill_family, until
from support.billing_provider import BillingProvider, Refused
from support.provider import Failure, Reply, calls

CLAUDE = "anthropic/claude-haiku-4-5"
everywhere = pytest.mark.parametrize(
    "model", [CLAUDE, "openai/gpt-4o-mini", "google/gemini-3-flash-preview"]
)


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr(submission, "MIN_POLL", 50)  # the kit makes a new client for each poll
    with BillingProvider() as provider:
        provider.answer = lambda request: Reply(request.prompt.splitlines()[-2])  # its data
        yield provider


@pytest.fixture
def start(home):
    def start(items, model=CLAUDE, deferred=True, budget=None, **options):
        work = each(ask("Echo.", model=model, deferred=deferred, **options))
        run = flow(f"f{uuid.uuid4().hex}", work, budget=budget or {}).delay(list(items)).id
        home.kit.advance(0)
        return run

    return start


def leftovers(ledger):
    found = [
        x
        for kind in ("deferred", "batch")
        for x in ledger.connection.call("KEYS", f"duly:{kind}:*")
    ]
    lasting = [key for key in found if ledger.connection.call("TTL", key) < 0]
    return lasting + ledger.connection.call("HKEYS", "duly:reserved")


@everywhere
def test_calls_of_many_runs_share_a_batch_and_failed_ones_go_singly(home, provider, start, model):
    provider.holds, provider.script = (
        True,
        [Failure(500, {"type": "api_error", "message": "Oops."})],
    )
    runs = [start(items, model) for items in ("abc", ["d\u00e9", "e"])]
    home.kit.advance("1m")
    [batch] = provider.batches
    view = home.kit.show(runs[0], settle=False)
    assert (len(batch.requests), view.state, view.known_usd) == (5, "waiting", 0)
    report = costs(home.deployment)
    assert report.reserved_usd == report.cost_usd > 0 == report.spent_usd
    assert _summary(report)[0] == "Total: $0.00" and "no answer" not in str(_summary(report))
    assert (report.days[-1].spent_usd, report.spenders[0].share) == (0, None)
    provider.end(batch)
    views = [home.kit.show(run) for run in runs]
    assert [view.output for view in views] == [list("abc"), ["d\u00e9", "e"]]
    assert (len(provider.bill), provider.singles) == (5, 1)
    assert sum(view.cost_usd for view in views) == pytest.approx(provider.total)
    report = costs(home.deployment)
    assert not report.reserved_usd and "Saved by batches" in str(_summary(report))
    assert report.batch_saving_usd == pytest.approx(
        sum(x for x, in_batch in provider.bill if in_batch)
    )
    assert not leftovers(home.ledger) and not home.ledger.connection.call("KEYS", "duly:deferred:*")


@everywhere
def test_at_a_deadline_only_what_is_unfinished_goes_the_ordinary_way(home, provider, start, model):
    provider.holds = True
    run = start("abc", model, "1m")
    home.kit.advance(55)
    provider.work(batch := provider.batches[0], 2)
    assert batch.state == "running"
    home.kit.advance(60)
    view = home.kit.show(run, settle=False)
    assert (view.output, batch.state, len(provider.bill)) == (list("abc"), "cancelled", 3)
    assert provider.singles == 1 and view.cost_usd == pytest.approx(provider.total)


@everywhere
def test_a_batch_that_expires_costs_nothing(home, provider, start, model):
    provider.hook = lambda event, batch: provider.end(batch, "expired")
    view = home.kit.show(start("ab", model))
    assert view.output == ["a", "b"] and provider.singles == 2
    assert view.cost_usd == pytest.approx(provider.total)


@everywhere
@pytest.mark.parametrize("lost_at", ["creating", "created"])
def test_a_batch_whose_creation_got_no_answer_exists_once(home, provider, start, model, lost_at):
    def hook(event, batch):
        if event == lost_at and not others:
            # Others of the account make batches of the same size meanwhile, which fill a page.
            requests = [{f"other{n}{x}": y for x, y in batch.requests.items()} for n in range(3)]
            others.extend(
                replace(
                    batch,
                    id=f"{batch.id}x{n}",
                    requests=x,
                    results={},
                    about=dict.fromkeys(batch.about),
                )
                for n, x in enumerate(requests)
            )
            provider.batches += others
            raise ConnectionResetError

    others, provider.hook, provider.holds = [], hook, True
    run = start("ab", model)
    home.kit.advance("2m")
    assert all(other.state == "running" for other in others)
    for other in others:
        provider.end(other, "expired")
    provider.holds = False
    assert home.kit.show(run).output == ["a", "b"]
    assert (len(provider.batches) - len(others), len(provider.bill), provider.singles) == (1, 2, 0)


@pytest.mark.parametrize(("status", "singles"), [(429, 0), (404, 2)])
def test_a_batch_that_is_turned_away_waits_or_goes_singly(home, provider, start, status, singles):
    def hook(event, batch):
        provider.hook = lambda event, batch: None
        raise Refused("Not now.", status)

    provider.hook = hook
    assert home.kit.show(start("ab")).output == ["a", "b"]
    assert (len(provider.bill), provider.singles) == (2, singles) and not leftovers(home.ledger)


@pytest.mark.parametrize(
    ("scale", "item", "count"),
    [(5000, "a", 11), (1000, "\u00e9" * 4300, 8)],
    ids=["calls", "bytes"],
)
def test_calls_that_are_too_much_for_one_batch_are_split(
    home, provider, start, monkeypatch, scale, item, count
):
    """OpenAI has the lowest limits, and its file is in ASCII, which makes an accent thrice as long."""
    provider.scale, provider.answer = scale, lambda request: Reply("Done.")
    for limit in ("_MOST_CALLS", "_MOST_BYTES"):
        monkeypatch.setattr(store, limit, getattr(store, limit) // scale)
    assert home.kit.show(start([item] * count, "openai/gpt-4o-mini")).state == "succeeded"
    assert (len(provider.bill), provider.singles) == (count, 0)
    assert max(len(batch.requests) for batch in provider.batches) == 2


@pytest.mark.parametrize("reply", [Reply(""), Reply("Half of", cut=True)], ids=["empty", "cut"])
def test_a_retry_asks_again_after_a_batchs_unusable_reply(home, provider, start, reply):
    provider.script = [reply]
    run = home.kit.show(start("a"))
    assert run.state == "failed"
    run = home.kit.retry(run)
    assert (run.output, len(provider.bill), provider.singles) == (["a"], 2, 1)
    assert run.cost_usd == pytest.approx(provider.total) and not leftovers(home.ledger)


def test_a_batch_that_openai_takes_and_then_fails_goes_singly(home, provider, start):
    provider.hook = lambda event, batch: provider.end(batch, "failed")
    view = home.kit.show(start("ab", "openai/gpt-4o-mini"))
    assert (view.output, provider.singles) == (["a", "b"], 2)
    assert view.cost_usd == pytest.approx(provider.total)


def test_a_tag_shows_only_what_its_own_runs_have_reserved(home, provider):
    provider.holds = True
    work = flow("tagged-batch", ask("Echo.", model=CLAUDE, deferred=True))
    for customer in "ab":
        work.apply_async(["x"], tags={"customer": customer})
    home.kit.advance(0)
    own, whole = costs(home.deployment, tags=[("customer", "a")]), costs(home.deployment)
    assert own.reserved_usd == whole.reserved_usd / 2 > 0 == own.spent_usd


def test_a_cap_holds_calls_back_for_later_batches_and_then_stops_them(home, provider, start):
    provider.answer = lambda request: Reply(output=min(request.cap, 400), cut=request.cap < 400)
    view = home.kit.show(start(range(9), max_tokens=1000, budget={"run": 0.008}))
    assert "BudgetExceeded" in view.error and len(provider.batches) > 2
    assert 0.007 < provider.total <= 0.008 and view.cost_usd == pytest.approx(provider.total)


def test_deferred_calls_leave_room_in_the_workspaces_budget(home, provider, start):
    home.settings("budget = { day = 0.1 }")
    provider.holds = True
    waiting, prompt = start("abcd"), start("e", deferred=False)
    assert home.kit.show(prompt, settle=False).output == ["e"]
    provider.holds = False
    assert home.kit.show(waiting).output == list("abcd") and provider.singles == 1


def test_a_cancelled_run_is_not_sent_or_is_called_back(home, provider, start):
    provider.holds = True
    early, late = start("ab"), start("cd")
    home.ledger.runs.cancel(early, "No.")
    home.kit.advance("1m")
    provider.work(batch := provider.batches[0], 1)
    assert len(batch.requests) == 2 and home.kit.show(early, settle=False).cost_usd == 0
    assert home.kit.cancel(late).cost_usd == pytest.approx(provider.total)
    assert batch.state == "cancelled" and not leftovers(home.ledger)
    provider.holds = False
    assert [home.kit.retry(run).output for run in (early, late)] == [["a", "b"], ["c", "d"]]
    assert (len(provider.bill), provider.singles) == (4, 1)


@pytest.mark.parametrize("is_answered", [False, True])
def test_a_forgotten_run_leaves_no_request_or_reply_and_its_cost_is_settled(
    home, provider, start, is_answered
):
    provider.holds, home.ledger.location.root, home.ledger.location.url = True, home.root, ""
    run, other = start([PRIVATE]), start("b")
    home.kit.advance("1m")
    home.ledger.runs.cancel(run, "No.")
    if is_answered:
        provider.end(provider.batches[0])
        home.kit.advance("10m")
    assert [x for x in traces(home.ledger, home.root) if b"deferred" in x]
    forget(home.kit, [home.ledger.runs.get(run)])
    assert traces(home.ledger, home.root) == []
    if not is_answered:
        provider.end(provider.batches[0])
    assert home.kit.show(other).output == ["b"]
    assert sum(home.kit.show(x).cost_usd for x in (run, other)) == pytest.approx(provider.total)
    assert traces(home.ledger, home.root) == leftovers(home.ledger) == []


def test_to_cancel_a_batchs_own_run_is_to_stop_waiting_for_it(home, provider, start):
    provider.holds = True
    run = start("ab")
    home.kit.advance("1m")
    provider.work(provider.batches[0], 1)
    [own] = home.ledger.connection.call("ZRANGE", f"duly:runs:{store.NAME}", 0, -1)
    home.ledger.runs.cancel(own.decode(), "Now.")
    home.kit.advance("1m")
    assert home.kit.show(run, settle=False).output == ["a", "b"]
    assert (len(provider.batches), len(provider.bill), provider.singles) == (1, 2, 1)


def test_each_turn_of_a_deferred_job_is_a_batch_that_stores_no_secret(home, provider):
    home.write(".env", "SHOP_TOKEN=made-up-token-42")
    home.kit.engine.workspace.load_env()
    home.write("notes", "It is made-up-token-42.")
    provider.script = [calls("read", path="notes"), Reply("So made-up-token-42.")]
    home.job('deferred = true\ntools = ["read"]', CLAUDE)
    assert home.run().state == "succeeded" and (len(provider.batches), provider.singles) == (2, 0)
    assert provider.requests[1].results == ["It is made-up-token-42."]
    assert "cache_control" not in str(provider.requests) and "made-up-token" not in home.stored()


def test_a_deferred_job_needs_the_key_of_its_own_model(home, provider):
    tables = f'providers.openrouter.base_url = "{provider.url}/v1"\n'
    tables += f'providers.google = {{ base_url = "{provider.url}", api_key = "${{MY_KEY}}" }}'
    home.write("policies/providers.toml", tables)
    home.job('deferred = true\nevery = "1d"', "data")
    assert overview(home.deployment)[0].needs == ["MY_KEY"]
    error = home.run().error
    assert "MY_KEY" in error and "remove `deferred`" in error and not provider.requests


def test_a_sample_and_a_trial_pay_in_full_and_allow_for_that(home, provider, capsys):
    home.job('deferred = true\nhydrate = "seq 4"', CLAUDE)
    sample = home.kit.show(samples.start(home.deployment, "job", None, 1))
    projection = samples.project(home.deployment, sample.id)
    assert (projection.cost_usd, projection.run_usd) == (0.00035, 4 * 0.00035 / 2)
    assert home.run().cost_usd == 0.00035 / 2
    [pair] = trials.start(home.deployment, "job", CLAUDE, 1).items()
    home.kit.settle()
    print_comparisons([compared := trials.compare(home.ledger, *pair)])
    assert compared.recorded.cost_usd + compared.recorded.batch_saving_usd == 0.00035
    assert compared.trial.cost_usd == 0.00035
    printed = capsys.readouterr().out
    assert "were deferred" in printed and "No other model was tried" in printed


@pytest.mark.parametrize(
    ("value", "model", "error"),
    [
        ("true", "bulk", "cannot be deferred"),
        ('"soon"', CLAUDE, "length of time"),
        ("true", "google:x", "mean 'google/x'"),
    ],
)
def test_what_cannot_be_deferred_is_refused(home, value, model, error):
    home.job(f"deferred = {value}", model)
    assert error in str(home.problems)


def test_1000_calls_whose_workers_are_killed_throughout_are_billed_once_at_half_price(
    model_site, provider
):
    site, kills = model_site, []

    def kill(moment):
        """Kill the processes that are running steps, once for each moment."""
        if moment in kills:
            return False
        kills.append(moment)
        pids = [x["pid"] for x in site.ledger.history.executors() if x["holds"]]
        for pid in filter(alive, pids):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return until(lambda: not any(map(alive, pids)))

    def hook(event, batch):
        if kill(event) and event == "creating":
            raise ConnectionResetError

    def count(pattern):
        return len(site.ledger.connection.call("KEYS", pattern))

    provider.hook = hook
    site.flows(f"""
        from duly.ai.batches import store, submission  # once, and not after each kill
        import pydantic_ai.models.anthropic, duly.ai.agent

        store.QUIET, submission.MIN_POLL, submission.LISTED_WITHIN = 1, 0.2, 2
        echo = flow("echo", each(ask("Echo.", model="{CLAUDE}", deferred=True, max_tokens=100)))
    """)
    worker = site.worker()
    run = site.call("echo", list(range(1000)))
    until(lambda: count("duly:deferred:*") > 300 or kills, timeout=120)
    kill("gathering")
    until(lambda: site.ledger.history.checkpoints_named(run, "model 1"), timeout=240)
    kill_family(worker)
    site.worker()
    view = site.wait(run, timeout=240)
    assert view.output == list(map(str, range(1000))) and len(kills) == 4
    assert provider.bill == [((100 * 1 + 50 * 5) / 2e6, True)] * 1000
    assert view.cost_usd == view.known_usd == 0.175
    assert sum(len(batch.requests) for batch in provider.batches) == 1000
    until(lambda: not leftovers(site.ledger))
