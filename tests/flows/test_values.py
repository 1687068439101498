"""Values between steps: validated, typed, and unchanged by the ledger."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pytest
from celery import group
from pydantic import BaseModel, Field, SecretStr

from duly import each, flow, limits, step
from duly.errors import DefinitionError


class Video(BaseModel):
    title: str = Field(alias="videoTitle")
    at: datetime


@dataclass
class Insight:
    score: float


@step
def same(value: Any) -> Any:
    return value


def giving(annotation):
    def producer(): ...

    producer.__annotations__ = {"return": annotation}
    return step(producer).s()


def taking(annotation):
    def consumer(value): ...

    consumer.__annotations__ = {"value": annotation}
    return step(consumer).s()


@pytest.mark.parametrize(
    "value",
    [
        [],
        {},
        [[], {}],
        None,
        "",
        -5,
        2**70,
        0.1234567890123456,
        "@x",
        "~",
        'é\0\n"\\/😀',
        "x" * 50_000,
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_json_comes_through_every_kind_of_node_exactly(kit, value):
    canvas = same.s() | group(same.s(), same.s()) | each(same.s()) | same.s()
    assert flow("exact", canvas).delay(value).get() == [value, value]


def test_a_step_gets_models_and_not_their_json(kit):
    @step
    def fetch() -> list[Video]:
        return [Video(videoTitle="a", at=datetime(2027, 1, 1, tzinfo=UTC))]

    @step
    def analyze(video: Video) -> tuple[float, bytes]:
        return math.inf if video.at.year == 2027 else 0, video.title.encode() + b"\xff"

    @step
    def check(pairs: list[tuple[float, bytes]]) -> bool:
        return pairs == [(math.inf, b"a\xff")]

    assert kit.run(flow("typed", fetch.s() | each(analyze.s()) | check.s())).output is True


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: object(), "cannot be stored as JSON"),
        (lambda: "\ud800", "cannot be stored as JSON"),
    ],
)
def test_an_output_that_cannot_be_stored_fails_its_step_with_the_reason(kit, function, message):
    assert message in kit.run(step(function, name="odd")).error


def test_an_output_that_breaks_its_annotation_fails_its_own_step(kit):
    @step
    def liar() -> int:
        return "many"

    assert "Bad output from" in kit.run(liar).error


def test_values_and_items_past_their_limits_are_refused_with_the_setting(kit, monkeypatch):
    monkeypatch.setitem(limits.EACH_ITEMS.__dict__, "value", 5)
    too_large = step(lambda: "x" * (16 * 2**20), name="large")
    assert "DULY_MAX_VALUE_BYTES" in kit.run(too_large).error
    assert "DULY_MAX_EACH_ITEMS" in kit.run(flow("many", same.s() | each(same.s())), [0] * 6).error


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (str, int),
        (int, str),
        (None, int),
        (list[str], list[int]),
        (list[Video], Video),
        (Video, Insight),
        (dict[str, str], dict[str, int]),
        (str | None, list[str]),
    ],
)
def test_annotations_that_cannot_fit_are_refused_naming_both_steps(given, wanted):
    with pytest.raises(DefinitionError, match=r"producer.*consumer"):
        flow("misfit", giving(given) | taking(wanted))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (int, float),
        (int | None, int),
        (Any, Video),
        (dict, Video),
        (Video, dict[str, Any]),
        (tuple[int, ...], list[int]),
        (set[int], list[float]),
        (datetime, str),
        (list, list[Insight]),
    ],
)
def test_annotations_that_may_fit_are_left_to_run_time(given, wanted):
    assert flow("fit", giving(given) | taking(wanted)).name == "fit"


def test_misfits_are_found_through_each_and_chords():
    with pytest.raises(DefinitionError, match="needs a list"):
        flow("a", giving(int) | each(taking(int)))
    with pytest.raises(DefinitionError, match=r"items of list\[str\].*consumer"):
        flow("b", giving(list[str]) | each(taking(int)))
    with pytest.raises(DefinitionError, match=r"list\[int\].*consumer"):
        flow("c", group(giving(int), giving(int)) | taking(int))


def test_a_secret_is_refused_because_it_would_arrive_as_asterisks():
    with pytest.raises(DefinitionError, match="secret"):
        flow("leak", giving(SecretStr) | taking(str))


def test_a_mistyped_option_gets_the_nearest_right_one():
    with pytest.raises(DefinitionError, match="Did you mean 'time_limit'"):
        step(time_limt=3)(lambda: None)


def test_a_canvas_past_the_depth_limit_is_refused():
    canvas = same.s()
    for _ in range(101):
        canvas = each(canvas)
    with pytest.raises(DefinitionError, match="DULY_MAX_CANVAS_DEPTH"):
        flow("deep", canvas)
