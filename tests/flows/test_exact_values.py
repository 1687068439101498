"""A value arrives equal, or the step that made it fails and names the field."""

import dataclasses
import math
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial, reduce
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from celery import group
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import (
    AliasPath,
    BaseModel,
    Field,
    PrivateAttr,
    SecretStr,
    TypeAdapter,
    ValidationError,
)

from duly import current_run, each, flow, sleep, step, wait_for
from duly.errors import DefinitionError, InvalidValue, StepExited

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)


class Colour(Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: float
    tags: set[str]


class Order(BaseModel):
    id: UUID
    total: Decimal
    lines: dict[int, list[Point]]
    note: str | None


class Aliased(BaseModel):
    read: int = Field(0, validation_alias="readAs")
    nested: int = Field(0, validation_alias=AliasPath("deep", "down"))
    written: int = Field(0, serialization_alias="writtenAs")


class Reading(BaseModel):
    most: float | None = None


class Detailed(Reading):
    unit: str = ""


class Hiding(BaseModel):
    kept: int = Field(0, exclude=True)


class Private(BaseModel):
    _cache: int = PrivateAttr(0)

    def warm(self):
        self._cache = 1
        return self


def passed(kit, value, gives, takes, around=lambda canvas: canvas):
    """Return the run, and what the second step got."""
    got = []

    def give():
        return value

    def take(value):
        got.append(value)

    give.__annotations__ = {} if gives is None else {"return": gives}
    take.__annotations__ = {} if takes is None else {"value": takes}
    return kit.run(flow("passing", step(give).s() | around(step(take).s()))), got


FINITE = st.floats(allow_nan=False, allow_infinity=False)
POINTS = st.builds(Point, FINITE, st.sets(st.text(max_size=3), max_size=2))
ORDERS = st.builds(
    Order,
    total=st.decimals(allow_nan=False, allow_infinity=False),
    lines=st.dictionaries(st.integers(), st.lists(POINTS, max_size=2), max_size=2),
)
LEAVES = [(kind, st.from_type(kind)) for kind in (int, str, bool, bytes, date, UUID, Colour)]
LEAVES += [(float, st.floats(allow_nan=False)), (Point, POINTS), (Order, ORDERS)]
LEAVES += [(datetime, st.datetimes(timezones=st.sampled_from([None, UTC])))]
LEAVES += [(timedelta, st.timedeltas(timedelta(-9999), timedelta(9999)))]


def wrapped(inner):
    """Given pairs of an annotation and its values, make such pairs for containers."""
    return st.one_of(
        inner.map(lambda x: (list[x[0]], st.lists(x[1], max_size=3))),
        inner.map(lambda x: (dict[str, x[0]], st.dictionaries(st.text(), x[1], max_size=2))),
        inner.map(lambda x: (dict[int, x[0]], st.dictionaries(st.integers(), x[1], max_size=2))),
        st.tuples(inner, inner).map(
            lambda x: (tuple[x[0][0], x[1][0]], st.tuples(x[0][1], x[1][1]))
        ),
    )


def muddled(inner):
    return st.one_of(
        wrapped(inner),
        inner.map(lambda x: (Any, x[1])),
        st.tuples(inner, inner).map(lambda x: (x[0][0] | x[1][0], x[0][1] | x[1][1])),
    )


seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=200,
    suppress_health_check=list(HealthCheck),
)


@seeded
@given(st.recursive(st.sampled_from(LEAVES), wrapped, max_leaves=3), st.data())
def test_a_value_of_a_definite_type_arrives_equal(kit, typed, data):
    value = data.draw(typed[1])
    run, got = passed(kit, value, typed[0], typed[0])
    assert (run.error, got) == (None, [value])


def untupled(value):
    if isinstance(value, dict):
        return {key: untupled(inner) for key, inner in value.items()}
    return list(map(untupled, value)) if isinstance(value, list | tuple) else value


@seeded
@given(st.recursive(st.sampled_from(LEAVES), muddled, max_leaves=3), st.data())
def test_a_value_of_any_type_arrives_equal_or_fails_the_step_that_made_it(kit, typed, data):
    value = data.draw(typed[1])
    run, got = passed(kit, value, typed[0], typed[0])
    if got:
        assert untupled(got) == untupled([value])
    else:
        assert [x.state for x in run.steps] == ["failed", "skipped"]
        assert run.error.startswith("InvalidValue: The output of")


@seeded
@given(st.recursive(st.sampled_from(LEAVES), muddled, max_leaves=3), st.data())
def test_a_large_value_is_held_to_the_same_rule(kit, typed, data):
    kind = data.draw(st.sampled_from([None, dict, dict[str, Any], dict[str, str | typed[0]]]))
    value = {"padding": "x" * 1000, "value": data.draw(typed[1])}
    run, got = passed(kit, value, kind, kind)
    assert untupled(got) == untupled([value]) if got else run.steps[0].state == "failed"


@pytest.mark.parametrize("kind", [None, list])
@pytest.mark.parametrize(
    "value",
    [10**5000, reduce(lambda x, _: [x], range(160), []), Colour.RED],
    ids=lambda x: type(x).__name__,
)
def test_a_large_value_that_could_not_be_read_back_fails_its_step(kit, value, kind):
    run, got = passed(kit, ["x" * 1000, value], kind, kind)
    assert (got, run.steps[0].state) == ([], "failed")


@pytest.mark.parametrize(
    ("value", "gives", "takes"),
    [
        ({"padding": "x" * 1000, "most": [-math.inf]}, dict[str, Any], dict),
        (Aliased(readAs=1, deep={"down": 2}, written=3), Aliased, Aliased),
        ({"most": math.inf}, dict, dict),
        (NOON, None, datetime),
        ({1: {"a"}}, dict, dict[int, set[str]]),
        (Reading(most=1), None, Reading),
    ],
)
def test_values_that_arrive(kit, value, gives, takes):
    assert passed(kit, value, gives, takes)[1] == [value]


@pytest.mark.parametrize(
    ("value", "kind", "words"),
    [
        (Reading(most=math.inf), Reading, ".most is inf, but would arrive as None"),
        (Detailed(unit="m"), Reading, "return is Detailed("),
        (Hiding(kept=5), Hiding, "return.kept is 5, but would arrive as 0"),
        (Private().warm(), Private, "return._cache is 1"),
        ("abcd", bytes | str, "return is 'abcd'"),
        ({1: "a"}, dict, "return is {1: 'a'}, but would arrive as {'1': 'a'}"),
        ({"rows": [{"at": NOON}]}, dict, "return.rows[0].at is datetime"),
        ({"ids": {1}}, None, "return.ids is {1}"),
        ({"login": SecretStr("made-up")}, dict, ".login is a secret"),
    ],
)
def test_values_that_would_change_fail_their_step(kit, value, kind, words):
    run, got = passed(kit, value, kind, kind)
    assert (got, run.steps[0].state) == ([], "failed")
    assert words in run.error and "made-up" not in run.error


@pytest.mark.parametrize(
    "around", [each, lambda x: sleep(1) | x, lambda x: group(x, x), lambda x: flow("child", x).s()]
)
def test_the_reader_may_stand_behind_other_blocks(kit, around):
    assert "return[0] is b'a'" in passed(kit, [b"a"], None, None, around)[0].error.replace(
        "return is", "return[0] is"
    )


@pytest.mark.parametrize(
    ("value", "gives", "takes"),
    [(b"a", bytes, None), (NOON, datetime, Any), ({1: 2}, dict[int, int], dict)],
)
def test_a_value_that_suits_its_own_annotation_must_suit_its_readers_too(kit, value, gives, takes):
    assert "would arrive as" in passed(kit, value, gives, takes)[0].error


@pytest.mark.parametrize(("gives", "takes"), [(bytes, str), (str, bytes)])
def test_bytes_and_text_do_not_fit(kit, gives, takes):
    with pytest.raises(DefinitionError, match="cannot fit"):
        passed(kit, "", gives, takes)


@dataclasses.dataclass
class Attachment:
    data: bytes


@pytest.mark.parametrize(
    ("value", "gives", "takes"),
    [
        ("abcd", None, bytes),
        ("not Base64!", None, bytes),
        ("abcd", Any, bytes | None),
        ("abcd", None, bytes | str),
        (["abcd"] * 200, list, set[bytes]),
        ({"file": "abcd"}, dict, dict[str, bytes]),
        ([{"data": "abcd"}], None, list[Attachment]),
    ],
)
def test_text_for_a_bytes_parameter_fails_the_step_that_made_it(kit, value, gives, takes):
    run, got = passed(kit, value, gives, takes)
    assert (got, run.steps[0].state) == ([], "failed")
    assert "would arrive as" in run.error


def test_a_bytes_parameter_may_stand_outside_a_child_and_behind_other_blocks(kit):
    give = flow("child", step(lambda: "abcd", name="give").s())

    @step
    def take(value: bytes) -> None: ...

    assert "Base64" in kit.run(flow("text", group(give.s()) | each(take.s()))).error


def test_bytes_still_reach_a_bytes_parameter(kit):
    assert passed(kit, b"\xffabcd", None, bytes)[1] == [b"\xffabcd"]
    assert passed(kit, "abcd", bytes, bytes)[1] == [b"abcd"]
    assert passed(kit, [Attachment(b"\xff")], list[Attachment], list[Attachment])[1] == [
        [Attachment(b"\xff")]
    ]


class Meeting(BaseModel):
    at: datetime


@pytest.mark.parametrize(
    ("zone", "warns"), [(ZoneInfo("Europe/London"), True), (ZoneInfo("UTC"), False), (UTC, False)]
)
@pytest.mark.parametrize(("gives", "takes"), [(None, datetime), (Meeting, Meeting)])
def test_a_step_is_warned_that_a_datetime_loses_its_clock_changes(
    kit, caplog, zone, warns, gives, takes
):
    value = Meeting(at=NOON.astimezone(zone)) if gives else NOON.astimezone(zone)
    assert passed(kit, value, gives, takes)[1] == [value]
    assert ("arrives with a fixed UTC offset" in caplog.text) == warns


def test_a_datetime_keeps_its_clock_changes_if_its_zone_goes_with_it(kit):
    zone, kind = ZoneInfo("Europe/London"), tuple[datetime, ZoneInfo]
    [(at, arrived)] = passed(kit, (NOON.astimezone(zone), zone), kind, kind)[1]
    assert (at.astimezone(arrived) + timedelta(days=60)).isoformat() == "2027-04-30T12:00:00+01:00"


def test_the_reader_may_stand_outside_a_child_or_a_returned_canvas(kit):
    give, take = step(lambda: {1: "a"}, name="give"), step(lambda value: value, name="take")
    for inner in (flow("child", give.s()), step(lambda: give.s(), name="returns")):
        assert "would arrive as" in kit.run(flow("outer", inner.s() | take.s())).error


def test_the_last_output_is_plain_json_unless_that_loses_something(kit):
    assert step(lambda: {"at": NOON}, name="last").delay().get() == {"at": "2027-03-01T12:00:00Z"}
    with pytest.raises(InvalidValue, match="would arrive as"):
        step(lambda: {1: "a", "1": "b"}, name="last").delay().get()


def test_arguments_that_would_change_are_refused_where_they_are_given(kit):
    @step
    def book(row: dict, at: datetime = NOON) -> None: ...

    assert book.delay({"a": 1}, NOON).get() is None
    with pytest.raises(InvalidValue, match=r"row\.at is datetime"):
        book.delay({"at": NOON})
    with pytest.raises(DefinitionError, match=r"row is \{1: 2\}"):
        flow("booking", book.si({1: 2}))


def test_a_checkpoint_is_read_back_by_the_annotation_behind_a_partial(kit):
    def measure(n) -> Reading:
        return Reading(most=n)

    keeps = step(lambda: current_run().checkpoint(1, partial(measure, 2)).most, name="keeps")
    assert kit.run(keeps).output == 2
    loses = step(lambda: current_run().checkpoint(1, lambda: NOON), name="loses")
    assert "returns=" in kit.run(loses).error


def test_an_effects_result_that_cannot_be_stored_is_never_taken_for_none(kit):
    response, got = object(), []
    ignores = step(lambda: got.append(current_run().once("key", lambda: response)), name="ignores")
    assert [kit.run(ignores).state for _ in range(2)] == ["succeeded"] * 2
    assert got[0] is response
    with pytest.raises(InvalidValue, match="was sent earlier, but its result could not be stored"):
        bool(got[1])


def test_run_id_in_an_events_name_is_the_runs_own(kit):
    run = flow("own", wait_for("done:{run_id}:{value.run_id}")).apply_async(
        [{"run_id": 4}], task_id="r"
    )
    kit.emit("done:r:4", "ok")
    assert run.get() == "ok"
    assert "{value.value}" in kit.run(flow("both", wait_for("{value}")), {"value": 1}).error


class Declined(Exception):
    def __init__(self, order, *, code):
        super().__init__(f"order {order} was declined")
        self.code, self.at = code, NOON


class Worded(Exception):
    def __init__(self, response):
        self.response = response

    def __str__(self):
        return f"it answered {type(self.response).__name__}"


@pytest.mark.parametrize(
    "error",
    [
        Declined(7, code=51),
        Worded(object()),
        KeyError(("a", 1)),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        ValueError("x" * 30_000),
        ValueError(),
        ExceptionGroup("both", [KeyError("a"), Declined(1, code=2)]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_get_raises_the_steps_own_exception(kit, error):
    @step
    def fails():
        raise error

    with pytest.raises(type(error)) as raised:
        fails.delay().get()
    assert str(raised.value) == str(error)
    for name in ("code", "at", "errno", "filename", "object"):
        assert getattr(raised.value, name, None) == getattr(error, name, None)


def test_pydantics_own_error_reaches_the_caller_with_its_fields(kit):
    with pytest.raises(ValidationError) as raised:
        step(lambda: TypeAdapter(list[int]).validate_python(["x"]), name="parses").delay().get()
    assert [(x["type"], x["loc"], x["input"]) for x in raised.value.errors()] == [
        ("int_parsing", (0,), "x")
    ]


def test_an_exception_whose_class_the_caller_lacks_is_caught_by_its_base(kit):
    class Local(LookupError): ...

    @step
    def fails():
        raise Local("gone")

    with pytest.raises(LookupError, match="gone") as raised:
        fails.delay().get()
    assert type(raised.value).__name__ == "Local"


def test_an_exit_in_a_step_does_not_end_the_caller(kit):
    with pytest.raises(StepExited, match="SystemExit: 0"):
        step(lambda: sys.exit(0), name="main").delay().get()


def test_input_that_would_arrive_changed_is_refused_behind_a_sleep_too(kit):
    @step
    def untyped(value):
        return repr(value)

    @step
    def typed(value: datetime):
        return value == NOON

    with pytest.raises(InvalidValue, match=r"Bad input for .*untyped"):
        flow("later", sleep(1) | untyped.s()).delay(NOON)
    assert flow("typed-later", sleep(1) | typed.s()).delay(NOON).get() is True
