"""OpenClaw's `/hooks/agent`."""

import pytest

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
