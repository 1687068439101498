"""The root workspace, set up in full against servers on loopback, on the kit's fast clock."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from zoneinfo import ZoneInfo

import httpx2
import pytest
from standardwebhooks import Webhook

from duly.config.workspace import Workspace
from duly.jobs import scheduling
from duly.jobs.current import job_registry
from duly.operations.deployment import Deployment
from duly.web.app import App, Site
from support.imap import Imap
from support.provider import Provider, Reply, calls, policies
from support.receivers import GitHub, MailServer, Receiver
from support.services import Ci, Deployments, Google, Web

ROOT = Path(__file__).parents[2]
HOME = ZoneInfo("America/Los_Angeles")
SECRET = f"whsec_{'YWJj' * 8}"
MODULES = {x.stem: import_module(f"flows.{x.stem}") for x in (ROOT / "flows").glob("[!_]*.py")}
# One wire format keeps the stand-in for a model short. tests/models has the others.
TIERS = "".join(
    f'[tiers.{tier}]\nmodel = "local/{tier}"\n[prices."local/{tier}"]\ninput = {n}\noutput = {4 * n}\n'
    for tier, n in {"data": 1, "bulk": 2, "judgment": 5}.items()
)
# The real command line, for the jobs that run it, on the kit's clock.
DULY = f"""#!{sys.executable}
import functools, pathlib
from duly.cli import main
from duly.ledger import Connection
now = float(pathlib.Path("now").read_text())
Connection.__init__ = functools.partialmethod(Connection.__init__, clock=lambda: now)
main()
"""


def data_of(request):
    """Return what a prompt was given to work on."""
    found = re.search(r"<(data-\w+)>\n(.*)\n</\1>\Z", request.prompt, re.S)
    return json.loads(found[2]) if found and found[2][0] in "[{" else found and found[2]


def _model(request):
    """Answers in the shape that each prompt asks for, from the data that came with it."""
    prompt, data = request.prompt, data_of(request)
    size = {"input": len(prompt) // 4, "output": 200}

    def typed(**answer):
        return Reply("", [(request.tools[-1], answer)], **size)

    if prompt.startswith("Sort these unread"):
        urgent = [{"id": x["id"], "why": "It is due."} for x in data if "overdue" in x["subject"]]
        bulk = [x["id"] for x in data if "Weekly" in x["subject"]]
        return typed(urgent=urgent, newsletters=[*bulk, 1])  # 1 was never shown to it
    if prompt.startswith("Write one script for Block"):
        return typed(response=[{"title": topic, "script": f"All about {topic}."} for topic in data])
    if prompt.startswith("Read today's"):
        return typed(response=[f"A lesson from {name}." for name in data["transcripts"]])
    if prompt.startswith("You are in a fresh checkout") and not request.turn:
        return calls("write", path=re.search(r"`(posts/\S+\.md)`", prompt)[1], text="# Gates\n")
    first_words = " ".join(prompt.split()[:4])
    return Reply(f"## Top priority\n{first_words}: answer {id(request)}.", **size)


class World(Deployment):
    has_history, _told = True, None
    registry = property(lambda self: job_registry(self, fresh=True))

    def __init__(self, kit, root, stack, monkeypatch):
        self.kit, self.root, self.engine, self.ledger = kit, root, kit.engine, kit.ledger
        self.app, self.workspace = None, Workspace(root)
        kit.engine.workspace, kit.now = self.workspace, datetime(2027, 2, 3, 12, tzinfo=HOME)
        for folder in ("beat", "policies", "flows/prompts"):
            shutil.copytree(ROOT / folder, root / folder)
        for script in ("ci.py", "next_topics.sh"):
            shutil.copy(ROOT / "flows" / script, root / "flows")
        monkeypatch.chdir(root)
        self.ledger.connection.call("CONFIG", "SET", "appendfsync", "no")  # nothing here crashes

        self.provider, self.imap = stack.enter_context(Provider()), stack.enter_context(Imap())
        self.team, self.web = stack.enter_context(Receiver()), stack.enter_context(Web())
        self.builds, self.ci = stack.enter_context(Receiver()), stack.enter_context(Ci())
        self.google = stack.enter_context(Google(lambda: kit.now.timestamp()))
        self.github = stack.enter_context(GitHub(root / "blog.git"))
        self.deployments = stack.enter_context(Deployments(self.github.token))
        self._stack, self.provider.answer = stack, _model
        self.write("policies/local.toml", policies(self.provider) + TIERS)
        self.edit("policies/logins.toml", "https://oauth2.googleapis.com", self.google.url)
        self.edit(
            "policies/channels.toml",
            "[channels.blog]",
            f'[channels.blog]\napi = "{self.github.url}"',
        )
        monkeypatch.setattr(MODULES["traffic"], "API", f"{self.google.url}/v1beta")
        monkeypatch.setattr(MODULES["youtube"], "ANALYTICS_API", f"{self.google.url}/v2")
        monkeypatch.setattr(MODULES["youtube"], "DATA_API", self.google.url)
        for folder in ("transcripts", "renders", "bin"):
            (root / folder).mkdir()
        self.write("bin/duly", DULY)
        (root / "bin/duly").chmod(0o755)
        monkeypatch.setattr(kit.ledger.connection, "clock", self._tell_time)
        self.calendar()
        os.environ.update(
            PATH=f"{root}/bin:{os.environ['PATH']}",
            no_proxy="127.0.0.1",
            CI_URL=self.ci.url,
            CI_TOKEN="a-ci-token",
            BUILDS_REPORT_URL=self.builds.url,
            DULY_REDIS_URL=kit.ledger.connection.url,
            TEAM_CHANNEL_URL=self.team.apprise_url,
            IMAP_URL=self.imap.url,
            IMAP_USER=self.imap.user,
            IMAP_PASSWORD=self.imap.password,
            CALENDAR_URL=f"{self.web.url}/private.ics",
            CONTACTS_CSV="contacts.csv",
            TRANSCRIPTS_DIR="transcripts",
            MEMORY_FILE="MEMORY.md",
            RENDERS_DIR="renders",
            BLOCKBUDDIES_TOPICS="blocks.txt",
            STELLARTRUTHS_TOPICS="stars.txt",
            SEO_AUDIT_URLS=f"{self.web.url}/",
            REDDIT_FEEDS=f"{self.web.url}/r/one.rss {self.web.url}/r/two.rss",
            COMPETITOR_FEEDS=f"{self.web.url}/rival.rss",
            BLOG_FEEDS=f"{self.web.url}/blog.rss",
            GA4_PROPERTIES="101 102",
            GOOGLE_CLIENT_ID="a-client",
            GOOGLE_CLIENT_SECRET="its-own-secret",
            ANALYTICS_REFRESH_TOKEN="refresh-for-analytics",
            YOUTUBE_REFRESH_TOKEN="refresh-for-youtube",
            GITHUB_TOKEN=self.github.token,
            GITHUB_API_URL=self.deployments.url,
            DEPLOY_REPOS="acme/site",
            FATHOM_WEBHOOK_SECRET=SECRET,
            BUILDS_SECRET=SECRET,
            BLOG_CHECKOUT="blog",
            BLOG_GITHUB_REPO="acme/site",
        )

    def _tell_time(self):
        if (now := self.kit.now.timestamp()) != self._told:
            self._told = now
            (self.root / "now").write_text(f"{now}")
        return now

    def ago(self, **time):
        return self.kit.now - timedelta(**time)

    def write(self, name, text, at=None):
        (path := self.root / name).write_text(text)
        os.utime(path, (at.timestamp(),) * 2 if at else None)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def feed(self, path, **entries):
        """Publish an Atom feed. Each entry's title names its time."""
        items = "".join(
            f'<entry><title>{title}</title><link href="https://example.com/{title}"/>'
            f"<updated>{at.isoformat()}</updated>"
            f'<content type="html"><![CDATA[<p>On {title}</p><p>&amp; more</p>]]></content></entry>'
            for title, at in entries.items()
        )
        self.web.pages[path] = (
            f'<feed xmlns="http://www.w3.org/2005/Atom"><title>{path}</title>{items}</feed>'
        )

    def calendar(self, *events):
        listed = "".join(f"BEGIN:VEVENT\nUID:{n}\n{x}\nEND:VEVENT\n" for n, x in enumerate(events))
        text = f"BEGIN:VCALENDAR\nVERSION:2.0\nPRODID:test\n{listed}END:VCALENDAR\n"
        self.web.pages["/private.ics"] = text.replace("\n", "\r\n")

    def subscribers(self):
        server = self._stack.enter_context(MailServer())
        os.environ["NEWSLETTER_URL"] = server.url
        return server

    def blog(self):
        """Make a clone of the blog, and the remote that the pull requests' server knows."""
        setup = """
            git init -q --bare -b main blog.git && git clone -q blog.git blog && cd blog
            git config user.name Ada && git config user.email ada@example.com
            git checkout -q -B main && mkdir posts && echo '# First' > posts/2027-01-01.md
            git add . && git commit -q -m Begin && git push -q -u origin main
        """
        subprocess.run(["sh", "-ec", setup], cwd=self.root, check=True, capture_output=True)

    def post(self, hook, event):
        """Post an event to the web process's own app, signed as Fathom does and with a bearer too."""
        body, now, message = json.dumps(event), datetime.now(UTC), f"msg_{uuid.uuid4().hex}"
        headers = {"webhook-id": message, "webhook-timestamp": f"{int(now.timestamp())}"}
        headers["webhook-signature"] = Webhook(SECRET).sign(message, now, body)
        headers["authorization"] = f"Bearer {SECRET}"
        transport = httpx2.ASGITransport(App(Site(self, "127.0.0.1", 80)))
        client = httpx2.AsyncClient(transport=transport, base_url="http://127.0.0.1")
        asyncio.run(client.post(f"/hooks/{hook}", content=body, headers=headers)).raise_for_status()

    def run(self, name, state="succeeded"):
        run = self.kit.show(scheduling.start(self, name))
        assert run.state == state, (run.reason, run.traceback or run.error)
        return run

    @property
    def given(self):
        """The data of the last prompt."""
        return data_of(self.provider.requests[-1])

    @property
    def models(self):
        return [request.body["model"] for request in self.provider.requests]


@pytest.fixture
def world(kit, tmp_path, monkeypatch):
    before = dict(os.environ)
    for name in re.findall(r"(?m)^#? ?(\w+)=", (ROOT / ".env.example").read_text()):
        os.environ.pop(name, None)
    with ExitStack() as stack:
        yield World(kit, tmp_path / "world", stack, monkeypatch)
    os.environ.clear()
    os.environ.update(before)
