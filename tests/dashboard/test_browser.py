"""A person at the dashboard, in headless Chromium, with `duly up` behind it."""

import re

import pytest
from playwright.sync_api import expect

from support import Server, Site

FLOWS = """
@step
def count() -> int:
    mark("count")
    return 3

@step
def publish(number: int) -> str:
    if not Path("mended").exists():
        raise RuntimeError("the disk is full")
    print("publishing at last")
    hold("published")
    return f"{number} pages"

@step
def post(text: str) -> str:
    return text

flow("nightly", count.s() | publish.s())
flow("announce", approval("Post this?") | post.s())
"""


@pytest.fixture(scope="module")
def running(browser, tmp_path_factory):
    """A deployment, and the cookies that the link printed by `duly dashboard` gives a browser."""
    folder = tmp_path_factory.mktemp("dashboard")
    server = Server(folder / "redis")
    site = Site(folder / "site", server)
    try:
        site.flows(FLOWS)
        assert "ticket=" not in site.up("--port", "0").log.read_text()
        link = re.search(r"(http\S+)/sign-in\S+", site.json("dashboard")["url"])
        with browser.new_context() as context:
            context.new_page().goto(link[0])
            site.url, site.cookies = link[1], context.storage_state()
        yield site
    finally:
        site.close()
        server.kill()


@pytest.fixture
def page(browser, running):
    """It fails the test if a script raises, or the content policy blocks anything."""
    options = {"base_url": running.url, "storage_state": running.cookies}
    with browser.new_context(timezone_id="Asia/Tokyo", **options) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", faults.append)
        page.on("console", lambda x: "Content Security" in x.text and faults.append(x.text))
        yield page
        assert not faults


def test_a_failed_run_is_found_read_and_retried(running, page):
    run = running.wait(running.call("nightly"), "failed")
    page.goto("/")
    expect(page.locator("#attention")).to_contain_text("nightly failed")
    page.get_by_role("link", name="Runs").click()
    page.get_by_role("link", name="Failed").click()
    expect(page).to_have_url(re.compile("state=failed"))
    page.get_by_role("link", name="nightly").click()
    expect(page.locator("#error")).to_have_text("RuntimeError: the disk is full")
    expect(page.locator("#traceback")).to_contain_text("in publish")

    running.release("mended")
    page.evaluate("window.neverReloaded = true")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#logs")).to_contain_text("publishing at last")
    expect(page.locator("#state")).to_have_text("running")
    running.release("published")
    expect(page.locator("#state")).to_have_text("succeeded")
    expect(page.locator("#values")).to_contain_text("3 pages")
    page.locator("#steps").get_by_text("count").click()
    expect(page.locator("#step h2")).to_have_text("count")
    assert page.evaluate("window.neverReloaded")
    assert running.wait(run.id).output == "3 pages"
    assert len(running.marks("count")) == 1


def test_a_draft_is_edited_and_approved_on_a_phone(running, page):
    page.set_viewport_size({"width": 375, "height": 667})
    run = running.call("announce", "We shipt it.")
    page.goto("/inbox")
    draft = page.get_by_label("The draft").first
    expect(draft).to_have_value("We shipt it.")
    draft.fill("We shipped it.\nEnjoy.")
    page.get_by_label("A note").fill("spelling")
    page.keyboard.press("Enter")  # which must decide nothing

    later = running.call("announce", "Another.")
    expect(page.locator(".item")).to_have_count(2)
    expect(draft).to_have_value("We shipped it.\nEnjoy.")  # an update keeps what is typed
    expect(page.get_by_label("A note").first).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    page.get_by_role("button", name="Approve").first.dblclick(delay=200)  # decides only one
    expect(page.get_by_role("status")).to_contain_text("Approved with your edit")
    expect(draft).to_have_value("Another.")
    done = running.wait(run)
    assert done.output == "We shipped it.\nEnjoy."
    assert done.steps[0].decision["note"] == "spelling"
    page.get_by_role("button", name="Reject").click()
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    running.wait(later, "cancelled")


def test_keys_zone_theme_and_a_refused_form(running, page):
    page.goto("/workers")
    expect(page.locator("footer")).to_contain_text("Asia/Tokyo")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Theme").click()
    page.keyboard.type("gh")
    page.wait_for_url("/")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.keyboard.type("/announce\n")
    page.wait_for_url("/?q=announce")
    for _ in range(page.locator("[data-row]").count()):
        page.keyboard.press("j")
    page.keyboard.press("Enter")

    page.get_by_label("Input").fill("{not json")
    page.get_by_role("button", name="Run now").click()
    expect(page.get_by_role("status")).to_contain_text("The input is not JSON")
    expect(page.get_by_label("Input")).to_have_value("{not json")
