"""The dashboard is closed until a link opens it, and what jobs write stays text."""

import re

import httpx2
import pytest

from duly import approval, flow, step
from duly.errors import DulyError, UsageError
from duly.web import sign_in
from duly.web.dashboard import PAGES as DECLARED
from duly.web.dashboard.markdown import markdown
from duly.web.sessions import Sessions
from support import until

PATHS = {re.sub(r"\{.*\}", "x", page.path): page for page in DECLARED.items}
PAGES, ACTIONS = list(PATHS), ["/sign-out", *(path for path, page in PATHS.items() if page.post)]


def test_no_page_or_action_answers_without_a_session(dashboard):
    stranger = dashboard.stranger()
    stranger.cookies["duly8040-session"] = "made-up"
    assert {stranger.get(url).status_code for url in PAGES} == {401}
    assert {stranger.post(url).status_code for url in ACTIONS} == {401}
    assert "duly dashboard" in stranger.get("/").text


def test_a_link_works_once_and_a_link_checker_does_not_use_it_up(dashboard):
    link, first, second = dashboard.link(), dashboard.stranger(), dashboard.stranger()
    second.head(link)
    answer = first.get(link, follow_redirects=False)
    assert answer.headers["location"] == "/"
    assert "HttpOnly" in answer.headers["set-cookie"]
    assert first.get("/").status_code == first.get(link).status_code == 200
    assert "has been used" in second.get(link).text
    assert second.get("/").status_code == 401


def test_tickets_and_sessions_expire_and_are_stored_only_as_digests(dashboard):
    ticket = sign_in.link(dashboard.deployment, "http://localhost").url.rpartition("=")[2]
    call, secret = dashboard.ledger.connection.call, dashboard.client.cookies["duly8040-session"]
    (waiting,), (session,) = call("KEYS", "duly:ticket:*"), call("KEYS", "duly:session:*")
    assert 0 < call("TTL", waiting) <= 900 < call("TTL", session) <= 30 * 86_400
    assert ticket.encode() not in waiting + call("GET", waiting)
    assert secret.encode() not in session + call("GET", session)


def test_signing_out_ends_one_session_and_signing_all_out_the_rest(dashboard):
    other, kept = dashboard.stranger(), dashboard.client.cookies["duly8040-session"]
    other.get(dashboard.link())
    dashboard.post("/sign-out", 401)
    assert Sessions(dashboard.ledger.connection).person(kept) is None
    assert other.get("/").status_code == 200
    Sessions(dashboard.ledger.connection).close_all()
    assert other.get("/").status_code == 401
    assert other.get(dashboard.link()).status_code == 200


@pytest.mark.parametrize(
    ("host", "bound", "status"),
    [
        ("localhost:9000", "127.0.0.1", 401),
        ("[::1]:8040", "127.0.0.1", 401),
        ("other.example:8040", "127.0.0.1", 400),
        ("other.example", "0.0.0.0", 400),
        ("192.0.2.7:8040", "127.0.0.1", 400),
        ("192.0.2.7:8040", "0.0.0.0", 401),
        ("[", "127.0.0.1", 400),
    ],
)
def test_only_its_own_host_names_are_answered(dashboard, host, bound, status):
    assert dashboard.stranger(bound=bound).get("/", headers={"host": host}).status_code == status


@pytest.mark.parametrize("rewrites_host", [False, True])
def test_behind_a_tls_proxy_the_declared_name_signs_in_and_acts(
    dashboard, monkeypatch, rewrites_host
):
    monkeypatch.setenv("DULY_WEB_URL", "https://Duly.example/")
    dashboard.jobs('[tidy]\ncommand = "true"\nevery = "1h"')
    link = sign_in.link(dashboard.deployment).url
    assert link.startswith("https://duly.example/sign-in?")
    dashboard.client = dashboard.stranger("https://duly.example")
    dashboard.client.headers["origin"] = "https://duly.example"
    if rewrites_host:
        dashboard.client.headers.update({"host": "127.0.0.1", "x-forwarded-proto": "https"})
    cookie = dashboard.client.get(link, follow_redirects=False).headers["set-cookie"]
    assert cookie.startswith("__Host-") and "Secure" in cookie
    dashboard.post("/jobs/tidy", do="pause")
    assert dashboard.ledger.jobs.paused() == {"tidy"}


def test_a_link_needs_to_know_where_the_dashboard_is(dashboard):
    with pytest.raises(DulyError, match="--url or DULY_WEB_URL"):
        sign_in.link(dashboard.deployment)
    with pytest.raises(UsageError, match="no path"):
        sign_in.link(dashboard.deployment, "https://example.com/duly")


def test_a_form_needs_the_token_of_its_session_and_its_own_origin(dashboard):
    dashboard.jobs('[tidy]\ncommand = "true"\nevery = "1h"')
    token, other = dashboard.field("/", "csrf"), dashboard.stranger()
    other.get(dashboard.link())
    form = {"do": "pause", "csrf": token}
    refused = [
        dashboard.client.post("/jobs/tidy", data={"do": "pause"}),
        other.post("/jobs/tidy", data=form),
        dashboard.client.post("/jobs/tidy", data=form, headers={"origin": "http://127.0.0.1:9000"}),
        dashboard.client.post("/jobs/tidy", data=form, headers={"origin": "null"}),
    ]
    assert [x.status_code for x in refused] == [403] * 4
    dashboard.client.get("/jobs/tidy", params=form)
    assert not dashboard.ledger.jobs.paused()


def test_what_a_step_prints_returns_or_raises_stays_text(dashboard):
    markup = '"></textarea></pre><u style="color:red">x</u>'

    @step
    def write(text: str) -> str:
        print(text)
        return text

    @step
    def refuse(text: str) -> None:
        raise ValueError(text)

    flow("asks", write.s() | approval(markup))
    flow("fails", write.s() | refuse.s())
    dashboard.jobs(f"[says]\nflow = 'fails'\ndescription = '{markup}'\ninput = '{markup}'")
    dashboard.run("asks", markup)
    dashboard.run("says", key=markup)
    failed = dashboard.follow("/", "says failed")
    for url in ("/", "/runs", "/inbox", "/jobs/says", failed, f"{failed}&step=0"):
        answer = dashboard.client.get(url)
        assert "&lt;u style=" in answer.text and "<u " not in answer.text, url
        assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "unsafe" not in answer.headers["content-security-policy"]


def test_markdown_keeps_its_form_and_loses_html_images_and_odd_links():
    html = markdown(
        "# Top\n\n**a** <b onclick=x>b</b> ![c](https://example.com/c.png) [d](javascript:d) "
        "[e](/sign-out) [f](https://example.com)\n\n| g |\n|--:|\n| h |"
    )
    assert "<h1>Top</h1>" in html and "<strong>a</strong>" in html and "<td>h</td>" in html
    assert markdown("Disk   Use\nsda     9%").strip() == "<pre>Disk   Use\nsda     9%</pre>"
    assert not re.search(r"<b |<img|style=", html)
    assert re.findall(r'href="(.*?)"', html) == ["https://example.com/c.png", "https://example.com"]


def test_a_hooks_secret_opens_only_its_hook_and_a_session_opens_no_hook(site):
    secret = "a-secret-of-the-builds-hook-0123"
    site.write("policies/hooks.toml", '[hooks.builds]\nsecret = "${BUILDS_SECRET}"')
    site.write("beat/jobs.toml", '[on-build]\non = "builds"\ncommand = "cat"')
    site.write(".env", f"BUILDS_SECRET={secret}")
    web = site.spawn("duly", "web", "--port", "0")
    url = until(lambda: re.search(r"ready: (\S+)", web.log.read_text()))[1]
    bearer = {"authorization": f"Bearer {secret}", "idempotency-key": "build-1"}
    with httpx2.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=40) as client:
        assert client.post("/hooks/builds", headers=bearer, json={"state": "red"}).is_success
        assert client.get("/events", headers=bearer).status_code == 401
        assert client.get(f"/sign-in?ticket={secret}").status_code == 401
        # As from another host, which shares only the ledger.
        (site.root / ".duly" / "web.url").unlink()
        client.get(site.json("dashboard", "--url", url)["url"])
        assert client.post("/hooks/builds", json={}).status_code == 401

        assert "build-1" in client.get("/events").text
        page = client.get(event := "/events?hook=builds&id=build-1").text
        assert "&#34;red&#34;" in page
        token = re.search(r'name="csrf" value="(\w+)"', page)[1]
        assert "Started 1 run." in client.post(event, data={"csrf": token}).text
    assert len(site.runs("on-build")) == 2


def test_up_prints_its_link_to_a_terminal_and_never_to_a_log(dashboard, monkeypatch):
    monkeypatch.setenv("DULY_WEB_URL", "https://duly.example")
    monkeypatch.setattr("sys.stdout.isatty", lambda: False)
    assert sign_in.invitation(dashboard.deployment) == "`duly dashboard` prints a link to sign in"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert "ticket=" in sign_in.invitation(dashboard.deployment)
