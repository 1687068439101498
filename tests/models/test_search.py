"""The tool `search`."""

import os

import pytest

from duly.budgets.costs import costs
from duly.ledger.spend import Total
from support.provider import Reply, calls
from support.receivers import Receiver

KEY = "key-of-the-engine"
FOUND = {"title": "Soil &amp; rain", "url": "https://example.com/soil"}


def brave(request):
    if request.headers["X-Subscription-Token"] != KEY:
        return 422, {}, {"error": {"code": "SUBSCRIPTION_TOKEN_INVALID"}}
    text = f"On <strong>{request.query['q']}</strong>."
    return 200, {}, {"type": "search", "web": {"results": [FOUND | {"description": text}]}}


def tavily(request):
    if request.headers["Authorization"] != f"Bearer {KEY}":
        return 401
    return 200, {}, {"results": [FOUND | {"content": f"On {request.json['query']}."}]}


def searxng(request):
    if request.query.get("format") != "json":
        return 200, {}, b"<html>"
    return 200, {}, {"results": [FOUND | {"content": f"On {request.query['q']}."}]}


@pytest.fixture
def engine(home, provider):
    with Receiver() as receiver:

        def use(answer, options="", key=KEY):
            receiver.answer = answer
            os.environ.update(BRAVE_API_KEY=key, TAVILY_API_KEY=key)
            home.settings(f'[search.{answer.__name__}]\nurl = "{receiver.url}/search"\n{options}')
            provider.script = [calls("search", query="a & b=c")]
            return receiver

        yield use


def cost(home, run):
    return Total.of(home.ledger.runs.get(run.id)["spend"]).cost


@pytest.mark.parametrize(("answer", "fee"), [(brave, 0.005), (tavily, 0.008), (searxng, 0)])
def test_a_search_gives_its_results_and_its_fee_is_counted(home, provider, engine, answer, fee):
    engine(answer)
    home.job('tools = ["search"]')
    assert cost(home, home.run()) == pytest.approx(2 * 0.0002 + fee)
    assert provider.requests[1].results == ["Soil & rain\nhttps://example.com/soil\nOn a & b=c."]
    assert KEY not in home.stored()
    assert costs(home.deployment).anomalies == []  # the engine is no model from outside the tier


def test_a_search_that_the_budget_has_no_room_for_is_not_made(home, engine):
    receiver = engine(brave, "price = 0.5")
    home.job('tools = ["search"]\nbudget.run = 0.4')
    assert "reached its budget" in str(home.run().error)
    assert not receiver.requests


@pytest.mark.parametrize("answer", [brave, tavily])
def test_a_wrong_key_fails_the_run_so_that_no_report_is_made_up(home, provider, engine, answer):
    engine(answer, key="another-key")
    home.job('tools = ["search"]')
    run = home.run()
    assert f"{answer.__name__} answered a search with 4" in str(run.error)
    assert cost(home, run) == pytest.approx(0.0002)


@pytest.mark.parametrize(
    ("model", "tool"),
    [
        ("anthropic/claude-haiku-4-5", "web_search"),
        ("openai/gpt-5.5", "web_search"),
        ("google/gemini-3-flash-preview", "googleSearch"),
        ("openrouter/openai/gpt-4o", "openrouter:web_search"),
    ],
)
def test_with_no_engine_the_provider_searches_in_a_call_of_its_own(home, provider, model, tool):
    home.job('tools = ["search"]', model)
    provider.script = [calls("search", query="soil"), Reply("It is brown.")]
    assert home.run().state == "succeeded"
    first, search, last = provider.requests
    assert tool in str(search.body["tools"]) and tool not in str(first.body["tools"])
    assert search.prompt.endswith("soil") and "It is brown." in last.results[0]


def test_the_providers_fee_is_reserved_and_then_charged(home, provider):
    home.settings('prices."anthropic/claude-haiku-4-5" = { input = 0, output = 0, search = 0.3 }')
    searched = Reply(usage={"server_tool_use": {"web_search_requests": 2, "web_fetch_requests": 0}})
    provider.script = [calls("search", query="soil"), searched, calls("search", query="rain")]
    home.job('tools = ["search"]\nbudget.run = 1', "anthropic/claude-haiku-4-5")
    run = home.run()
    assert "reached its budget" in str(run.error)
    assert (cost(home, run), len(provider.requests)) == (pytest.approx(0.6), 3)
