"""The root workspace's seo-audit flow, on sites served on loopback."""

import os
import re
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from flows import seo_audit as audit
from support import alive, family, until

ROOT = Path(__file__).parents[2]
PYTHON_DOCS = Path("/usr/share/doc/python3/html")
TITLE = "<title>A page</title>"
DESCRIPTION = '<meta name="description" content="About it">'
VIEWPORT = '<meta name="Viewport" content="width=device-width">'


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests[self.path] += 1
        if answer := self.server.intercept(self.path):
            self.send_response(answer[0])
            self.send_header("Location", answer[1])
            self.end_headers()
        else:
            super().do_GET()

    def log_message(self, *_):
        pass


class Web(ThreadingHTTPServer):
    """Serves a folder. `intercept` may answer a path itself, with a status and a location."""

    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folder, self.requests, self.intercept = folder, Counter(), lambda path: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text, encoding="utf-8")

    def page(self, name, *links, head=TITLE + DESCRIPTION + VIEWPORT, body=""):
        anchors = "".join(f'<a href="{link}">link</a>' for link in links)
        self.write(name, f"<html><head>{head}</head><body>{anchors}{body}</body></html>")

    def sitemap(self, name, kind, *urls):
        entries = "".join(f"<{kind}><loc> {url} </loc></{kind}>" for url in urls)
        self.write(
            name, f'<set xmlns="http://www.sitemaps.org/schemas/sitemap/0.9">{entries}</set>'
        )


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.delenv("SEO_AUDIT_URLS", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []
    yield lambda folder: servers.append(Web(folder)) or servers[-1]
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def web(serve, tmp_path):
    return serve(tmp_path / "web")


@pytest.fixture
def docs(serve):
    if not PYTHON_DOCS.is_dir():
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("Debian's python3-doc is not installed")
    return serve(PYTHON_DOCS)


def report(kit, web):
    run = kit.run(audit.seo_audit, url=web.url)
    assert run.state == "succeeded", run.traceback
    return [line for line in run.output.replace(web.url, "").splitlines()[1:] if line]


def test_known_faults_are_found_and_ranked(kit, web):
    web.page("index.html", "a.html#top", "guide", "gone.html", "notes.txt", "mailto:me", "//[")
    web.page("a.html", "/", "gone.html", "café menu.html", head=TITLE + VIEWPORT)
    web.page("guide/index.html", "old.html", "../gone.html", head=TITLE + DESCRIPTION)
    empty = '<title> </title><meta name="description" content="">'
    web.page("café menu.html", head=empty + VIEWPORT, body="<svg><title>Logo</title></svg>")
    web.write("notes.txt", '<a href="not-a-link.html">')

    assert report(kit, web) == [
        "Pages checked: 4. Things to fix: 5.",
        "## 1. Fix the link to /gone.html (404): 3 of 4 pages",
        "- /",
        "- /a.html",
        "- /guide/",
        "## 2. Fix the link to /guide/old.html (404): 1 of 4 pages",
        "- /guide/",
        "## 3. Add a description tag: 2 of 4 pages",
        "- /a.html",
        "- /caf%C3%A9%20menu.html",
        "## 4. Add a title tag: 1 of 4 pages",
        "- /caf%C3%A9%20menu.html",
        "## 5. Add a viewport tag: 1 of 4 pages",
        "- /guide/",
    ]
    assert web.requests["/gone.html"] == 2  # by the crawl, and by its one check


def test_a_sitemap_takes_the_place_of_the_crawl(kit, web):
    web.page("index.html", "unlisted.html")
    web.page("unlisted.html", head="")
    web.page("orphan.html")
    web.sitemap("sitemap.xml", "sitemap", f"{web.url}/pages.xml", f"{web.url}/sitemap.xml")
    web.sitemap("pages.xml", "url", web.url, f"{web.url}/orphan.html", f"{web.url}/gone.html")

    assert report(kit, web) == [
        "Pages checked: 3. Things to fix: 1.",
        "## 1. Restore, or take out of the sitemap: 1 of 3 pages",
        "- /gone.html",
    ]


def test_no_link_sitemap_or_redirect_leads_off_the_site(kit, web, serve, tmp_path):
    other = serve(tmp_path / "other")
    web.page("index.html", f"{other.url}/link", "away", "based.html")
    web.page("based.html", "x", head=f'{TITLE}{DESCRIPTION}{VIEWPORT}<base href="{other.url}/">')
    web.sitemap("sitemap.xml", "sitemap", f"{other.url}/sitemap.xml")
    web.intercept = {"/away": (302, f"{other.url}/redirect")}.get

    assert report(kit, web) == ["Pages checked: 2. Things to fix: 0."]
    assert web.requests["/away"]
    assert not other.requests


def test_a_busy_site_is_asked_again_only_for_what_is_unread(kit, web):
    web.page("index.html", "a.html", "b.html")
    web.page("a.html")
    web.page("b.html")
    web.intercept = lambda path: path == "/b.html" and web.requests[path] in (1, 3) and (503, "")

    assert report(kit, web) == ["Pages checked: 3. Things to fix: 0."]
    assert (web.requests["/a.html"], web.requests["/b.html"]) == (2, 4)


def test_the_report_says_when_the_site_is_larger_than_the_audit(kit, web, monkeypatch):
    monkeypatch.setattr(audit, "MAX_PAGES", 3)
    for number in range(9):
        web.page(f"{number or 'index'}.html", f"{number + 1}.html")

    assert report(kit, web) == [
        "Pages checked: 3. Things to fix: 0.",
        "The audit stops at 3 pages and 5000 other link targets.",
    ]


def test_each_site_is_audited_and_one_with_no_page_spoils_no_other(kit, web, monkeypatch):
    web.page("index.html", "gone.html")
    monkeypatch.setenv("SEO_AUDIT_URLS", f"{web.url}/typo {web.url}/")
    first, second = kit.run(audit.seo_audit).output.split("\n\n# ")
    assert first.startswith(f"# {web.url}/typo\n\nNot audited: {web.url}/typo answers 404")
    assert second.startswith(f"{web.url}/\n\nPages checked: 1. Things to fix: 1.")


def test_the_run_fails_if_no_site_could_be_audited(kit, web):
    run = kit.run(audit.seo_audit, url=f"{web.url}/typo")
    assert run.state == "failed"
    assert "/typo answers 404" in run.error


@pytest.mark.usefixtures("serve")
def test_with_no_url_the_run_is_skipped(kit):
    run = kit.run(audit.seo_audit)
    assert run.state == "skipped"
    assert "set SEO_AUDIT_URLS" in run.reason


@pytest.mark.long
def test_a_real_site_gets_the_same_report_from_beat_and_after_a_killed_worker(docs, site):
    for folder in ("flows", "beat", "policies", "workers"):
        shutil.copytree(ROOT / folder, site.root / folder, dirs_exist_ok=True)
    site.write(".env", f"SEO_AUDIT_URLS={docs.url}/")
    jobs = (ROOT / "beat/daily.toml").read_text()
    site.write("beat/daily.toml", jobs.replace('cron = "0 10 * * *"', 'every = "1s"'))
    victim, _ = site.worker("-c", "1"), site.worker("-c", "1")

    beat = site.beat()
    until(lambda: site.runs("seo-audit"))
    beat.terminate()
    beat.wait()
    scheduled = site.wait(site.runs("seo-audit")[0].id, timeout=120)
    pages = int(re.search(r"Pages checked: (\d+)", scheduled.output)[1])
    assert scheduled.slot
    assert pages >= 500
    assert "Add a description tag" in scheduled.output

    # A page's second request is its check. Halfway, the site stalls until both workers wait on it.
    undisturbed, docs.requests = docs.requests, Counter()
    stalled, killed = [], threading.Event()

    def stall(path):
        checked = sum(count > 1 for count in list(docs.requests.values()))
        if checked > pages // 2 and not killed.is_set():
            stalled.append(path)
            killed.wait(60)

    docs.intercept = stall
    run = site.call("seo-audit", url=docs.url)
    until(lambda: len(stalled) == 2, timeout=120)
    doomed = family(victim)
    victim.kill()
    until(lambda: not any(alive(process.pid) for process in doomed))
    killed.set()

    assert site.wait(run, timeout=120).output == scheduled.output
    again = docs.requests - undisturbed
    assert again.total() == 1
    assert set(again) < set(stalled)
