"""Branches, children, returned canvases, waits and undo."""

from datetime import timedelta

import pytest
from celery import group

from duly import Canvas, Skip, approval, branch, each, flow, sleep, step, wait_for
from duly.operations import inbox


@step
def same(value):
    return value


@step
def tag(value, label):
    return f"{value} {label}"


@step
def fail(_=None):
    raise ValueError("no good")


def test_a_branch_runs_only_the_case_that_its_step_picks(kit):
    cases = {"a": tag.s("first"), "b": tag.s("second") | tag.s("again")}
    picking = flow("picking", branch(same.s(), cases, tag.s("other")) | tag.s("end"))
    assert [picking.delay(x).get() for x in "abc"] == [
        "a first end",
        "b second again end",
        "c other end",
    ]
    assert "chose 'c'" in kit.run(flow("strict", branch(same.s(), cases)), "c").error


def test_a_false_answer_with_no_other_canvas_passes_the_value_on(kit):
    maybe = flow("maybe", branch(same.s(), tag.s("yes")) | tag.s("end"))
    assert [maybe.delay(x).get() for x in (1, 0)] == ["1 yes end", "0 end"]


def test_a_child_is_a_run_of_its_own_whose_output_comes_back(kit):
    child = flow("child", same.s() | each(tag.s("x" * 3000)))
    run = kit.run(flow("parent", same.s() | child.s() | same.s()), ["é", "b"])
    assert run.output == [f"{x} " + "x" * 3000 for x in "éb"]
    assert kit.show(run.steps[1].child).parent == run.id


def test_a_childs_failure_or_skip_is_its_parents(kit):
    @step
    def nothing():
        raise Skip("nothing new")

    assert (
        kit.run(flow("a", flow("failing", fail.s()).s() | same.s())).error == "ValueError: no good"
    )
    assert kit.run(flow("b", flow("skipping", nothing.s()).s() | same.s())).reason == "nothing new"


def test_a_step_loops_by_returning_a_canvas(kit):
    @step
    def page(cursor: int, seen: int = 0) -> int | Canvas:
        return seen if cursor == 1200 else page.s(cursor + 1, seen + cursor)

    run = kit.run(flow("paging", page.s(0) | tag.s("items")))
    assert run.output == f"{sum(range(1200))} items"
    assert len(run.steps) == 1202


def test_a_sleep_of_months_passes_its_value_on_at_the_right_time(kit):
    began = kit.now
    run = flow("later", sleep(timedelta(days=90)) | tag.s("awake")).delay("now")
    kit.advance(timedelta(days=89))
    waiting = kit.show(run.id, settle=False)
    assert waiting.state == "waiting"
    assert waiting.reason.startswith(f"sleeping, until {began + timedelta(days=90):%Y-%m-%d}")
    assert run.get() == "now awake"
    assert abs(kit.now - began - timedelta(days=90)) < timedelta(seconds=1)


def test_an_event_wakes_only_the_runs_that_wait_for_its_key(kit):
    paying = flow("paying", same.s() | wait_for("paid:{id}"))
    one, twin, other = (kit.run(paying, {"id": n}) for n in (1, 1, 2))
    assert one.reason == "waiting for the event paid:1"
    kit.emit("paid:1", {"amount": 5})
    assert [kit.show(run).output for run in (one, twin)] == [{"amount": 5}] * 2
    assert kit.show(other).state == "waiting"


def test_events_that_come_early_are_each_kept_for_one_later_run(kit):
    waiting = flow("waiting", wait_for("ready"))
    kit.emit("ready", 1)
    kit.emit("ready", 2)
    kit.advance("1d")
    runs = [kit.run(waiting) for _ in range(3)]
    assert [(run.state, run.output) for run in runs] == [
        ("succeeded", 1),
        ("succeeded", 2),
        ("waiting", None),
    ]


def test_a_run_under_way_does_not_miss_an_event_that_another_run_took(kit):
    prompt = kit.run(flow("prompt", wait_for("ready")))
    slow = flow("slow", sleep("1h") | wait_for("ready")).delay()
    kit.emit("ready", "go")
    assert kit.show(prompt).output == slow.get() == "go"


def test_each_turn_of_a_loop_needs_an_event_of_its_own(kit):
    @step
    def listen(heard=None):
        return heard if heard == "stop" else wait_for("word") | listen.s()

    run = kit.run(listen)
    kit.emit("word", "more")
    assert kit.show(run).state == "waiting"
    kit.emit("word", "stop")
    assert kit.show(run).output == "stop"


def test_a_wait_that_times_out_fails_or_gives_its_default(kit):
    strict = kit.run(flow("strict", wait_for("never", timeout="1h")))
    lenient = kit.run(flow("lenient", wait_for("never", timeout="1h", default=[])))
    kit.advance("61m")
    assert kit.show(strict).error == "TimeoutError: The event never did not come in time"
    assert kit.show(lenient).output == []


def test_an_approval_records_who_when_and_the_edit(kit):
    run = kit.run(flow("news", same.s() | approval("Send it?") | tag.s("sent")), "draft")
    [item] = inbox.items(kit.ledger)
    assert (item.question, item.draft, item.run) == ("Send it?", "draft", run.id)
    done = kit.approve(run, edit="better")
    asked = done.steps[1]
    assert (done.output, asked.input, asked.output) == ("better sent", "draft", "better")
    assert asked.decision | {"at": None} == {
        "approved": True,
        "by": "test",
        "edited": True,
        "note": None,
        "at": None,
    }
    assert abs(asked.decision["at"] - kit.now) < timedelta(seconds=1)
    assert inbox.items(kit.ledger) == []


def test_a_rejected_or_expired_approval_cancels_the_run(kit):
    news = flow("news", approval(timeout="2d") | tag.s("sent"))
    assert kit.reject(kit.run(news, "a")).reason == "rejected by test"
    ignored = kit.run(news, "b")
    kit.advance("3d")
    assert (kit.show(ignored).state, inbox.items(kit.ledger)) == ("cancelled", [])


@pytest.fixture
def trip():
    log = []

    @step
    def release(booking):
        log.append(f"release {booking}")
        if booking == "stuck":
            raise OSError("cannot")

    @step(undo=release)
    def book(what):
        log.append(f"book {what}")
        return what

    return book, log


def test_a_failure_undoes_the_finished_steps_last_first(kit, trip):
    book, log = trip
    run = kit.run(
        flow("trip", book.si("flight") | same.si(["a", "b"]) | each(book.s()) | fail.s() | book.s())
    )
    assert log == ["book flight", "book a", "book b", "release b", "release a", "release flight"]
    assert (run.state, run.error) == ("failed", "ValueError: no good")


def test_a_cancellation_undoes_too_and_goes_on_past_an_undo_that_fails(kit, trip):
    book, log = trip
    run = kit.cancel(kit.run(flow("trip", book.si("flight") | book.si("stuck") | wait_for("x"))))
    assert log[2:] == ["release stuck", "release flight"]
    assert run.state == "cancelled"
    assert "an undo step or error handler failed" in run.reason


def test_success_undoes_nothing(kit, trip):
    book, log = trip
    kit.run(flow("trip", group(book.si("a"), book.si("b"))))
    assert log == ["book a", "book b"]


def test_a_retry_books_again_what_was_undone(kit, trip):
    book, log = trip
    run = kit.run(flow("trip", book.si("flight") | tag.s("ticket") | fail.s()))
    kit.replace(fail, lambda value: value)
    assert kit.retry(run).output == "flight ticket"
    assert log == ["book flight", "release flight", "book flight"]


@pytest.mark.parametrize("ending", ["rejected", "expired"])
def test_an_undo_that_a_person_does_not_approve_still_lets_the_run_end(kit, ending):
    refund = approval("Refund?", timeout="1h") | tag.s("refunded")
    run = kit.run(flow("shop", same.s().set(undo=refund) | fail.s(), lock="till"), "paid")
    kit.reject(run) if ending == "rejected" else kit.advance("2h")
    assert kit.show(run).state == "failed"
    assert kit.run(flow("next", same.s(), lock="till"), 1).state == "succeeded"


def test_a_second_event_does_not_overtake_one_that_has_many_steps_left_to_wake(kit):
    run = kit.run(flow("crowd", each(wait_for("go"))), [0] * 600)
    kit.emit("go", "first")
    kit.emit("go", "second")
    assert kit.show(run).output == ["first"] * 600
    assert kit.run(flow("later", wait_for("go"))).output == "second"


def test_an_early_event_lasts_30_days_however_many_follow_it(kit):
    for payload in ("old", "new"):
        kit.emit("go", payload)
        kit.advance("20d")
    assert kit.run(flow("late", wait_for("go"))).output == "new"
