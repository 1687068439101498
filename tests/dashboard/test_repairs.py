"""Repairing a bad night in Chromium. Each action does what the person saw, and does it once."""

from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from celery import group
from playwright.sync_api import expect

from duly import ItemError, approval, current_run, each, flow, record_spend, step
from duly.hooks.event_log import EventLog, IncomingEvent
from duly.hooks.overview import router_of
from duly.jobs import scheduling
from duly.jobs.current import job_registry
from duly.jobs.publisher import Publisher
from duly.schedule.entries import Entries
from duly.web.sessions import Sessions

PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True}
both_ways = pytest.mark.parametrize("scripts", [True, False], ids=["JavaScript", "none"])


def press(page, name):
    page.get_by_role("button", name=name).first.click()


def told(page, text):
    expect(page.get_by_role("status")).to_contain_text(text)


def drafts(dashboard, *texts):
    flow("announce", approval("Post this?"))
    runs = []
    for text in texts:
        runs.append(dashboard.run("announce", text))
        dashboard.kit.now += timedelta(seconds=1)
    return runs


@both_ways
def test_after_back_an_edit_stays_with_its_own_draft(dashboard, visit, scripts):
    first, second, third = drafts(dashboard, "one", "two", "three")
    page = visit("/inbox", scripts)
    page.get_by_label("The draft").nth(1).fill("two, edited")
    page.get_by_role("link", name="Workers").click()
    page.wait_for_url("/workers")
    dashboard.kit.reject(first)  # so that the others move up
    page.go_back()
    expect(page.get_by_label("The draft")).to_have_count(2)
    expect(page.get_by_label("The draft").nth(0)).to_have_value("two, edited")
    expect(page.get_by_label("The draft").nth(1)).to_have_value("three")
    press(page, "Approve")
    told(page, "Approved with your edit")
    assert dashboard.kit.show(second).output == "two, edited"
    assert dashboard.kit.show(third).state == "waiting"


@both_ways
def test_a_second_tap_does_not_approve_the_next_draft(dashboard, visit, scripts):
    runs = drafts(dashboard, "one", "two")
    page = visit("/inbox", scripts, **PHONE)
    # The page's own moment of rest is made endless, since a busy machine could outlast it.
    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now() / 1000 + 1"))
    page.context.new_cdp_session(page).send("Animation.setPlaybackRate", {"playbackRate": 0})
    box = page.get_by_role("button", name="Approve").first.bounding_box()
    spot = box["x"] + 20, box["y"] + 20
    page.touchscreen.tap(*spot)
    expect(page.get_by_label("The draft")).to_have_count(1)
    assert page.get_by_role("button", name="Approve").bounding_box()["y"] == box["y"]
    assert page.evaluate("([x, y]) => !document.elementFromPoint(x, y).closest('button')", spot)
    page.touchscreen.tap(*spot)
    assert [dashboard.kit.show(x).state for x in runs] == ["succeeded", "waiting"]


@both_ways
def test_all_that_match_goes_by_the_typed_name_and_says_so_first(dashboard, visit, scripts):
    flow("other", approval("And this?"))
    mine, other = drafts(dashboard, "one", "two"), dashboard.run("other", "three")
    page = visit("/runs?state=waiting&since=2h", scripts)
    page.locator("#search [name=name]").fill("announce")
    press(page, "Cancel all that match")
    expect(page.locator("h1")).to_have_text("Cancel 2 runs?")
    expect(page.locator("#filter")).to_have_text("state waiting, name announce, since 2h")
    unseen = dashboard.run("announce", "four")
    press(page, "Cancel 2 runs")
    told(page, "Cancelled 2 runs.")
    states = [dashboard.kit.show(x).state for x in (*mine, other, unseen)]
    assert states == ["cancelled", "cancelled", "waiting", "waiting"]


def send_twice(page, button):
    """Send one form twice, as a double click does when the first answer is slow."""
    with page.expect_request(lambda x: x.method == "POST") as sent:
        press(page, button)
    assert sent.value.response().status == 303
    form = {"content-type": "application/x-www-form-urlencoded"}
    return lambda: page.request.post(sent.value.url, data=sent.value.post_data, headers=form)


def test_run_and_retry_sent_twice_act_once(dashboard, visit):
    dashboard.jobs('[job]\ncommand = "echo ran >> marks; false"')
    assert send_twice(visit("/jobs/job", scripts=False), "Run now")().ok
    (run,) = dashboard.ledger.history.runs("job")
    dashboard.kit.settle()
    again = send_twice(visit(f"/runs/{run['id']}", scripts=False), "Retry")
    assert dashboard.kit.show(run["id"]).state == "failed"
    assert "has been retried since it was shown" in again().text()
    dashboard.kit.settle()
    assert Path("marks").read_text() == "ran\nran\n"


@pytest.mark.parametrize("button", ["Cancel", "Cancel 1 run"])
def test_a_cancel_sent_again_spares_the_run_once_it_has_been_retried(dashboard, visit, button):
    (run,) = drafts(dashboard, "one")
    path = f"/runs/{run.id}" if button == "Cancel" else "/runs?state=waiting&all=cancel"
    again = send_twice(visit(path, scripts=False), button)
    assert dashboard.kit.show(run).state == "cancelled"
    dashboard.kit.retry(run)
    assert "has been retried since it was shown" in again().text()
    assert dashboard.kit.show(run).state == "waiting"


def test_a_draft_that_has_been_emptied_is_not_approved(dashboard):
    (run,) = drafts(dashboard, "one")
    item = dashboard.field("/inbox", "item")
    assert "draft is empty" in dashboard.post("/inbox", 400, do="approve", item=item, draft="\r\n")
    assert dashboard.kit.show(run).state == "waiting"


def test_signing_everybody_out_voids_unused_links(dashboard, visit):
    link = dashboard.link()
    Sessions(dashboard.ledger.connection).close_all()
    expect(visit(link, signed_in=False).locator("#nav")).to_have_count(0)
    expect(visit(dashboard.link(), signed_in=False).locator("#nav")).to_be_visible()


def test_retry_runs_the_mended_job_and_its_time_leaves_out_the_night(dashboard, visit):
    dashboard.jobs('[job]\ncommand = "false"\ntimeout = "1m"')
    run = dashboard.run("job")
    dashboard.kit.now += timedelta(hours=8)
    dashboard.write("beat/jobs.toml", '[job]\ncommand = "echo mended"\ntimeout = "2h"')
    page = visit(f"/runs/{run.id}")
    press(page, "Retry")
    told(page, "Running again")
    done = dashboard.kit.show(run)
    assert (done.state, done.output, done.seconds) == ("succeeded", "mended\n", 0)
    assert dashboard.ledger.graph_of(run.id, "").chain[0].time_limit == 7200
    page.reload()
    expect(page.locator(".stats")).not_to_contain_text("8h")


@pytest.mark.parametrize(
    ("errors", "button"), [("fail", "Retry"), ("keep", "Retry 3 failed items")]
)
def test_the_failed_items_of_an_each_are_listed_and_retried_alone(dashboard, visit, errors, button):
    calls, broken = [], {7, 20, 39}

    @step
    def fetch(number: int) -> int:
        calls.append(number)
        if number - 1000 in broken:
            raise LookupError(f"page {number - 1000} is gone")
        return 1

    @step
    def count(found: list[int | ItemError]) -> int:
        return found.count(1)

    flow("crawl", each(fetch.s(), errors=errors) | count.s())
    run = dashboard.run("crawl", list(range(1000, 1040)))
    page = visit(f"/runs/{run.id}")
    listed = [f"LookupError: page {x} is gone{1000 + x}" for x in sorted(broken)]
    expect(page.locator("#steps p.fan")).to_have_text(listed)
    expect(page.locator("#steps .mark.cancelled")).to_have_count(0)
    page.locator("#steps a.line.failed").last.click()
    expect(page.locator("#step button")).to_have_text("Rerun every item from this step")
    assert ("3 failed items" in dashboard.text("/runs")) == (errors == "keep")
    calls.clear()
    broken.clear()
    press(page, button)
    told(page, "Running again")
    assert (dashboard.kit.show(run).output, calls) == (40, [1007, 1020, 1039])


HOURLY = '[job]\ncron = "0 * * * *"\ncommand = "echo ran >> marks"'


def test_a_pause_skips_the_slots_that_are_queued(dashboard, visit):
    dashboard.jobs(HOURLY)
    slots = scheduling.backfill(
        dashboard.deployment, "job", dashboard.kit.now - timedelta(hours=2), None
    )
    page = visit("/jobs/job")
    press(page, "Pause")
    told(page, "Paused job")
    assert [dashboard.kit.show(x).reason for x in slots] == ["the job is paused"] * 3
    assert not Path("marks").exists()


def test_a_range_of_missed_slots_keeps_its_record_when_one_is_run(dashboard, visit, monkeypatch):
    monkeypatch.setattr("duly.schedule.slots._MAX_RECORDS", 1)
    dashboard.jobs(HOURLY + '\ncatch_up = "none"')
    redbeat = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")
    entries = Entries(dashboard.ledger, redbeat)
    dashboard.kit.now -= timedelta(hours=4.5)
    Publisher(dashboard.kit.engine, entries).publish(job_registry(dashboard.deployment))
    dashboard.kit.now += timedelta(hours=5)
    _, now, due, *_ = entries.timetable.look(10)
    entries.fire(due, now)
    record = "job@2027-02-03T08:00:00Z"
    page = visit(f"/runs/{record}")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    assert "duly backfill job --from 2027-02-03T08:00:00Z" in dashboard.post(
        f"/runs/{record}", 409, do="retry"
    )
    press(page, "Run the last one")
    told(page, "Started 1 slot.")
    dashboard.kit.settle()
    expect(page.locator("#slots")).to_contain_text("3 slots, to Today 10:00")
    assert Path("marks").read_text() == "ran\n"


def test_events_keep_their_runs_and_say_why_nothing_started(dashboard, visit, monkeypatch):
    monkeypatch.setenv("BUILDS_SECRET", "a-long-secret-for-builds-0123456789")
    hook = '[hooks.builds]\nsecret = "${BUILDS_SECRET}"\nfilter = { status = "failed" }'
    dashboard.write("policies/hooks.toml", hook)
    dashboard.jobs('[job]\non = "builds"\ncommand = "cat"')
    router, log = router_of(dashboard.deployment, "builds"), EventLog(dashboard.ledger.connection)
    for name, status, source in ("b1", "failed", "hook"), ("b2", "passed", "filter"):
        event = router.contract.read({"id": name, "status": status})
        log.admit([IncomingEvent(router.route(None), event, source)])
    expect(visit("/events?hook=builds&id=b2").locator(".banner.skipped")).to_contain_text("status")

    page = visit("/events?hook=builds&id=b1")
    first = page.locator("#runs a").get_attribute("href")
    assert send_twice(page, "Replay")().ok
    expect(page.locator("#earlier a")).to_have_attribute("href", first)
    assert len(list(dashboard.ledger.history.runs("job"))) == 2
    scheduling.pause(dashboard.deployment, ["job"])
    press(page, "Replay")
    told(page, "Nothing was started, as its job is paused")


def test_a_cancelled_run_is_not_counted_as_waiting(dashboard, visit):
    @step
    def idle() -> None: ...

    wide = flow("wide", group(idle.s() for _ in range(3)))
    first, second = wide.delay(), wide.delay()  # and no worker takes them
    page = visit("/workers")
    expect(page.locator("#queues [data-label=ready]")).to_have_text("6")
    press(visit(f"/runs/{first.id}"), "Cancel")
    expect(page.locator("#queues [data-label=ready]")).to_have_text("3")
    second.revoke()
    expect(page.locator("#queues")).to_contain_text("No work is queued")
    assert dashboard.kit.retry(first.id).state == "succeeded"


def test_the_question_about_an_effect_says_what_each_answer_does(dashboard, visit):
    def send():
        raise TimeoutError

    @step(autoretry_for=(TimeoutError,))
    def mail() -> None:
        current_run().once("mail", send)

    flow("mail", mail.s())
    dashboard.run("mail")
    buttons = visit("/inbox").locator(".item .actions button")
    expect(buttons).to_have_text(["Approvesend it now", "Rejecttreat it as sent"])


def test_a_page_says_that_the_ledger_is_down_and_recovers(dashboard, visit, server):
    dashboard.ledger.connection.retry_for = 0
    page, other = visit("/workers"), visit("/workers", scripts=False)
    server.kill()
    expect(page.get_by_role("alert")).to_contain_text("The ledger is unavailable. This page shows")
    other.reload()
    expect(other.locator("h1")).to_have_text("The ledger is unavailable")
    server.start()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(other.locator("h1")).to_have_text("Workers")


def test_alerts_hide_no_approval(dashboard, visit):
    for number in range(45):
        dashboard.ledger.notices.post(f"alert {number}", "job", "run `duly why job`")
    dashboard.kit.now += timedelta(seconds=1)
    drafts(dashboard, "one")
    page = visit("/inbox", **PHONE)
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport()
    expect(page.locator("#alerts .pager")).to_contain_text("1 to 20 of 45")
    assert "<code>" not in page.locator("main").inner_text()


def test_costs_names_the_jobs_at_a_cap_and_fits_a_phone(dashboard, visit):
    @step
    def pay() -> None:
        record_spend(0.6, "a-model-with-a-long-name/from-a-provider-with-another")

    flow("pay", pay.s())
    dashboard.jobs('[dear]\nflow = "pay"\nbudget.day = 0.5\n[cheap]\nflow = "pay"\nbudget.day = 5')
    dashboard.run("dear"), dashboard.run("cheap")
    page = visit("/costs", **PHONE)
    expect(page.locator("#capped li")).to_have_text(
        ["dear has reached its cap of $0.50 for the day."]
    )
    fits = "all => all.every(x => x.scrollWidth <= x.clientWidth)"
    assert page.locator("html, .card").evaluate_all(fits)


def test_the_run_form_takes_numbers_as_typed_and_explains_a_bad_list(dashboard, visit):
    @step
    def mix(share: float, names: list[str]) -> str:
        return f"{share} {names}"

    flow("mix", mix.s())
    page = visit("/jobs/mix")
    page.get_by_label("share").fill(".25")
    page.get_by_label("names").fill("ada, bo")
    press(page, "Run with this input")
    told(page, 'Write a list as ["a", "b"]')
    page.get_by_label("names").fill('["ada"]')
    press(page, "Run with this input")
    told(page, "Started mix")
    (run,) = dashboard.ledger.history.runs("mix")
    assert dashboard.kit.show(run["id"]).output == "0.25 ['ada']"
