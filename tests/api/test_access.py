"""What a token cannot do."""

import re
from datetime import timedelta

import pytest
import redis

from duly import approval, flow, limits, step
from duly.api import tokens
from duly.api.operations import OPERATIONS
from duly.errors import Conflict
from duly.operations import inbox

# Stated here again, so that a route cannot be added or opened up by accident.
SCOPES = {
    "read": "list_runs get_run stream_run get_log list_jobs explain_job list_inbox get_item "
    "get_health get_costs list_failed_items",
    "run": "start_run shadow_run cancel_run retry_run emit_event",
    "manage": "add_job put_job edit_job remove_job pause_job resume_job approve reject",
}


def test_every_route_refuses_no_token_a_wrong_one_and_each_lesser_scope(api):
    needs = {name: scope for scope, names in SCOPES.items() for name in names.split()}
    assert needs.keys() == OPERATIONS.keys()
    scoped = {scope: api.token(scope, scope) for scope in SCOPES}
    agent = api.token("agent", "manage", agent=True)
    for name, operation in OPERATIONS.items():
        path = re.sub(r"{\w+}", "x", operation.path)
        request = f"{operation.method} {path}"
        assert api.client.request(operation.method, path).status_code == 401
        assert api.send(request, token="duly_wrong").headers["www-authenticate"] == "Bearer"
        api(request, token=agent, status=403)
        for rank, token in enumerate(scoped.values()):
            is_lesser = rank < list(SCOPES).index(needs[name])
            assert (api.send(request, token=token).status_code == 403) == is_lesser, request
    assert api.client.post("/mcp").status_code == api.client.get("/none").status_code == 401


def test_a_token_is_stored_as_a_digest_and_stops_when_it_expires_or_is_revoked(api, server):
    brief, other = api.token("brief", "read", seconds=60), api.token("other", "read")
    with pytest.raises(Conflict):
        api.token("brief", "manage")
    stored = redis.Redis.from_url(server.url).hgetall("duly:token:/api")
    assert len(stored) == 3 and brief.removeprefix("duly_") not in str(stored)
    api("GET /runs", token=brief), api("GET /runs", token=other)
    api.kit.now += timedelta(seconds=61)
    tokens.revoke(api.ledger, "other")
    assert "expired" in api("GET /runs", token=brief, status=401)["detail"]
    assert "revoked" in api("GET /runs", token=other, status=401)["detail"]
    api("GET /runs", token=api.token("other", "read"))
    api("GET /runs", token=other, status=401)


def test_a_run_token_cannot_define_work(api):
    @step
    def shell(times: int = 1, *, line: str) -> str:
        return line

    flow("tidy", shell.s(line="ls"))
    api.jobs('[says]\ncommand = "echo mine"\n[gone]\ncommand = "false"\n[nightly]\nflow = "tidy"\n')
    token, other = api.token("app", "run"), {"spec": {"line": "echo theirs"}}
    for name in ("duly.command", "duly.apply_proposal", "duly.alert", shell.name):
        api.start(name, other, token, status=404)
    said = api("POST /runs?wait=5", {"name": "says", "input": other}, token)
    assert said["output"] == "mine\n"
    for name in ("tidy", "nightly"):
        assert api.start(name, {"line": "rm"}, token, status=422)["field"] == "input.line"
        api(f"POST /jobs/{name}/shadow", {"input": {"line": "rm"}}, token, status=422)
        api.start(name, {"times": 2}, token)
    api(f"POST /runs/{said['id']}/retry", {"from_step": "command"}, token, status=403)
    failed = api("POST /runs?wait=5", {"name": "gone"}, token)["id"]
    api(f"POST /runs/{failed}/retry", {"input": other}, token, status=422)
    api("DELETE /jobs/gone")
    api(f"POST /runs/{failed}/retry", token=token, status=403)


def test_a_token_that_is_held_to_some_flows_sees_nothing_of_the_others(api):
    for name in ("orders", "refunds", "payroll"):
        flow(name, approval("Go?"))
    api.jobs('[payday]\nflow = "payroll"\nevery = "1d"\n')
    token, own = api.token("shop", "manage", "orders", "refunds", "later"), []
    for number, name in enumerate(["orders", "orders", "refunds", "orders", "refunds"]):
        api.kit.now += timedelta(seconds=1)
        hidden = api.start("payroll", 1, idempotency_key=f"hidden-{number}")["id"]
        own.append(api.start(name, 1, token, idempotency_key=hidden)["id"])
    assert [x["id"] for x in api.pages("GET /runs?limit=2", token)] == own[::-1]
    assert {x["run"] for x in api.pages("GET /inbox?limit=2", token)} == {*own}
    assert [x["name"] for x in api.pages("GET /jobs?limit=1", token)] == ["orders", "refunds"]

    item = inbox.find(api.ledger, hidden).id
    asks = {
        hidden: "GET /runs/{}|GET /runs/{}/log|GET /runs/{}/stream|POST /runs/{}/cancel|POST /runs/{}/retry",
        "hidden": "GET /runs/{}|POST /inbox/{}/approve",
        "payroll": "GET /runs/{}|GET /runs?name={}|GET /jobs/{}|POST /jobs/{}/shadow",
        "payday": "GET /jobs/{}|POST /jobs/{}/pause|POST /jobs/{}/resume",
        item: "GET /inbox/{}|POST /inbox/{}/approve|POST /inbox/{}/reject",
    }
    for real, requests in asks.items():
        for request in requests.split("|"):
            absent = api.send(request.format("absent"), token=token)
            answer = api.send(request.format(real), token=token)
            assert (answer.status_code, answer.text) == (404, absent.text.replace("absent", real))
    for name in ("payrol", "later"):
        assert "payroll" not in str(api.start(name, token=token, status=404))
        assert "payroll" not in str(api(f"GET /jobs/{name}", token=token, status=404))
    for request in ("GET /health", "GET /costs", "POST /events", "POST /jobs", "PUT /jobs/later"):
        api(request, token=token, status=403)
    api("PATCH /jobs/orders", token=token, status=403)
    api(f"POST /inbox/{own[0]}/approve", token=token)


def test_too_many_requests_and_too_large_a_body_are_refused(api, monkeypatch):
    token = api.token("slow", "read", rate="2/h")
    api("GET /runs", token=token), api("GET /runs", token=token)
    refusal = api.send("GET /runs", token=token)
    assert refusal.status_code == 429 and 1000 < int(refusal.headers["retry-after"]) <= 1800
    large = api.start("any", "x" * limits.API_BYTES.value, status=413)
    assert "DULY_MAX_API_BYTES" in large["detail"]
    unsized, headers = iter([b" " * 2**22, b"{}"]), {"authorization": f"Bearer {api.manage}"}
    assert api.client.post("/runs", content=unsized, headers=headers).status_code == 413
    monkeypatch.setitem(vars(limits.API_OPEN), "value", 0)
    assert "DULY_MAX_API_OPEN" in api("GET /runs", status=429)["detail"]
