"""OpenClaw's `/hooks/agent`."""

import pytest

from duly.errors import Unavailable
from duly.hooks import events, overview

HOOK = """protocol = "openclaw"
agents = { main = "work", ops = "ops" }
destinations = { "telegram:42" = "other" }
[channels.usual]
command = "cat >> usual"
[channels.other]
command = "cat >> other"
"""
JOBS = """
[work]
on = "agent"
command = "cat"
deliver = "usual"
[ops]
on = "agent"
command = "exit 3"
"""


@pytest.fixture
def agent(desk):
    desk.open(HOOK, JOBS, name="agent")
    return lambda key=None, status=200, headers=(), **body: desk.post(
        {"message": "hi"} | body, key, "/hooks/agent", headers, status=status
    ).json()


def test_it_is_off_unless_it_is_declared(desk):
    desk.open()
    desk.post({"message": "hi"}, path="/hooks/agent", status=404)


def test_a_key_replays_the_run_and_a_changed_message_starts_another(desk, agent):
    first = agent("k")
    assert first == {"ok": True, "runId": desk.runs()[0].id}
    assert first == agent(idempotencyKey="k") == agent(headers={"x-openclaw-idempotency-key": "k"})
    assert first == agent("k", headers={"authorization": None, "x-openclaw-token": "open sesame"})
    assert len({x["runId"] for x in (first, agent("k", message="ho"), agent(), agent())}) == 4
    assert desk.runs("ops") == []


def test_completion_tells_execution_and_delivery_and_never_the_reply(desk, agent):
    def completion(**body):
        agent("k", **body)
        desk.kit.advance(0)
        return agent("k", waitForCompletion=True, **body)["completion"]

    sent = {"status": "ok", "replyDisposition": "visible"}
    assert completion(deliver=False) == sent | {"delivered": False, "deliveryAttempted": False}
    assert completion(channel="telegram", to="42")["delivered"]
    assert [(desk.root / name).exists() for name in ("usual", "other")] == [False, True]
    assert completion() == sent | {"delivered": True, "deliveryAttempted": True}
    assert completion(agentId="ops")["status"] == "error"


def test_a_request_chooses_nothing_that_the_hook_does_not_allow(desk, agent):
    for body in (
        {"message": " "},
        {"agentId": "root"},
        {"sessionKey": "main"},
        {"sessionMode": "persistent"},
        {"channel": "telegram"},
        {"channel": "telegram", "to": "43"},
        {"idempotencyKey": "k" * 257},
    ):
        assert agent(status=400, **body)["ok"] is False
    assert agent(model="big", name="CI", command="rm")["ignored"] == ["model"]
    assert desk.inputs() == [{"message": "hi", "name": "CI"}]


def test_events_for_different_destinations_never_share_a_batch(desk):
    desk.open(HOOK, JOBS.replace('deliver = "usual"', 'deliver = "usual"\nbatch = 9'), name="agent")
    for body in ({}, {"deliver": False, "to": "unread"}, {"channel": "telegram", "to": "42"}, {}):
        desk.post({"message": "secret" if body else "hi"} | body, path="/hooks/agent")
    desk.kit.advance(60)
    said = [(desk.root / name).read_text() for name in ("usual", "other")]
    assert [(x.count("hi"), x.count("secret")) for x in said] == [(2, 0), (0, 1)]


def test_a_request_may_lower_the_time_limit_think_and_choose_a_model_that_the_hook_lists(desk):
    def work(status=200, **body):
        reply = desk.post({"message": "hi"} | body, path="/hooks/agent", status=status).json()
        if status != 200:
            return reply["error"]
        node = desk.ledger.graphs.load(desk.ledger.runs.get(reply["runId"])["graph"]).chain[0]
        (prompt,) = node.kwargs.values()
        return node.time_limit, prompt["model"], prompt.get("thinking"), reply.get("ignored")

    hook = 'protocol = "openclaw"\nagents = { main = "work" }\nmodels = { quick = "local/small" }\n'
    hook += '[providers.local]\nbase_url = "http://127.0.0.1:1/v1"'
    job = '[work]\non = "agent"\nprompt = "Go."\nmodel = "local/big"\ntimeout = 60'
    desk.open(hook, job, name="agent")
    assert work(timeoutSeconds=9.5) == (10, "local/big", None, None)
    assert work(timeoutSeconds=600, model="quick") == (60, "local/small", None, None)
    assert work(timeoutSeconds=0, model="local/big", thinking="Low") == (
        60,
        "local/big",
        "low",
        None,
    )
    assert "`models`" in work(400, model="local/other")
    assert "no level" in work(400, thinking="hard")
    assert "thinking" in work(400, thinking="--help")
    desk.open(hook.replace("local/small", "local/opus"), job, name="agent")
    assert "denied" in overview.hooks(desk)[0].reason


def test_an_admitted_request_is_answered_200_though_its_completion_cannot_be_read(
    desk, agent, monkeypatch
):
    def unavailable(*_):
        raise Unavailable("Redis does not answer.")

    first = agent("k")
    desk.kit.advance(0)
    monkeypatch.setattr(events, "disposition", unavailable)
    assert agent("k", waitForCompletion=True) == first
