"""What each route does, for a token that may do it."""

import json

import pytest
from pydantic import BaseModel
from pydantic_core import to_json

from duly import approval, current_run, each, flow, step, wait_for
from duly.operations import audit, runs


class Line(BaseModel):
    count: int


@pytest.fixture(autouse=True)
def flows(api):
    @step
    def total(lines: list[Line]) -> int:
        print("adding")
        current_run().publish("half")
        return sum(line.count for line in lines)

    @step
    def pay(amount: int) -> int:
        return amount

    flow("total", total.s())
    flow("pay", approval("Pay?") | pay.s())
    flow("paid", wait_for("paid"))


def trail(api):
    return [(x.action, x.name) for x in audit.changes(api.deployment) if x.via == "api"]


def test_a_run_is_started_once_for_a_key_and_read_as_the_command_line_has_it(api):
    order = {"name": "total", "input": {"lines": [{"count": 2}]}, "tags": {"customer": "c-12"}}
    started = api.send("POST /runs", order, idempotency_key="order-7")
    assert (started.status_code, started.json()["state"]) == (201, "queued")
    assert started.headers["location"] == "/api/v1/runs/order-7"
    run = api("POST /runs?wait=5", order, idempotency_key='"order-7"')
    assert (run["id"], run["output"], run["tags"]) == ("order-7", 2, {"customer": "c-12"})
    assert run == api("GET /runs/total") == json.loads(to_json(runs.show(api.ledger, "order-7")[0]))
    assert run.keys() == started.json().keys()
    assert [x["text"] for x in api("GET /runs/order-7/log")["lines"]] == ["adding"]
    other = api.start("total", {"lines": []}, idempotency_key="order-7", status=409)
    assert other["field"] == "idempotency_key"
    assert trail(api) == [("run.start", "total")]


@pytest.mark.parametrize("key", ["backup@2030-01-01T00:00:00Z", "backup", "total"])
def test_a_key_cannot_take_the_id_of_a_slot_or_hide_the_latest_run_of_a_name(api, key):
    api.jobs('[backup]\ncommand = "true"\n')
    first, again = (api.start("paid", idempotency_key=key)["id"] for _ in range(2))
    assert first == again != key


def test_a_stream_has_each_update_and_the_end_and_can_be_resumed(api):
    run = api.start("total", {"lines": []})["id"]
    stream = api.send(f"GET /runs/{run}/stream")
    assert stream.headers["content-type"].startswith("text/event-stream")
    value, end = (
        dict(line.split(": ", 1) for line in x.split("\n"))
        for x in stream.text.strip().split("\n\n")
    )
    assert (value["event"], json.loads(value["data"])["value"]) == ("value", "half")
    assert (end["event"], json.loads(end["data"])["state"]) == ("end", "succeeded")
    resumed = api.send(f"GET /runs/{run}/stream", last_event_id=value["id"]).text
    assert "half" not in resumed and "event: end" in resumed
    assert api(f"GET /runs/{run}/stream", last_event_id="x", status=422)["field"] == "last_event_id"


MISTAKES = [
    ("POST /runs", {}, 422, "name"),
    ("POST /runs", {"name": "totl"}, 404, "name"),
    ("POST /runs", {"name": "total", "inptu": 1}, 422, "inptu"),
    ("POST /runs", {"name": "total"}, 422, "input.lines"),
    ("POST /runs", {"name": "total", "input": {"lines": [{}]}}, 422, "input.lines.0.count"),
    ("POST /runs", {"name": "paid", "tags": {"a b": "c"}}, 422, "tags"),
    ("POST /runs?name=total", {"name": "paid"}, 422, "name"),
    ("GET /runs/none?wait=nan", None, 422, "wait"),
    ("GET /runs/none", None, 404, "run"),
    ("GET /runs?since=soon", None, 422, "since"),
    ("GET /runs?cursor=abc", None, 422, "cursor"),
    ("POST /jobs", {"name": "a", "definition": {"comand": "x"}}, 422, "definition.comand"),
    ("POST /jobs", {"name": "a b", "definition": {"command": "x"}}, 422, "name"),
    ("POST /jobs", {"name": "old", "definition": {"command": "x"}}, 409, "name"),
    ("PATCH /jobs/old", {"set": {"overlap": "never"}}, 422, "set.overlap"),
    ("PATCH /jobs/none", {"set": {"timeout": 5}}, 404, "name"),
    ("POST /inbox/none/approve", None, 404, "item"),
    ("DELETE /runs", None, 405, None),
]


def test_an_error_is_problem_details_that_name_the_field(api):
    api.jobs('[old]\ncommand = "true"\n')
    for request, body, status, field in MISTAKES:
        problem = (response := api.send(request, body)).json()
        assert response.headers["content-type"] == "application/problem+json"
        assert response.status_code == problem["status"]
        assert (problem["status"], problem["field"]) == (status, field), (request, problem)
    assert api.file == '[old]\ncommand = "true"\n' and not trail(api)


def test_runs_are_listed_in_pages_cancelled_retried_and_woken(api):
    ids = []
    for _ in range(5):
        ids.append(api.start("paid")["id"])
        api.kit.advance(1)
    assert [x["id"] for x in api.pages("GET /runs?limit=2&state=waiting&since=1h")] == ids[::-1]
    assert api(f"POST /runs/{ids[0]}/cancel", {"generation": 0})["reason"] == "cancelled by admin"
    assert "had ended" in api(f"POST /runs/{ids[0]}/cancel", status=409)["detail"]
    assert api(f"POST /runs/{ids[0]}/retry")["ended_at"] is None
    stale = api(f"POST /runs/{ids[0]}/cancel", {"generation": 0}, status=409)
    assert "has been retried since" in stale["detail"]
    api.kit.settle()
    assert api("POST /events", {"event": "paid", "payload": 7}) == {"event": "paid", "woken": 5}
    assert api(f"GET /runs/{ids[0]}?wait=5")["output"] == 7
    assert {x for x, _ in trail(api)} == {"run.start", "run.cancel", "run.retry", "event.emit"}


def test_runs_are_found_by_several_tags(api):
    both = api("POST /runs", {"name": "paid", "tags": {"a": "1", "b": "2"}})["id"]
    api("POST /runs", {"name": "paid", "tags": {"a": "1"}})
    assert [x["id"] for x in api.pages("GET /runs?tag=a=1&tag=b=2")] == [both]
    assert len(api.pages("GET /runs?tag=a=1")) == 2


def test_only_manage_retries_failed_items_and_a_stale_retry_does_nothing(api):
    broken = {2}

    @step
    def double(number: int) -> int:
        assert number not in broken
        return 2 * number

    flow("doubles", each(double.s(), errors="keep"))
    run = api("POST /runs?wait=5", {"name": "doubles", "input": [1, 2]})
    assert (run["state"], run["failed_items"]) == ("succeeded", 1)
    retry, token = f"POST /runs/{run['id']}/retry", api.token("app", "run")
    api(retry, token=token, status=403), api(retry, {"failed_items": True}, token, status=403)
    api(retry, {"failed_items": True, "generation": 0})
    assert api(f"GET /runs/{run['id']}?wait=5")["failed_items"] == 1
    broken.clear()
    api(retry, {"failed_items": True, "generation": 0}, status=409)
    api(retry, {"failed_items": True, "generation": 1})
    assert api(f"GET /runs/{run['id']}?wait=5")["output"] == [2, 4]


@pytest.mark.parametrize("errors", ["fail", "keep"])
@pytest.mark.parametrize("count", [10, 30])
def test_failed_items_are_listed_in_pages_and_for_an_agent(api, errors, count):
    @step
    def fetch(number: int) -> int:
        return number

    @step
    def parse(number: int) -> None:
        if number in (101, 105, 109):
            raise LookupError(f"{number} is gone")

    flow("crawl", each(fetch.s() | parse.s(), errors=errors))
    run = api.kit.run("crawl", list(range(100, 100 + count))).id
    listed = api.pages(f"GET /runs/{run}/failed-items?limit=2")
    expected = [(f"{x}", f"LookupError: {x} is gone") for x in (101, 105, 109)]
    assert [(x["item_input"], x["error"]) for x in listed] == expected
    told = api.tool("list_failed_items", run=run, address="0")["items"]
    assert [(x["item_input"], x["error"]) for x in told] == expected
    assert api(f"GET /runs/{run}/failed-items?address=7", status=404)["field"] == "address"


def test_a_large_draft_is_cut_short_in_the_list_and_whole_in_its_item(api):
    flow("letter", approval("Send?"))
    api.start("letter", draft := "word " * 200_000)
    [listed] = api("GET /inbox")["items"]
    assert not listed["whole"] and api(f"GET /inbox/{listed['id']}")["draft"] == draft


def test_the_inbox_is_answered_once_with_an_edit_that_fits(api):
    first, second = (api.start("pay", 100)["id"] for _ in range(2))
    items = {x["run"]: x for x in api.pages("GET /inbox?limit=1")}
    approve = f"POST /inbox/{items[first]['id']}/approve"
    assert api(approve, {"edit": "lots"}, status=422)["field"] == "edit"
    api(approve, {"edit": 50, "version": "9.9-0"}, status=409)
    api(approve, {"edit": 50, "version": items[first]["version"]})
    api(approve, status=404)
    api(f"POST /inbox/{items[second]['id']}/reject", {"note": "no"})
    assert api(f"GET /runs/{first}?wait=5")["output"] == 50
    assert api(f"GET /runs/{second}")["reason"] == "rejected by admin: no"


def test_jobs_are_added_edited_paused_explained_and_removed(api):
    api.jobs("# Mine.\n")
    added = api("POST /jobs", {"name": "b", "definition": {"command": "exit 3", "every": "1h"}})
    assert added["file"] == "beat/jobs.toml"
    api("PATCH /jobs/b", {"set": {"cron": "0 7 * * *"}})
    assert api.file == '# Mine.\n\n[b]\ncommand = "exit 3"\ncron = "0 7 * * *"\n'
    assert api("POST /jobs/b/pause")["paused"] and not api("POST /jobs/b/resume")["paused"]
    api("POST /runs?wait=5", {"name": "b"})
    explained = api("GET /jobs/b")
    assert explained["definition"]["command"] == "exit 3"
    assert [x["state"] for x in explained["slots"]] == ["failed"]
    assert "harmless" in api("POST /jobs/b/shadow", status=422)["detail"]
    assert api("POST /jobs/total/shadow?wait=5", {"input": {"lines": []}})["shadow"]
    assert api("PUT /jobs/a", {"definition": {"flow": "paid", "every": "1d"}})["next_run_at"]
    names = [x["name"] for x in api.pages("GET /jobs?limit=2")]
    assert names == sorted(set(names)) and {"a", "b", "paid", "pay", "total"} <= {*names}
    api("DELETE /jobs/a"), api("DELETE /jobs/b")
    assert api.file == "# Mine.\n" and api("GET /jobs/a", status=404)
    changes = [x.removeprefix("job.") for x, _ in trail(api) if x.startswith("job.")]
    assert changes[::-1] == ["add", "edit", "pause", "resume", "put", "remove", "remove"]
    assert not api("GET /health")["ready"] and api("GET /costs?days=3")["cost_usd"] == 0


def test_an_outage_is_a_503_that_does_not_say_where_the_ledger_is(api, server):
    api.ledger.connection.retry_for = 0
    server.kill()
    response = api.send("GET /health")
    assert (response.status_code, response.headers["retry-after"]) == (503, "5")
    assert str(server.port) not in response.text
