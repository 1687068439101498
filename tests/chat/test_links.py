"""The link at the end of an alert, on a channel that has no buttons."""

import html
import re
from types import SimpleNamespace

import pytest
import redis
from starlette.testclient import TestClient

from duly.chat import link_page
from duly.operations import audit, inbox, runs
from support import until
from support.receivers import Receiver


@pytest.fixture
def owner(office, monkeypatch):
    monkeypatch.setenv("DULY_WEB_URL", "https://duly.example.com")
    with Receiver() as receiver:
        receiver.policy = f'channels.me = {{ url = "{receiver.apprise_url}", own = true }}\n'
        office.policies(receiver.policy)
        yield receiver


@pytest.fixture
def browser(office):
    office.workspace = office.engine.workspace
    return TestClient(link_page.build(SimpleNamespace(deployment=office)))


def link(owner):
    return re.search(r"\nhttps://duly.example.com(/answer/\w+)$", owner.texts[-1])[1]


def form(page):
    return dict(re.findall(r'type="hidden" name="(\w+)" value="(\w+)"', page.text))


def test_only_a_post_answers_and_only_once(office, owner, browser, readers, server):
    run = office.ask("</textarea><script>Hello")
    page = browser.get(path := link(owner))
    assert "<script>" not in page.text and "</textarea><script>Hello" in html.unescape(page.text)
    approve = form(page) | {"do": "Approve", "draft": "Good\r\nmorning"}
    browser.get(path, params=approve), browser.head(path, params=approve)
    assert browser.post(path, data=approve | {"stamp": "other"}).status_code == 409
    assert browser.post(path, data=approve | {"item": "1"}).status_code == 400
    assert len(office.inbox) == 1
    assert "Approved with your edit" in browser.post(path, data=approve).text
    again = browser.post(path, data=approve | {"do": "Reject"})
    assert again.status_code == 409 and "Approved by the link sent to me" in again.text
    assert (office.after(0, run.id).state, readers.texts) == ("succeeded", ["Good\nmorning"])
    assert [x.via for x in audit.changes(office) if x.action == "inbox.approve"] == ["link"]
    stored = b"".join(x.read_bytes() for x in server.folder.rglob("*.aof"))
    assert b"Hello" in stored and path.rpartition("/")[2].encode() not in stored


def test_a_link_does_not_answer_a_later_draft_of_its_run(office, owner, browser):
    run = office.ask()
    approve = form(browser.get(path := link(owner))) | {"do": "Approve"}
    inbox.decide(office, office.inbox[0], approved=False)
    office.after(1, run.id)
    runs.retry(office, runs.find(office.ledger, run.id))
    office.after(0, run.id)
    assert browser.post(path, data=approve).status_code == 409 and len(office.inbox) == 1


def test_a_failures_link_has_retry(office, owner, browser):
    run = office.fail()
    (office.root / "mended").touch()
    browser.post(link(owner), data=form(browser.get(link(owner))) | {"do": "Retry"})
    assert office.after(1, run.id).state == "succeeded"


def test_a_link_stops_working_if_it_is_altered_turned_off_or_old(office, owner, browser, server):
    office.policies(owner.policy + 'approval_links = "12h"')
    office.ask()
    path = link(owner)
    assert browser.get(path).status_code == 200
    assert browser.get(path[:-1]).status_code == 404
    office.policies(owner.policy + "approval_links = false")
    until(lambda: browser.get(path).status_code == 404)
    client = redis.Redis.from_url(server.url)
    assert {round(client.ttl(x) / 3600) for x in client.keys("duly:chat:link:*")} == {12}


def test_a_channel_that_others_read_gets_no_link(office, owner):
    office.policies(f'alerts = ["me"]\nchannels.me.url = "{owner.apprise_url}"')
    office.ask()
    assert "duly approve" in owner.texts[0] and "/answer/" not in owner.texts[0]
