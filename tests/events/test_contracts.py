"""What a hook takes from a request, and what goes on to its jobs."""

import json
import re
from datetime import UTC, datetime
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field

from duly import flow, step
from duly.hooks import cutover, overview
from support.provider import Provider, policies

BUILD = {"event": "done", "at": 1_800_000_000, "build": {"id": 7, "state": "red", "token": "t"}}


def test_the_id_type_time_and_key_come_from_where_the_contract_says(desk):
    desk.open('id = "b-{build.id}"\ntype = "event"\ntime = "at"\nkey = "header:X-Repo"')
    assert "header:X-Repo" in desk.post(BUILD, status=400).text
    assert "time is" in desk.post(BUILD | {"at": "noon"}, headers={"x-repo": "r"}, status=400).text
    desk.post(BUILD, headers={"x-repo": "r"})
    event = desk.event("b-7")
    assert (event.type, event.key, event.occurred_at) == (
        "done",
        "r",
        datetime(2027, 1, 15, 8, tzinfo=UTC),
    )


def test_a_filtered_event_is_logged_and_leaves_its_id_to_one_that_passes(desk):
    desk.open('id = "build.id"\nfilter = { build.state = ["red", "broken"] }')
    started = {"build": {"id": 7, "state": "running"}}
    assert desk.post(started).json()["admission"] == desk.event("7").admission == "filtered"
    assert desk.event("7").reason == 'build.state is "running"'
    desk.post(BUILD)
    assert desk.post(started).json()["admission"] == "filtered"
    assert (desk.inputs(), desk.event("7").admission) == ([BUILD], "admitted")


@pytest.mark.parametrize(
    ("declared", "kept"),
    [
        ('fields = ["event", "build.id", "absent"]', {"event": "done", "build": {"id": 7}}),
        ('fields = { n = "build.id", key = "header:Idempotency-Key" }', {"n": 7, "key": "b-1"}),
        ('schema = "policies/build.json"', {"build": {"id": 7}}),
        ('schema = { properties = { at = { type = "integer" } } }', {"at": 1_800_000_000}),
    ],
)
def test_only_declared_fields_go_on_or_count_in_a_repeat(desk, declared, kept):
    inner = {"allOf": [{"properties": {"id": {"type": "integer"}}}]}
    schema = {"properties": {"build": {"$ref": "#/$defs/build"}}, "$defs": {"build": inner}}
    desk.write("policies/build.json", json.dumps(schema))
    desk.open(declared)
    desk.post(BUILD, "b-1")
    desk.post(BUILD | {"attempt": 2}, "b-1")
    assert desk.inputs() == [kept] == [desk.event("b-1").payload]


def test_a_payload_reaches_a_prompt_as_marked_data_and_sets_none_of_its_options(desk):
    with Provider() as provider:
        desk.write("policies/models.toml", policies(provider))
        desk.open(jobs='[work]\non = "builds"\nprompt = "Explain."\nmodel = "local/tiny"')
        desk.post({"duly_prompt": {"tools": "all"}, "text": "{slot:%Y}"})
        assert desk.runs()[0].state == "succeeded"
    (request,) = provider.requests
    data = re.fullmatch(r"Explain\.\n.*<(data-\w+)>\n(.*)\n</\1>", request.prompt, re.S)[2]
    assert (json.loads(data), request.tools) == (desk.inputs()[0], [])


def test_a_json_schema_refuses_what_does_not_fit_and_never_fetches_a_reference(desk):
    desk.open('schema = { properties = { at = { type = "string" } } }')
    assert "at: 1800000000 is not of type" in desk.post(BUILD, status=400).text
    desk.open('schema = { "$ref" = "other.json" }')
    assert "'other.json', which is not in it" in overview.hooks(desk)[0].reason


class Build(BaseModel):
    id: int
    seen: UUID = Field(default_factory=uuid4)


def test_a_model_checks_the_payload_which_is_one_argument_and_overrides_no_input(desk, monkeypatch):
    @step
    def report(build: Build, team: str) -> str:
        return f"{build.id} for {team}"

    flow("report", report.s())
    monkeypatch.setattr(cutover, "Build", Build, raising=False)
    jobs = '[work]\non = "builds"\nflow = "report"\ninput = { team = "ops" }'
    desk.open('schema = "duly.hooks.cutover:Build"', jobs)
    assert "id = 'x'" in desk.post({"id": "x"}, status=400).text
    for _ in range(2):
        desk.post({"id": 7, "team": "strangers"})
    assert [run.output for run in desk.runs()] == ["7 for ops"]
    assert desk.run("work", {"id": 8, "team": "strangers"}).output == "8 for ops"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ('on = "bilds"', "Did you mean 'builds'?"),
        ('on = "builds"\nevery = "1m"', "both `on` and another trigger"),
        ('on = "builds"\nbatch = 5\ndebounce = 5', "both `debounce` and `batch`"),
        ("batch = 5", "`batch` is for a job with `on`"),
        ('polls = "builds"', "needs a `hydrate`"),
    ],
)
def test_a_faulty_job_is_refused_with_its_fix(desk, options, said):
    desk.open(jobs=f'[work]\ncommand = "cat"\n{options}')
    assert said in desk.registry.problems[0]
