"""Prompt caching, and what a reservation covers beyond plain tokens."""

import uuid

import pytest
from pydantic_ai.messages import ModelRequest
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.models.test import TestModel as AnyModel
from pydantic_ai.native_tools import WebSearchTool

from duly import ask, each, flow
from duly.ai.providers import Route
from duly.ai.settings import AiSettings
from duly.ai.worst_case import WorstCase
from duly.budgets.costs import costs
from support.billing_provider import BillingProvider
from support.provider import Failure, Provider, Reply, calls, policies

SONNET = "anthropic/claude-sonnet-5-5"


@pytest.fixture
def provider():
    with BillingProvider() as provider:
        yield provider


@pytest.fixture
def unbilled(home):
    with Provider() as provider:
        home.write("policies/providers.toml", policies(provider))
        yield provider


def test_a_ten_turn_loop_reads_its_cache_and_costs_what_is_billed(home, provider):
    for number in range(9):
        home.write(f"{number}.txt", f"File {number}. " + "words " * 3000)
    provider.answer = lambda request: (
        Reply("", [("read", {"path": f"{request.turn}.txt"})], input=0)
        if request.turn < 9
        else Reply(input=0)
    )
    home.job('tools = ["read"]', SONNET)
    run = home.run()
    uses = [use for charge in home.ledger.spend.charges(run.id) for use in charge.uses]
    uncached = sum(use.input * 2 + use.output * 10 for use in uses) / 1e6
    assert run.cost_usd == pytest.approx(provider.total) and provider.total < 0.32 * uncached
    assert costs(home.deployment).cache_saving_usd == pytest.approx(uncached - provider.total)
    assert sum(use.cached for use in uses) > 0.75 * sum(use.input for use in uses)


@pytest.mark.parametrize(("limit", "pays"), [(1, True), (None, False)])
def test_a_long_prompt_is_cached_for_an_each_that_goes_in_rounds(home, provider, limit, pays):
    provider.answer = lambda request: Reply(input=0)
    work = each(ask("A rule. " * 1000, model=SONNET), limit=limit)
    run = home.kit.run(flow(f"f{uuid.uuid4().hex}", work), ["a", "b", "c"])
    assert run.cost_usd == pytest.approx(provider.total)
    assert (
        costs(home.deployment).cache_saving_usd > 0,
        "cache_control" in str(provider.requests),
    ) == (pays, pays)


@pytest.mark.parametrize(("tools", "options"), [([], {"mode": "explicit"}), (["read"], None)])
def test_a_single_call_does_not_pay_for_openais_cache(home, unbilled, tools, options):
    home.job(f"tools = {tools}", "openai/gpt-5.6-terra")
    assert home.run().state == "succeeded"
    assert unbilled.requests[0].body.get("prompt_cache_options") == options


def test_own_prices_cover_the_cache_and_a_fee_and_the_cap_holds(home, unbilled):
    home.settings("""
        [prices."local/fee"]
        input = 10
        output = 20
        cache_read = 1
        request = 0.01
    """)
    cached = {"prompt_tokens_details": {"cached_tokens": 80}}
    unbilled.answer = lambda request: Reply(usage=cached)
    home.job("max_tokens = 50\nbudget = { day = 0.031 }", "local/fee")
    paid = [home.run().cost_usd for _ in range(3)]
    assert paid == [pytest.approx(0.01 + (20 * 10 + 80 * 1 + 50 * 20) / 1e6)] * 2 + [0]


def test_a_cap_that_is_too_small_says_how_much_the_call_needs(home, unbilled):
    home.job("max_tokens = 1_000_000\nbudget = { run = 0.0001 }")
    assert "With $0.00 spent and $2.00 to reserve for its next call" in home.run().error


def most(model, native=(), **settings):
    request = ModelRequestContext(
        model=AnyModel(),
        messages=[ModelRequest.user_text_prompt("x" * 100_000)],
        model_settings=settings,
        model_request_parameters=ModelRequestParameters(native_tools=list(native)),
    )
    route = Route(model, model.partition("/")[0], None, "", 1)
    return WorstCase(route, request, AiSettings(), 10_000, False, False).needs["usd"]


def test_a_reservation_covers_cache_writes_searches_fees_and_thinking():
    plain = most(SONNET).most
    assert most(SONNET, cache=True).most == pytest.approx(plain + 0.05, abs=0.001)
    assert most(SONNET, cache="1h").most == pytest.approx(plain + 0.2, abs=0.002)
    assert most(SONNET, [WebSearchTool(max_uses=3)]).most > plain + 3 * 0.01 + 3 * 0.02
    assert most("openrouter/perplexity/sonar").most > 0.11 + 0.012  # its fee is in no listing there
    assert most(SONNET, thinking="high").most == plain  # Claude's thinking is within the cap
    assert most(SONNET, thinking="high").least > most(SONNET).least + 1024 * 10e-6
    grok = "openrouter/x-ai/grok-4"
    assert most(grok, thinking="high").most == pytest.approx(most(grok).most + 0.15)


def test_a_slow_reply_that_a_gateway_cuts_off_is_not_bought_again(home, unbilled, monkeypatch):
    monkeypatch.setattr("duly.ai.calls._SLOW", 0)
    unbilled.script = [calls("read", path="."), Failure(504, {"message": "Timed out."})]
    home.job('tools = ["read"]\nfallbacks = ["openai/gpt-4o-mini"]\non_failure = "retry"')
    run = home.run()
    assert "is not asked for again" in run.error and len(unbilled.requests) == 2
    assert home.kit.retry(run).output == "Done." and len(unbilled.requests) == 3
