"""The root workspace's build-failure-digest, moved from a poll to a hook and back.

Its CI server repeats, reorders and drops events. The clocks are slow, so the test runs their jobs.
"""

import json
import random
import re
import shutil
import subprocess
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from duly.config.workspace import Workspace
from duly.hooks import events, overview
from duly.web import address
from support import until

ROOT = Path(__file__).parents[2]
FILES = ("beat/builds.toml", "policies/hooks.toml", "flows/builds.py", "flows/ci.py")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        assert self.headers["Authorization"] == "Bearer ci-token"
        page = int(parse_qs(urlsplit(self.path).query)["page"][0])
        self.answer(self.server.failed[(page - 1) * 4 : page * 4])

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.reported += map(int, re.findall(r"Build (\d+)", message["text"]))
        self.answer({})

    def answer(self, value):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


class Ci(ThreadingHTTPServer):
    """A CI server, which is also where the reports go."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.hook = f"http://127.0.0.1:{self.server_port}", None
        self.count, self.failed, self.reported, self.rng = 0, [], [], random.Random(2)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def build(self):
        """Finish six builds, of which three fail. Return the failure whose event is dropped."""
        notices = []
        for status in ("failed", "passed") * 3:
            self.count += 1
            build = {"id": self.count, "branch": "main", "status": status, "token": "private"}
            build["finished_at"] = datetime.now(UTC).isoformat()
            self.failed += [build] * (status == "failed")
            notices.append({"event": "build.started", "build": {"id": self.count}})
            notices += [{"event": "build.completed", "build": build}] * self.rng.randint(2, 3)
        dropped = self.failed[-2]
        self.rng.shuffle(notices)
        for notice in notices if self.hook else ():
            if notice["build"] is not dropped:
                self.send(notice)
        return dropped["id"]

    def send(self, notice):
        return self.hook.post("/hooks/builds", json=notice).raise_for_status()

    @property
    def unreported(self):
        return sorted({build["id"] for build in self.failed} - set(self.reported))


@pytest.fixture
def ci():
    with Ci() as ci:
        yield ci
        ci.shutdown()


def install(site):
    for name in FILES:
        site.write(name, (ROOT / name).read_text())
    # Only the test says when the clocks strike.
    jobs = (ROOT / FILES[0]).read_text().replace('every = "15m"', 'at = "2099-01-01"')
    site.write(FILES[0], jobs.replace('cron = "40 2 * * *"', 'at = "2099-01-01"'))


def test_in_a_fresh_clone_all_of_it_is_off(desk):
    for name in FILES[:3]:
        desk.write(name, (ROOT / name).read_text())
    from flows import builds

    desk.engine.register(builds.describe_builds)
    assert [bool(job.lacks) for job in desk.registry.jobs.values()] == [True] * 3
    assert "needs BUILDS_SECRET" in overview.hooks(desk)[0].reason


def test_every_failed_build_is_reported_once_through_the_whole_cutover(site, ci):
    def run(job):
        site.ledger.runs.wait(started := site.json("run", f"build-failure-{job}")["id"], 60)
        assert (view := site.show(started)).state in ("succeeded", "skipped"), view.error

    def settled():
        return until(lambda: not site.ledger.history.counts()["open"])

    install(site)
    site.env |= {"CI_URL": ci.url, "CI_TOKEN": "ci-token", "BUILDS_REPORT_URL": f"{ci.url}/reports"}
    site.up("--port", 0, "--no-reload")

    # 1. The poll as it is, and what its history says.
    ci.build()
    run("poll")
    assert (ci.reported, site.json("advise", "build-failure-poll")[0]["runs"]) == ([1, 3, 5], 1)

    # 2 and 3. The contract is in policies/hooks.toml, and its secret opens the hook.
    url = address.find(Workspace(site.root))
    ci.hook = httpx2.Client(
        base_url=url, headers={"Authorization": "Bearer sesame"}, trust_env=False, timeout=60
    )
    assert ci.hook.post("/hooks/builds", json={}).status_code == 503
    site.write(".env", "BUILDS_SECRET=sesame")
    until(lambda: ci.hook.post("/hooks/builds", json={}).status_code == 200)

    # 4. A made-up event, twice: one run, which sends nothing.
    made_up = {"event": "build.completed", "build": ci.failed[0] | {"id": 9999}}
    assert ci.send(made_up).json() == ci.send(made_up).json()
    settled()
    event = events.show(site.ledger, "builds", "build-9999")
    assert (event.admission, [x.delivery for x in event.runs]) == ("shadow", ["shadowed"])
    assert "token" not in event.payload["build"]

    # 5. Both paths, of which only the poll reports.
    dropped = ci.build()
    run("poll")
    found = site.json("compare", "builds", status=1)
    assert (found["both"], found["hook_only"]) == (2, ["build-9999"])
    assert (found["poll_only"], ci.unreported) == ([f"build-{dropped}"], [])

    # 6. The cutover, with builds on either side of it. The night's job finds those that were dropped.
    dropped = [ci.build()]
    assert len(site.json("cutover", "builds")["started"]) == 2
    dropped.append(ci.build())
    assert (settled(), ci.unreported) == (True, dropped)
    assert site.ledger.jobs.paused() == {"build-failure-poll"}
    run("reconcile")
    assert (settled(), ci.unreported) == (True, [])

    # And back: the poll sees every build again, and reports only the new ones.
    site.duly("cutover", "builds", "--back")
    ci.build()
    run("poll")
    settled()
    assert sorted(ci.reported) == [build["id"] for build in ci.failed]
    assert site.ledger.jobs.paused() == set()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_a_request_for_openclaw_works_with_only_its_port_changed(site):
    hook = '[hooks.agent]\nprotocol = "openclaw"\nsecret = "sesame"\nagents = { main = "helper" }'
    site.write("policies/hooks.toml", hook)
    site.write("beat/jobs.toml", '[helper]\non = "agent"\ncommand = "cat"')
    site.spawn("duly", "web", "--port", 0)
    url = until(lambda: address.find(Workspace(site.root)))
    body = {"message": "Summarize build 7841.", "name": "CI", "agentId": "main", "deliver": False}
    command = ["curl", "--noproxy", "*", "--fail", f"{url}/hooks/agent", "--data", json.dumps(body)]
    command += ["-H", "Authorization: Bearer sesame", "-H", "Idempotency-Key: build-7841"]
    first, again = (json.loads(subprocess.check_output(command)) for _ in range(2))
    assert first == again == {"ok": True, "runId": site.runs()[0].id}
