"""`first`: one branch wins, and the others are cancelled without using up an event."""

import pytest
from celery import group

from duly import each, first, flow, sleep, step, wait_for
from duly.errors import DefinitionError


def test_the_first_event_or_timer_wins_and_a_later_event_is_kept(kit):
    race = flow("race", first(paid=wait_for("paid:{value}"), late=sleep("3d")))
    listener = flow("listener", wait_for("paid:{value}"))
    paid, late = race.delay(1), race.delay(2)
    kit.advance("1d")
    kit.emit("paid:1", {"amount": 5})
    kit.advance("1s")
    assert kit.show(paid.id, settle=False).output == ["paid", {"amount": 5}]
    assert [x.split()[1] for x, _ in kit.ledger.history.timers(9)] == [late.id]
    shown = kit.show(late.id)
    assert shown.output == ["late", 2]
    assert [(x.opens, x.state) for x in shown.steps[1:]] == [
        ("paid", "cancelled"),
        ("late", "succeeded"),
    ]
    kit.emit("paid:2", "after all")
    assert kit.run(listener, 2).output == "after all"


def test_a_loser_gives_back_the_event_that_it_had_taken(kit):
    race = flow("race", first(a=wait_for("a") | sleep("1h"), b=wait_for("b")))
    both = flow("both", first(x=wait_for("x"), y=wait_for("y")) | sleep(1))
    listener = flow("listener", wait_for("{value}"))
    for early in (True, False):
        if early:
            kit.emit("a", "one")
        run = race.delay()
        kit.advance(1)
        if not early:
            kit.emit("a", "one")
        kit.advance(1)
        waiting = None if early else listener.delay("a")
        kit.advance(1)
        kit.emit("b", "two")
        assert kit.show(run.id).output == ["b", "two"]
        assert kit.show((waiting or listener.delay("a")).id).output == "one"
        kit.advance(1)
    assert kit.run(listener, "a").state == "waiting"  # it was given back only once

    kit.emit("x", 1)
    kit.emit("y", 2)
    kit.advance(1)
    winner, _ = kit.run(both).output
    assert kit.run(listener, "y" if winner == "x" else "x").state == "succeeded"
    assert kit.run(listener, winner).state == "waiting"


def test_a_failure_ends_the_race_and_a_retry_keeps_a_winner(kit):
    ran = []

    @step
    def flaky(n: int) -> int:
        ran.append("flaky")
        if ran.count("flaky") == 1:
            raise KeyError(n)
        return n

    @step
    def then(won: tuple[str, int]) -> str:
        ran.append("then")
        if ran.count("then") == 1:
            raise KeyError(won)
        return won[0]

    run = kit.run(flow("race", first(work=flaky.s(), late=sleep(60)) | then.s()), 1)
    assert (run.state, run.error) == ("failed", "KeyError: 1")
    assert kit.retry(run).state == "failed"
    assert (kit.retry(run).output, ran) == ("work", ["flaky", "flaky", "then", "then"])


def test_a_large_loser_with_children_is_cancelled_while_the_run_goes_on(kit):
    child = flow("child", wait_for("never"))
    slow = group(each(wait_for("item:{value}")), child.s())
    run = kit.run(
        flow("race", first(all=slow, stop=wait_for("stop")) | wait_for("end")), [*range(1200)]
    )
    kit.emit("stop")
    kit.settle()
    assert kit.ledger.runs.get(run.id)["parked"] == 1
    assert kit.show("child").state == "cancelled"
    kit.emit("end", "done")
    assert kit.show(run).output == "done"


def test_it_needs_named_canvases_and_a_step_that_can_take_its_output():
    @step
    def count(n: int) -> int:
        return n

    with pytest.raises(DefinitionError, match="by name"):
        first()
    with pytest.raises(DefinitionError, match="not a canvas"):
        flow("race", first(a=5))
    with pytest.raises(DefinitionError, match=r"tuple\[str, int\], which cannot fit"):
        flow("race", first(a=count.s()) | count.s())
