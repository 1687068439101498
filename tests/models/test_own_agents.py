"""A user's own pydantic-ai agent, inside a step."""

import asyncio
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, BinaryContent, RunContext
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from duly import DulyDurability, flow, step
from duly.ai import recorded_calls
from duly.errors import InvalidValue
from duly.operations import inbox
from support.provider import Failure, Reply, calls

CLAUDE, PER_CALL = "claude-haiku-4-5", 100e-6 + 50 * 5e-6
LIMITED = Failure(429, {"type": "rate_limit_error", "message": "Wait."}, {"retry-after": "90"})


@dataclass
class Shop:
    name: str
    refunds: list


class Verdict(BaseModel):
    refunded: int


@pytest.fixture
def make(provider):
    def model(name):
        return AnthropicModel(name, provider=AnthropicProvider(api_key="k", base_url=provider.url))

    def make(*names, harmless=(), **options):
        models = [model(name) for name in names or [CLAUDE]]
        chosen = FallbackModel(*models) if names[1:] else models[0]
        durability = DulyDurability(harmless=harmless)
        return Agent(chosen, name="support", capabilities=[durability], **options)

    return make


@pytest.fixture
def start(home):
    def start(function, *args, **options):
        name = f"own-{uuid.uuid4().hex}"
        run = flow(name, step(function, name=f"{name}.step").s(), **options).delay(*args).id
        home.kit.advance(0)
        return home.kit.show(run, settle=False)

    return start


@pytest.mark.parametrize("edit", [inbox.UNEDITED, {"amount": 5}, None])
def test_an_agent_waits_for_approval_and_repeats_nothing(home, provider, make, start, edit):
    agent, looks, refunds = make(output_type=Verdict, harmless=["look"]), [], []

    @agent.tool
    def look(ctx: RunContext[Shop], order: int) -> dict:
        looks.append(order)
        return {"shop": ctx.deps.name, "paid": 30}

    @agent.tool_plain(requires_approval=True)
    def refund(amount: int) -> str:
        refunds.append(amount)
        return "Refunded."

    def handle(ticket: str) -> Verdict:
        return agent.run_sync(ticket, deps=Shop("Ada's", [])).output

    provider.script = [calls("look", order=7), calls("refund", amount=30)]
    provider.answer = lambda request: calls("final_result", refunded=sum(refunds))
    run = start(handle, "Refund order 7.")
    [item] = inbox.items(home.ledger)
    assert (item.question, item.draft) == ("May support call refund?", {"amount": 30})
    assert (run.state, refunds, item.if_rejected) == ("waiting", [], "go on without it")
    for wrong in ({"amount": "five"}, {}, {"amount": 5, "amounts": 5}):
        with pytest.raises(InvalidValue, match=r"amount.*nothing was approved"):
            inbox.decide(home.deployment, item, approved=True, edit=wrong)
    if edit is None:
        inbox.decide(home, item, approved=False, note="Too late.")
    else:
        inbox.decide(home.deployment, item, approved=True, edit=edit)
    run = home.kit.show(run)
    assert refunds == ([] if edit is None else [30] if edit is inbox.UNEDITED else [5])
    assert run.output == {"refunded": sum(refunds)} and looks == [7]
    assert ("Too late." if edit is None else "Refunded.") in provider.requests[-1].results[1]
    assert len(provider.requests) == 3 and run.cost_usd == pytest.approx(3 * PER_CALL)
    assert all("cache_control" in request.body for request in provider.requests)
    turns, _ = recorded_calls.conversation(
        home.ledger, home.ledger.runs.get(run.id) | {"id": run.id}, "0"
    )
    assert [x.tools[0].name for x in turns] == ["look", "refund", "final_result"]
    assert turns[0].tools[0].result == '{"shop":"Ada\'s","paid":30}' and turns[0].paid


def test_the_manuals_agent_refunds_once_it_is_approved(home, provider, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-anthropic-1234")
    page = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    exec(page.split("```python")[1].split("```")[0], {"__name__": "agents_example"})
    provider.script = [calls("look_up", order=7), calls("refund", order=7, amount=30)]
    run = home.start("tickets", "Please refund order 7.")
    [item] = inbox.items(home.ledger)
    assert item.question == "May support call refund?"
    inbox.decide(home, item, approved=True)
    assert home.kit.show(run).output == "Done."
    assert provider.requests[-1].results[1] == "Refunded $30."


def test_a_budget_stops_an_agent_and_outside_a_step_it_is_left_alone(provider, make, start):
    agent = make()

    async def handle() -> str:
        return (await agent.run("Go. " * 1000)).output

    assert "BudgetExceeded" in start(handle, budget={"run": 0.001}).error and not provider.requests
    assert asyncio.run(handle()) == "Done."


@pytest.mark.parametrize(("kind", "fits"), [("image/png", True), ("text/plain", False)])
def test_only_a_file_of_text_is_reserved_by_the_byte(provider, make, start, kind, fits):
    agent = make()

    async def handle() -> str:
        return (await agent.run(["See.", BinaryContent(b"x" * 500_000, media_type=kind)])).output

    run = start(handle, budget={"run": 0.1})
    assert (run.output, "BudgetExceeded" in str(run.error)) == ("Done." if fits else None, not fits)


def test_a_rate_limit_goes_to_a_fallback_or_is_waited_out_with_no_worker(
    home, provider, make, start
):
    agent = make(CLAUDE, "claude-sonnet-5-5")

    async def handle() -> str:
        return (await agent.run("Go.")).output

    provider.script = [LIMITED, LIMITED]
    run = start(handle)
    assert run.state == "waiting" and len(provider.requests) == 2
    provider.script = [LIMITED]
    run = home.kit.show(run)
    assert run.output == "Done." and run.cost_usd == pytest.approx(2 * PER_CALL)


def test_agents_side_by_side_each_get_their_own_replies_in_any_order(home, provider, make, start):
    agent, order = make(), ["a", "b"]

    async def handle() -> dict:
        results = await asyncio.gather(*(agent.run("Go.", deps={x}, instructions=x) for x in order))
        if order == ["a", "b"]:
            raise RuntimeError
        return {x: result.output for x, result in zip(order, results, strict=True)}

    provider.answer = lambda request: Reply(request.body["system"][0]["text"])
    run = start(handle)
    order.reverse()
    output = home.kit.retry(run).output
    assert output == {"a": "a", "b": "b"} and len(provider.requests) == 2


def test_an_agent_that_has_acted_is_not_started_anew_on_another_prompt(home, provider, make, start):
    agent, sent, prompts = make(), [], iter(["Now is 1.", "Now is 2."])

    @agent.tool_plain
    def send() -> None:
        sent.append(1)

    async def handle() -> None:
        await agent.run(next(prompts))
        raise RuntimeError

    provider.answer = lambda request: Reply() if request.turn else calls("send")
    assert "inside current_run().checkpoint()" in home.kit.retry(start(handle)).error and sent == [
        1
    ]


def test_an_agent_inside_a_tool_and_a_streamed_one_are_metered(home, provider, make, start):
    outer, inner = make(), make()

    @outer.tool_plain
    async def delegate() -> str:
        async with inner.run_stream("Inner.") as stream:
            return await stream.get_output()

    async def handle() -> str:
        return (await outer.run("Outer.")).output

    provider.script = [calls("delegate"), Reply("From inside.")]
    assert start(handle).cost_usd == pytest.approx(3 * PER_CALL)
    assert provider.requests[-1].results == ["From inside."]


def test_a_reply_that_dulys_own_cap_cut_off_is_no_answer(provider, make, start):
    agent, provider.script = make(), [Reply("Half of", cut=True)]

    async def handle() -> str:
        return (await agent.run("Go.")).output

    assert "higher `max_tokens`" in start(handle).error


def test_a_flows_function_is_told_to_run_its_agent_in_a_step(home, provider, make):
    agent = make()

    @flow("own-function")
    def handle() -> str:
        return agent.run_sync("Go.").output

    assert "Run it in a step" in home.kit.run(handle).error and not provider.requests
