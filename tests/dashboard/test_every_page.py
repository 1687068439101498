"""Every page of a busy workspace, in Chromium: at a desk, on a phone, by keyboard and under axe."""

from datetime import timedelta

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from duly import approval, current_run, each, flow, perform, record_spend, schedules, step
from duly.api import proposals
from duly.api.caller import Caller, Service
from duly.api.operations import OPERATIONS
from duly.api.tokens import Grant
from duly.hooks.event_log import EventLog, IncomingEvent
from duly.hooks.overview import router_of
from duly.jobs import scheduling

JOBS = """
[backup]
cron = "0 3 * * *"
command = "echo the disk is full >&2; false"

[digest]
every = "1h"
flow = "pay"
budget.day = 0.5

[build]
on = "builds"
command = "cat"
"""
# Whatever a mouse can use, but for links that repeat another, which say so with their tabindex.
CONTROLS = """() => [...document.querySelectorAll("a[href], button, input, select, textarea, summary")]
    .filter(x => x.checkVisibility() && !x.disabled && x.getAttribute("tabindex") != "-1")"""


@pytest.fixture
def pages(dashboard, monkeypatch):
    """Fill the workspace, and return the address of each kind of page."""

    @step
    def pay() -> None:
        record_spend(0.6, "a-model")

    @step
    def price(item: int) -> int:
        current_run().publish({"priced": item})
        return 100 // item

    @flow("refund")
    def refund(order: int) -> str:
        prices = [price(order), perform(each(price.s(), errors="keep"), list(range(14)))]
        return perform(approval("Refund it?"), f"{prices[0]} dollars")

    flow("pay", pay.s())
    monkeypatch.setenv("BUILDS_SECRET", "a-long-secret-for-builds-0123456789")
    dashboard.write("policies/hooks.toml", '[hooks.builds]\nsecret = "${BUILDS_SECRET}"')
    dashboard.jobs(JOBS)
    schedules.put("digest-c-12", flow="pay", cron="0 8 * * *", tz="Asia/Tokyo")
    router = router_of(dashboard.deployment, "builds")
    event = IncomingEvent(router.route(None), router.contract.read({"id": "b1"}), "hook")
    EventLog(dashboard.ledger.connection).admit([event])
    failed, waiting = dashboard.run("backup"), refund.apply_async((4,), tags={"customer": "c-12"})
    dashboard.run("digest")
    dashboard.kit.now += timedelta(seconds=1)
    agent = Caller(Service(dashboard.deployment), Grant(name="claude", scope="manage"))
    change = {"name": "backup", "set": {"command": "true"}, "unset": []}
    proposals.propose(agent, OPERATIONS["edit_job"], change)
    scheduling.pause(dashboard.deployment, ["digest"])
    dashboard.ledger.notices.post("late", "backup", "it is late. Run `duly why backup`.")
    dashboard.kit.settle()
    return [
        *("/", "/runs", "/inbox", "/costs", "/events", "/workers", "/audit", "/nowhere"),
        *("/jobs/backup", "/jobs/refund", "/jobs/digest-c-12", "/runs?state=failed&all=retry"),
        *(f"/runs/{failed.id}", f"/runs/{waiting.id}", "/events?hook=builds&id=b1"),
    ]


@pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (375, "dark")])
def test_every_page_fits_passes_axe_and_works_by_keyboard(pages, visit, width, theme):
    page = visit("/workers", viewport={"width": width, "height": 800}, color_scheme=theme)
    faults = []
    for path in pages:
        page.goto(path)
        if page.evaluate("document.documentElement.scrollWidth") > width:
            faults.append((path, "is too wide"))
        page.evaluate(f"""() => {{
            window.unreached = new Set(({CONTROLS})());
            addEventListener("focusin", ({{ target }}) => {{
                if (getComputedStyle(target).outlineStyle != "none") unreached.delete(target);
            }});
        }}""")
        for _ in range(page.evaluate("unreached.size") + page.locator("[tabindex='0']").count()):
            page.keyboard.press("Tab")
        faults += [(path, x) for x in page.evaluate("[...unreached].map(x => x.outerHTML)")]
        found = Axe().run(page).response["violations"]
        faults += [(path, x["id"], x["nodes"][0]["html"]) for x in found]
    assert not faults


def test_the_newer_features_have_their_places(dashboard, pages, visit):
    page = visit("/inbox")
    expect(page.locator(".diff del")).to_have_text('-command = "echo the disk is full >&2; false"')
    expect(page.locator(".diff ins")).to_have_text('+command = "true"')
    expect(page.locator(".item", has_text="claude proposes").locator("textarea")).to_have_count(0)

    page.get_by_role("link", name="refund").click()
    expect(page.locator("#steps .text")).to_contain_text(["price", "each", "approval"])
    expect(page.locator("#output li").first).to_have_text('price {"priced":4}')
    page.get_by_role("link", name="customer=c-12").click()
    expect(page.locator(".runs tbody tr")).to_contain_text(["refund"])

    page.goto("/")
    expect(page.locator("#job-digest-c-12")).to_contain_text("dynamic")
    page.get_by_role("link", name="digest-c-12").first.click()
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("status")).to_contain_text("Paused digest-c-12")
    page.get_by_role("link", name="Who changed it").click()
    expect(page.locator("#changes tbody tr").first).to_contain_text("ada dashboard job.pause")
