"""Requests that each provider accepts. The stand-in refuses the others, as the real one does."""

import httpx2
import pytest
from pydantic import BaseModel

from support.provider import Failure, Reply


class Rating(BaseModel):
    stars: int
    remark: str = ""


def reads_and_rates(request):
    if not request.turn:
        return Reply("", [("read", {"path": "."})], thought="I should look.")
    if len(request.tools) == 1:
        return Reply('{"stars": 4}')
    return Reply("", [(request.tools[-1], {"stars": 4})])


@pytest.mark.parametrize(
    "model",
    [
        "openai/gpt-5.4",
        "openai/gpt-5.6-terra",
        "openai/gpt-6.1-sol",
        "openai/gpt-4o-mini",
        "anthropic/claude-sonnet-5-5",
        "anthropic/claude-haiku-4-5",
        "google/gemini-3-flash-preview",
        "google/gemini-3.1-pro-preview",
    ],
)
def test_tools_and_a_type_go_with_any_thinking(home, provider, model):
    provider.answer = reads_and_rates
    for thinking in ("", *(f'thinking = "{x}"' for x in ("off", "minimal", "high", "max"))):
        home.job(f'tools = ["read"]\nreturns = "{__name__}:Rating"\n{thinking}', model)
        run = home.run()
        assert (thinking, run.error, provider.refusals) == (thinking, None, [])
        assert provider.requests[-1].turn == 1 and "4" in str(run.output)
    assert not any(x.body.get("store", x.api == "responses") for x in provider.requests)


@pytest.mark.parametrize(
    ("model", "thinking", "caps"),
    [
        ("data", "", [20_000, 20_000]),
        ("judgment", "", [20_000, 20_000]),
        ("judgment", 'thinking = "off"\nfallbacks = []', [8192]),
        ("openai/gpt-6.1-sol", 'thinking = "off"', [20_000]),
        ("openrouter/deepseek/deepseek-r1", "", [20_000]),
        ("openai/gpt-5.6-terra", 'fallbacks = ["openai/gpt-4o-mini"]', [20_000, 8192]),
    ],
)
def test_each_model_that_will_think_has_room_to(home, provider, model, thinking, caps):
    provider.answer = lambda request: Failure(404, {"code": 404, "message": "No such model"})
    home.job(thinking, model)
    home.run()
    assert [request.cap for request in provider.requests] == caps


def test_the_stand_in_refuses_what_the_providers_do(provider):
    hello, tool = {"role": "user", "content": "Hello."}, {"function": {"name": "read"}}
    altered = {"type": "thinking", "thinking": "Altered.", "signature": "c2lnbmVk"}
    call = {"role": "model", "parts": [{"functionCall": {"name": "read"}}]}
    result = {"role": "user", "parts": [{"functionResponse": {"response": {"value": ""}}}]}
    requests = {
        "chat/completions": {"model": "gpt-5.6-terra", "messages": [hello], "tools": [tool]},
        "responses": {"model": "gpt-4o", "input": [hello], "reasoning": {"effort": "low"}},
        "messages": {
            "model": "claude-sonnet-5-5",
            "max_tokens": 10,
            "messages": [hello, {"role": "assistant", "content": [altered]}, hello],
        },
        "models/gemini-3-flash-preview:generateContent": {"contents": [call, result]},
    }
    with httpx2.Client(base_url=provider.url) as client:
        assert {client.post(x, json=body).status_code for x, body in requests.items()} == {400}
    words = ("/v1/responses", "effort", "cannot be modified", "thought_signature")
    assert all(x in why for x, why in zip(words, provider.refusals, strict=True))
