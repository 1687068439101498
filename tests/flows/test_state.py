"""No change to a job's state is lost."""

from datetime import UTC, datetime

import pytest

from duly import approval, current_run, each, flow, step


def note(item):
    current_run().state.setdefault("seen", []).append(item)
    return current_run().state["seen"]


def test_a_change_in_place_is_kept(kit):
    noting = step(note)
    assert [kit.run(noting, item).output for item in "abc"][-1] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.update(at=datetime.now(UTC)), "state['at'] is datetime"),
        (lambda state: state.update(ids={1: 2}), "would arrive as {'1': 2}"),
        (lambda state: state.setdefault("a", []).append({1}), "state['a'][0] is {1}"),
        (lambda state: state.update({1: 2}), "A key of the state is text"),
    ],
)
def test_what_would_come_back_changed_fails_the_step(kit, change, words):
    assert words in kit.run(step(lambda: change(current_run().state), name="keeps")).error


def test_of_two_runs_that_change_one_key_the_later_fails_and_its_retry_has_both(kit):
    noting = flow("noting", step(note).s() | approval())
    first, second = (kit.run(noting, item) for item in "ab")
    assert kit.approve(first).output == ["a"]
    assert kit.approve(second).error.startswith("StateConflict: The state 'seen'")
    assert kit.approve(kit.retry(second)).output == ["a", "b"]


def test_a_retry_after_a_conflict_makes_every_items_change_again(kit):
    noting = flow("noting", each(step(note).s(), limit=1) | approval())
    first, second = (kit.run(noting, list(items)) for items in ("ab", "cd"))
    kit.approve(first)
    assert kit.approve(second).state == "failed"
    assert kit.approve(kit.retry(second)).output[-1] == list("abcd")


def test_runs_that_only_read_or_only_assign_do_not_conflict(kit):
    @step
    def stamp(item):
        current_run().state["last"] = item
        return current_run().state.get("other")

    stamping = flow("stamping", stamp.s() | approval())
    started = [kit.run(stamping, item) for item in "ab"]
    assert [kit.approve(run).state for run in started] == ["succeeded"] * 2


def test_items_that_take_turns_each_add_theirs(kit):
    assert kit.run(flow("all", each(step(note).s(), limit=1)), list("abc")).output[-1] == list(
        "abc"
    )
