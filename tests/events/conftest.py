import asyncio
import os
from datetime import timedelta

import httpx2
import pytest
from jobs.conftest import Office

from duly.config import workspace
from duly.hooks import endpoints, events
from duly.operations import runs
from duly.web.app import App, Site


class Desk(Office):
    """An office with the web process's own app in front of it."""

    app = None

    def open(self, hook="", jobs='[work]\non = "builds"\ncommand = "cat"', name="builds"):
        self.write("policies/quiet.toml", "quiet = false")
        secret = "" if "secret =" in hook else 'secret = "open sesame"\n'
        self.write("policies/hooks.toml", f"[hooks.{name}]\n{secret}{hook}")
        self.write("beat/jobs.toml", jobs)
        self.serve()

    def serve(self, **options):
        transport = httpx2.ASGITransport(App(Site(self, "127.0.0.1", 80, **options)))
        self.client = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")

    def request(self, body=None, id=None, path="/hooks/builds", headers=(), **options):
        given = {"authorization": "Bearer open sesame"} | dict(headers)
        given |= {"idempotency-key": id} if id else {}
        given = {name: value for name, value in given.items() if value is not None}
        return self.client.post(path, json=body, headers=given, **options)

    def post(self, *arguments, status=200, **options):
        self.kit.now += timedelta(milliseconds=2)  # runs are listed by when they came
        reply = self.loop.run_until_complete(self.request(*arguments, **options))
        assert reply.status_code == status, reply.text
        return reply

    def runs(self, name="work"):
        self.kit.advance(0)
        return runs.recent(self.ledger, runs.Filter(name), 10_000, full=True)[::-1]

    def inputs(self, name="work"):
        return [run.input for run in self.runs(name)]

    def event(self, id):
        return events.show(self.ledger, "builds", id)


@pytest.fixture
def desk(kit, tmp_path, monkeypatch):
    (root := tmp_path / "desk").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(endpoints, "_POLL_SECONDS", 0)
    monkeypatch.setattr("duly.config.watcher._SETTLE_SECONDS", 0)
    monkeypatch.setattr(workspace, "_from_dotenv", set())
    desk = Desk(kit, root)
    desk.loop = asyncio.new_event_loop()
    yield desk
    desk.loop.close()
    for name in workspace._from_dotenv:
        os.environ.pop(name, None)
