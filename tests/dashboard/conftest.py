import os
import re
import shutil
import socket
import textwrap
import threading
from datetime import UTC, datetime
from html import unescape

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.testclient import TestClient

from duly.config.workspace import Workspace
from duly.jobs import scheduling
from duly.jobs.current import job_registry
from duly.operations.deployment import Deployment
from duly.web.dashboard.app import dashboard as dashboard_app
from duly.web.sessions import Sessions

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Dashboard:
    """A workspace on the test kit, and a client that is signed in to its dashboard."""

    def __init__(self, root, kit):
        self.root, self.kit, self.ledger = root, kit, kit.ledger
        kit.engine.workspace, kit.now = Workspace(root), datetime(2027, 2, 3, 12, tzinfo=UTC)
        self.write("policies/zone.toml", 'tz = "UTC"')
        self.write("beat/jobs.toml", "")
        self.deployment = Deployment()
        self.deployment.engine, self.deployment.ledger = kit.engine, kit.ledger
        self.client = self.stranger()
        self.client.get(self.link())

    def stranger(self, url="http://127.0.0.1:8040", bound="127.0.0.1"):
        return TestClient(dashboard_app(self.deployment, bound), base_url=url)

    def link(self):
        return f"/sign-in?ticket={Sessions(self.ledger.connection).issue('ada', 60)}"

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def jobs(self, text):
        self.write("beat/jobs.toml", text)
        job_registry(self.deployment, fresh=True)

    def run(self, name, given=None, key=None):
        return self.kit.show(scheduling.start(self.deployment, name, given, key))

    def html(self, url, status=200):
        response = self.client.get(url)
        assert response.status_code == status, response.text
        return response.text

    def text(self, url, status=200):
        """Return what a page says, with single spaces for its markup."""
        main = self.html(url, status).partition("<main")[2].partition(">")[2]
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", main)).split())

    def field(self, url, name):
        return unescape(re.search(rf'name="{name}" value="([^"]*)"', self.html(url))[1])

    def follow(self, url, label):
        """Return the address of a page's link, or None if it has no such link."""
        found = re.search(rf'href="([^"]*)"[^>]*>{label}', self.html(url))
        return found and unescape(found[1])

    def post(self, url, status=200, **form):
        for name in form.keys() & {"draft", "note"}:  # the inbox names those after their item
            form[f"{name}.{form['item']}"] = form.pop(name)
        response = self.client.post(url, data={"csrf": self.field("/workers", "csrf"), **form})
        assert response.status_code == status, response.text
        return unescape(response.text)


@pytest.fixture
def dashboard(tmp_path, kit, monkeypatch):
    (root := tmp_path / "dashboard").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.delenv("DULY_WEB_URL", raising=False)
    (root / ".duly" / "data").mkdir(parents=True)
    return Dashboard(root, kit)


@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def visit(dashboard, browser):
    """Return a function that opens a page in a new browser, signed in."""
    app, contexts = dashboard_app(dashboard.deployment, "127.0.0.1"), []
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()

        def visit(path, scripts=True, signed_in=True, **options):
            contexts.append(
                browser.new_context(base_url=url, java_script_enabled=scripts, **options)
            )
            if signed_in:
                contexts[-1].request.get(dashboard.link(), max_redirects=0)
            page = contexts[-1].new_page()
            page.on("dialog", lambda dialog: dialog.accept())
            page.goto(path)
            return page

        yield visit
        for context in contexts:
            context.close()
        server.should_exit = server.force_exit = True
        thread.join()
