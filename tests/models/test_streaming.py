"""A model's text reaches those who stream its run. Other runs make plain requests."""

import json

import pytest

from duly import ask, flow
from support import provider_formats
from support.provider import Failure, Reply


def text_of(result):
    return [(x.offset, x.text) for x in result.stream() if x.kind == "text"]


def in_pieces(monkeypatch, text, *, ends=True):
    """Have the chat API send three characters at a time."""

    def stream(reply, request):
        [last] = provider_formats._chunks(provider_formats.whole(Reply(""), request))
        deltas = [{"content": text[at : at + 3]} for at in range(0, len(text), 3)]
        chunks = [last | {"usage": None, "choices": [{"index": 0, "delta": x}]} for x in deltas]
        return "".join(f"data: {json.dumps(x)}\n\n" for x in chunks + [last] * ends).encode()

    monkeypatch.setattr(provider_formats, "stream", stream)


@pytest.mark.parametrize(
    "model",
    [
        "local/tiny",
        "openai/gpt-6.1-sol",
        "anthropic/claude-haiku-4-5",
        "google/gemini-3.5-flash-lite",
    ],
)
def test_only_a_flow_that_is_streamed_asks_for_a_stream(home, provider, model):
    provider.answer = lambda request: Reply("Good morning.")
    greet = flow("greet", flow("inner", ask("Greet.", model=model)).s())
    unread = home.kit.show(greet.delay().id)
    result = greet.delay()

    assert text_of(result) == [(0, "Good morning.")] and text_of(greet.AsyncResult(unread.id)) == []
    assert [bool(x.body.get("stream")) or ":stream" in x.path for x in provider.requests] == [0, 1]
    read = home.kit.show(result.id)
    assert (read.output, read.tokens, read.cost_usd) == (unread.output, 150, unread.cost_usd)


def test_pieces_leave_out_reasoning_and_secrets(home, provider, monkeypatch):
    reasoning = "<thinking>" + "Let me see. " * 9 + "</thinking>\n"
    in_pieces(monkeypatch, reasoning + "The key is key-of-openai-1234, I think.")
    [(_, text)] = text_of(flow("tell", ask("Tell.", model="local/tiny")).delay())
    assert text == "The key is [providers.openai.api_key], I think."


def test_a_stream_that_stops_short_is_no_answer(home, provider, monkeypatch):
    in_pieces(monkeypatch, "Half of a rep", ends=False)
    result = flow("tell", ask("Tell.", model="local/tiny")).delay()
    assert {offset for offset, _ in text_of(result)} == {0}
    assert home.kit.show(result.id).state == "failed"


def test_a_model_that_may_not_stream_gives_its_text_at_once(home, provider):
    refusal = {"message": "Your organization must be verified to stream this model."}
    provider.script = [Failure(400, refusal), Reply("Hello.")]
    assert text_of(flow("tell", ask("Tell.", model="local/tiny")).delay()) == [(0, "Hello.")]
