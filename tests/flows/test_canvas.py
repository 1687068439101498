"""Chains, groups, chords and `each`, on the real scripts."""

import pytest
from celery import chain, chord, group

from duly import ItemError, Skip, each, flow, step
from duly.errors import Conflict, InvalidValue


@step
def add(x: int, y: int = 1) -> int:
    return x + y


@step
async def square(x: int) -> int:
    return x * x


@step
def count_to(n: int) -> list[int]:
    return list(range(n))


@step
def total(numbers: list[int]) -> int:
    return sum(numbers)


@step
def invert(x: int) -> float:
    return 1 / x


def states(run):
    return [(each.name.rpartition(".")[2], each.state) for each in run.steps]


@pytest.mark.parametrize(
    ("canvas", "output"),
    [
        (add.s() | add.s(10) | square.s(), 196),
        (add.s() | add.si(1, 1), 2),
        (group(add.s(), square.s(), add.s(y=5)), [4, 9, 8]),
        (chord([add.s(), square.s() | add.s()], total.s()), 14),
        (add.s() | group(add.s(), chord([add.s(), add.s()], total.s())) | total.s(), 15),
        (group(group(add.s(), add.s(2)), square.s()), [4, 5, 9]),
        (chord([], total.s()), 0),
        (count_to.s() | each(square.s() | add.s()), [1, 2, 5]),
        (count_to.s() | each(count_to.s() | each(add.s()) | total.s()), [0, 1, 3]),
        (count_to.s() | each(group(add.s(), square.s())), [[1, 0], [2, 1], [3, 4]]),
        (chain(group(add.s(), square.s()), each(add.s()), total.s()), 15),
        (count_to.si(0) | each(add.s()) | total.s(), 0),
    ],
)
def test_a_canvas_gives_its_result(kit, canvas, output):
    assert flow("shape", canvas).delay(3).get() == output


def test_a_flow_may_begin_with_each_and_take_its_list_by_any_name(kit):
    squares = flow("squares", each(square.s()))
    assert squares.delay([1, 2]).get() == squares.delay(numbers=[1, 2]).get() == [1, 4]


def test_fans_wider_than_one_script_keep_their_order(kit):
    wide = flow("wide", chord([add.si(n) for n in range(1200)], each(add.s())))
    assert wide.delay().get() == list(range(2, 1202))


def test_batches_go_as_lists_and_come_back_joined(kit):
    calls = []

    @step
    def write(topics: list[int]) -> list[str]:
        calls.append(topics)
        return [f"script {topic}" for topic in topics]

    run = kit.run(flow("scripts", count_to.s() | each(write.s(), batch=4)), 12)
    assert calls == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    assert run.output == [f"script {n}" for n in range(12)]


@pytest.mark.parametrize(
    ("options", "tried"), [({}, 50), ({"errors": "stop"}, 1), ({"limit": 1}, 1)]
)
def test_after_an_item_fails_the_others_go_on_unless_told_to_stop(kit, options, tried):
    run = kit.run(flow("fast", count_to.s() | each(invert.s(), **options)), 50)
    assert (run.state, run.error) == ("failed", "ZeroDivisionError: division by zero")
    assert sum(each.attempts for each in run.steps if each.name == invert.name) == tried


def test_kept_errors_stand_in_their_items_places(kit):
    @step
    def sort_out(results: list[float | ItemError]) -> list[str]:
        return [each.error if isinstance(each, ItemError) else str(each) for each in results]

    keeping = each(add.s(-1) | invert.s(), errors="keep")
    run = kit.run(flow("keep", count_to.s() | keeping | sort_out.s()), 3)
    assert run.output == ["-1.0", "ZeroDivisionError", "1.0"]


def test_skip_ends_a_run_but_inside_each_only_its_item(kit):
    @step
    def odd(x: int) -> int:
        if x % 2 == 0:
            raise Skip(f"{x} is even")
        return -x

    run = kit.run(flow("one", odd.s() | add.s()), 2)
    assert (run.state, run.reason) == ("skipped", "2 is even")
    assert states(run) == [("odd", "skipped"), ("add", "skipped")]
    assert kit.run(flow("many", count_to.s() | each(odd.s())), 6).output == [-1, -3, -5]


def test_the_same_id_twice_is_one_run_and_with_other_input_an_error(kit):
    calls = []

    @step
    def note(a: str, b: int) -> int:
        calls.append(a)
        return b

    noting, large = flow("noting", note.s()), "x" * 10_000
    for kwargs in ({"a": large, "b": 1}, {"b": 1, "a": large}):
        assert noting.apply_async(kwargs=kwargs, task_id="w-01").get() == 1
    with pytest.raises(Conflict, match="other input"):
        noting.apply_async(kwargs={"a": large + "y", "b": 1}, task_id="w-01")
    with pytest.raises(Conflict, match="'noting'"):
        add.apply_async((1,), task_id="w-01")
    assert calls == [large]
    assert kit.show("w-01").input == {"a": large, "b": 1}


def test_bad_input_is_refused_at_the_call_by_its_field(kit):
    adding = flow("adding", add.s() | square.s())
    with pytest.raises(InvalidValue, match="x = 'many'"):
        adding.delay(x="many")
    with pytest.raises(InvalidValue, match="no parameter 'z'"):
        adding.delay(1, z=2)
    with pytest.raises(InvalidValue, match="needs a value for 'x'"):
        adding.delay()
    assert list(kit.ledger.history.runs()) == []


def test_get_raises_the_failed_steps_own_exception(kit):
    result = flow("failing", invert.s()).delay(0)
    with pytest.raises(ZeroDivisionError):
        result.get()
    assert result.state == "FAILURE"
    assert "return 1 / x" in result.traceback
