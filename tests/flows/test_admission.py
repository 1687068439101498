"""Locks, limits, rates, priorities and order, where no real concurrency is needed to see them."""

from itertools import pairwise

import pytest

from duly import current_run, each, flow, sleep, step, wait_for
from duly.errors import DefinitionError


@pytest.fixture
def note(kit):
    """Make a step that notes its argument and the ledger's time."""

    def make(**options):
        @step(**options)
        def noted(key, n=0):
            make.seen.append((key, n))
            make.times.append((key, kit.now.timestamp()))
            return current_run().lock_token

        return noted

    make.seen, make.times = [], []
    return make


def test_a_rate_is_never_passed_in_any_window_and_holds_each_key_apart(kit, note):
    limited = flow("limited", each(note(rate_limit="3/m", key="{key}").s()))
    began = kit.now.timestamp()
    assert kit.run(limited, ["a"] * 10 + ["b"] * 2).state == "succeeded"
    offsets = {key: [round(at - began) for k, at in note.times if k == key] for key in "ab"}
    assert offsets == {"a": [0, 0, 0, 60, 60, 60, 120, 120, 120, 180], "b": [0, 0]}


def test_runs_of_one_key_keep_their_order_through_waits_while_other_keys_go_by(kit, note):
    noted = note()

    @step
    def first(key, n):
        return noted.si(key, n) if n else sleep("1h") | noted.si(key, n)

    ordered = flow("ordered", first.s(), concurrency=1, key="{key}")
    for key, n in [("a", 0), ("a", 1), ("b", 1), ("a", 2), ("b", 2)]:
        ordered.delay(key, n)
    kit.settle()
    assert note.seen == [("b", 1), ("b", 2), ("a", 0), ("a", 1), ("a", 2)]


def test_a_flows_lock_is_held_to_its_end_and_freed_by_a_cancellation(kit, note):
    locked = flow("locked", note().s() | wait_for("never"), lock="shop")
    holder, next_up, last = (kit.run(locked, n) for n in "abc")
    assert (next_up.state, next_up.reason) == ("waiting", "waiting for the lock shop")
    kit.cancel(next_up)
    kit.cancel(holder)
    assert note.seen == [("a", 0), ("c", 0)]
    assert kit.show(last).steps[0].output > holder.steps[0].output


def test_a_steps_lock_tokens_only_grow(kit, note):
    tokens = kit.run(flow("tokens", each(note(lock="x").s())), list("abcde")).output
    assert all(a < b for a, b in pairwise(tokens))


def test_a_lower_number_goes_first(kit, note):
    noted = note()
    for key, priority in [("late", 9), ("plain", None), ("urgent", 0), ("plain too", None)]:
        noted.apply_async((key,), priority=priority)
    kit.settle()
    assert [key for key, _ in note.seen] == ["urgent", "plain", "plain too", "late"]


def test_a_huge_each_takes_turns_with_later_runs_of_the_same_step(kit, note):
    fan = flow("fan", each(note().s()))
    fan.delay(["huge"] * 300)
    fan.delay(["small"] * 3)
    kit.settle()
    assert [key for key, _ in note.seen[:8]].count("small") == 3


def test_each_keeps_only_its_limit_of_items_under_way(kit, note):
    began = kit.now.timestamp()
    kit.run(flow("paced", each(note().s() | sleep(10), limit=2)), list("abcde"))
    assert [round(at - began) for _, at in note.times] == [0, 0, 10, 10, 20]


def test_a_run_that_expires_before_it_starts_is_cancelled(kit, note):
    result = note().apply_async(("a",), countdown=60, expires=30)
    assert (kit.show(result.id).state, note.seen) == ("cancelled", [])


def test_a_key_that_names_no_parameter_is_refused_when_the_step_is_defined(note):
    with pytest.raises(DefinitionError, match="Did you mean 'key'"):
        note(lock="user:{kee}")


def test_two_semaphores_on_one_step_cost_no_more_for_each_item_as_the_line_grows(kit, note):
    paced = flow("paced", each(note(concurrency=1, rate_limit="1/s").s()))

    def commands(count):
        before = int(kit.ledger.history.server()["total_commands_processed"])
        assert kit.run(paced, ["a"] * count).state == "succeeded"
        return int(kit.ledger.history.server()["total_commands_processed"]) - before

    assert commands(400) < 12 * commands(40)


def test_a_saturated_lock_key_takes_none_of_the_places_that_all_keys_share(kit):
    guarded = flow(
        "guarded",
        step(lambda user: user, name="who").s() | wait_for("go"),
        lock="{user}",
        concurrency=2,
    )
    runs = [kit.run(guarded, user) for user in "aaab"]
    assert [run.reason.split()[3] for run in runs] == ["event", "lock", "lock", "event"]


def test_a_keyed_rate_leaves_no_key_once_its_window_has_passed(kit, note):
    kit.run(flow("keyed", each(note(rate_limit="10/s", key="{key}").s())), list("abc"))
    assert kit.ledger.connection.call("KEYS", "duly:semaphore:*") == []
