"""Retries of a step, and `cancel` and `retry` of a run."""

from collections import Counter
from itertools import pairwise

import pytest
from celery import group

from duly import Skip, approval, branch, current_run, each, flow, sleep, step, wait_for
from duly.errors import DulyError, NotFound
from duly.operations import inbox


@pytest.fixture
def work():
    """A step that counts its calls by label, and fails for the labels in `broken`."""

    @step
    def work(value, label=None):
        work.calls[label or value] += 1
        if (label or value) in work.broken:
            raise ConnectionError(label or value)
        return value

    work.calls, work.broken = Counter(), set()
    return work


def waits(run):
    attempts = run.steps[0].history
    return [(b.started_at - a.ended_at).total_seconds() for a, b in pairwise(attempts)]


def failing(**options):
    @step(**options)
    def down():
        raise ConnectionError("down")

    return down


def test_backoff_doubles_up_to_its_ceiling_and_every_attempt_is_kept(kit):
    options = {"retry_backoff": 60, "retry_backoff_max": 300, "retry_jitter": False}
    run = kit.run(failing(autoretry_for=(OSError,), max_retries=4, **options))
    assert waits(run) == [60, 120, 240, 300]
    assert [each.error for each in run.steps[0].history] == ["ConnectionError: down"] * 5
    assert all('raise ConnectionError("down")' in x.traceback for x in run.steps[0].history)


def test_jitter_spreads_the_waits_below_their_ceilings(kit):
    found = waits(kit.run(failing(autoretry_for=(OSError,), max_retries=8, retry_backoff=1)))
    assert all(0 <= wait <= 2**n for n, wait in enumerate(found))
    assert found != [2**n for n in range(8)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"autoretry_for": (KeyError,)},
        {"autoretry_for": (OSError,), "dont_autoretry_for": (ConnectionError,)},
    ],
)
def test_other_errors_are_not_retried(kit, options):
    assert kit.run(failing(**options)).steps[0].attempts == 1


def test_retry_resumes_at_the_failed_step(kit, work):
    fan = each(work.s() | work.s("inner"))
    canvas = work.s("first") | group(work.s("left"), fan) | work.s("last")
    work.broken = {"b"}
    run = kit.run(flow("resumed", canvas), ["a", "b", "c"])
    assert run.state == "failed"
    work.broken = set()
    assert kit.retry(run).output == [["a", "b", "c"]] * 2
    assert work.calls == {"first": 1, "left": 1, "a": 1, "b": 2, "c": 1, "inner": 3, "last": 1}


def test_retry_keeps_the_failed_attempt_in_history(kit, work):
    work.broken = {"a"}
    run = kit.run(work, "a")
    work.broken = set()
    assert [each.state for each in kit.retry(run).steps[0].history] == ["failed", "succeeded"]


def test_retry_does_not_ask_sleep_choose_or_call_a_child_again(kit, work):
    child = flow("child", work.s("child"))
    choice = branch(work.s("chooser"), work.s("chosen"))
    canvas = approval() | sleep("1d") | choice | child.s() | work.s("last")
    work.broken = {"last"}
    run = kit.approve(kit.run(flow("patient", canvas), "x"))
    work.broken, before = set(), kit.now
    assert (kit.retry(run).output, kit.now) == ("x", before)
    assert work.calls == {"chooser": 1, "chosen": 1, "child": 1, "last": 2}


def test_retry_resumes_inside_a_child_and_a_returned_canvas(kit, work):
    @step
    def plan(value):
        work.calls["plan"] += 1
        return work.s(value, "a") | work.s("b")

    work.broken = {"b"}
    run = kit.run(flow("parent", flow("child", plan.s()).s() | work.s("last")), "x")
    work.broken = set()
    assert kit.retry(run).output == "x"
    assert work.calls == {"plan": 1, "a": 1, "b": 2, "last": 1}


def test_retry_leaves_kept_errors_and_skipped_items_as_they_were(kit, work):
    @step
    def sift(value):
        work.calls["sift"] += 1
        if value == "drop":
            raise Skip
        return value

    work.broken = {"bad", "last"}
    canvas = each(sift.s() | work.s(), errors="keep") | work.s("middle") | work.s("last")
    run = kit.run(flow("sifting", canvas), ["ok", "bad", "drop"])
    work.broken = set()
    assert kit.retry(run).output == ["ok", {"error": "ConnectionError", "message": "bad"}]
    assert work.calls == {"sift": 3, "ok": 1, "bad": 1, "middle": 1, "last": 2}


def test_retry_from_a_step_runs_it_and_what_follows_with_todays_code(kit, work):
    @step
    def expand(value):
        return [value]

    run = kit.run(
        flow("redone", work.s("first") | expand.s() | each(work.s()) | work.s("last")), "a"
    )
    kit.replace(expand, lambda value: ["b", "c"])
    assert kit.retry(run, from_step="expand").output == ["b", "c"]
    assert work.calls == {"first": 1, "a": 1, "b": 1, "c": 1, "last": 2}


def test_a_stale_result_is_not_reused_after_an_interrupted_retry_from(kit):
    @step
    def produce():
        return "old"

    @step
    def consume(value):
        return value

    def cancel_then_answer():
        kit.ledger.runs.cancel(run.id, "test")
        return "new"

    run = kit.run(flow("stale", produce.s() | consume.s()))
    kit.replace(produce, cancel_then_answer)
    assert kit.retry(run, from_step=produce).state == "cancelled"
    assert kit.retry(run).output == "new"


def test_retry_replays_more_steps_than_one_script_may_touch(kit, work):
    work.broken = {"last"}
    run = kit.run(flow("long", each(work.s("item")) | work.s("last")), list(range(1500)))
    work.broken = set()
    assert kit.retry(run).output == list(range(1500))
    assert work.calls["item"] == 1500


def test_retry_refuses_what_makes_no_sense_and_says_why(kit, work):
    with pytest.raises(DulyError, match="is waiting"):
        kit.retry(kit.run(flow("open", wait_for("x"))))
    done = kit.run(work, "a")
    with pytest.raises(DulyError, match="--from"):
        kit.retry(done)
    with pytest.raises(NotFound, match="Did you mean 'work'"):
        kit.retry(done, from_step="wrok")


def test_a_run_cancelled_before_any_worker_saw_it_never_runs(kit, work):
    result = work.delay("a")
    kit.ledger.runs.cancel(result.id, "test")
    assert (kit.show(result.id).state, result.state, work.calls) == ("cancelled", "REVOKED", {})


def test_cancel_reaches_every_descendant_and_leaves_no_wait_behind(kit):
    leaf = flow("leaf", group(approval(timeout="1d"), wait_for("x", timeout="1d")))
    run = kit.run(flow("root", each(flow("middle", leaf.s()).s())), list(range(150)))
    assert len(inbox.items(kit.ledger)) == 150
    assert kit.cancel(run).state == "cancelled"
    assert {each["state"] for each in kit.ledger.history.runs()} == {"cancelled"}
    assert (inbox.items(kit.ledger), kit.ledger.history.timers(1)) == ([], [])


def test_an_earlier_result_is_not_taken_from_a_branch_that_a_retry_has_left(kit, work):
    chooser = step(lambda _: current_run().attempt == 1, name="chooser")
    reader = step(lambda _: current_run().result(work), name="reader")
    run = kit.run(flow("forked", branch(chooser.s(), work.s()) | reader.s()), "a")
    assert run.output == "a"
    assert kit.retry(run, from_step=chooser).error.startswith("NotFound")
