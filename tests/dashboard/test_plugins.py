"""What a plug-in can add to the web process, and to the way that runs are shown."""

import json

import pytest
from pydantic_core import to_json
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from duly import flow, sleep
from duly.operations.attention import CHECKS, Problem
from duly.operations.views import RUN_EXTENSIONS, RunExtension
from duly.web import address
from duly.web.app import ROUTES, App, Route, Site
from duly.web.dashboard import PAGES, PANELS, Page, Panel


@pytest.fixture
def add(monkeypatch):
    return lambda point, *more: monkeypatch.setitem(vars(point), "items", [*point.items, *more])


@pytest.fixture
def run(dashboard):
    return dashboard.kit.run(flow("naps", sleep(1)))


@pytest.mark.parametrize(
    ("place", "url", "render", "text"),
    [
        ("home", "/", lambda request: request.person, "ada"),
        ("job", "/jobs/naps", lambda request: request.job, "naps"),
        ("run", "/runs/{}", lambda request: request.run["state"], "succeeded"),
        ("run stats", "/runs/{}", lambda request: request.run["name"], "naps"),
        ("step", "/runs/{}", lambda request: request.step.kind, "sleep"),
    ],
)
def test_a_panel_gets_its_subject_and_its_text_is_escaped(
    dashboard, add, run, place, url, render, text
):
    add(PANELS, Panel(place, "<i>Mine", lambda request: f"<b>{render(request)}"))
    add(PANELS, Panel(place, "Nothing to say", lambda request: None))
    assert f"<i>Mine <b>{text}" in dashboard.text(url.format(run.id))
    assert "Nothing to say" not in dashboard.text(url.format(run.id))


def test_a_page_is_in_the_navigation_and_behind_the_sign_in(dashboard, add):
    def handle(request):
        return PlainTextResponse(f"{request.http.method} by {request.person}")

    add(PAGES, Page("/mine", handle, handle, nav="Mine"))
    dashboard.client = dashboard.stranger()
    assert dashboard.client.get("/mine").status_code == 401
    dashboard.client.get(dashboard.link())
    assert dashboard.html(dashboard.follow("/", "Mine")) == "GET by ada"
    assert dashboard.post("/mine") == "POST by ada"
    assert dashboard.client.post("/mine").status_code == 403


def test_problems_are_listed_with_the_worst_first(dashboard, add):
    found = [Problem("waiting", "Water it"), Problem("failed", "It is dry", link="/plants")]
    add(CHECKS, lambda deployment: found)
    assert "It is dry Water it" in dashboard.text("/")
    assert dashboard.follow("/", "It is dry") == "/plants"


def test_a_field_of_a_run_is_an_attribute_and_is_in_its_json(dashboard, add, run):
    class Owners(RunExtension):
        def fields(self, ledger, run, *, detailed):
            return {"owner": "ada"}

        def note(self, run):
            return f"owned by {run.owner}"

    add(RUN_EXTENSIONS, Owners())
    shown = json.loads(to_json(dashboard.kit.show(run)))
    assert (shown["owner"], shown["delivery"]["state"]) == ("ada", "none")
    assert "owned by ada" in dashboard.text("/runs")


@pytest.mark.parametrize(("hooks_only", "statuses"), [(False, [200, 200]), (True, [200, 404])])
def test_a_route_loads_when_asked_for_and_is_exposed_only_if_it_says_so(
    dashboard, add, monkeypatch, hooks_only, statuses
):
    built = []

    def build(site):
        built.append(site)
        return PlainTextResponse("pong")

    monkeypatch.setattr(address, "build", build, raising=False)
    factory = "duly.web.address:build"
    add(ROUTES, Route("/open/", factory, exposed=True), Route("/ping", factory))
    client = TestClient(App(Site(dashboard.deployment, "127.0.0.1", 8040, hooks_only)))
    assert not built
    assert [client.get(path).status_code for path in ("/open/any", "/ping")] == statuses


@pytest.mark.parametrize(
    ("policy", "fixed"),
    [
        ("# no hooks yet", False),
        ('[hooks.builds]\nsecret = "${UNSET_SECRET}"', False),
        ('[hooks.builds]\nsecret = "${SET_SECRET}"', True),
        ("[hooks.builds", True),
    ],
)
def test_the_port_is_fixed_while_a_hook_may_have_senders(dashboard, monkeypatch, policy, fixed):
    monkeypatch.setenv("SET_SECRET", "a-long-enough-secret-for-a-hook")
    dashboard.write("policies/more.toml", policy)
    assert address.needs_fixed_port(dashboard.deployment.workspace) == fixed
