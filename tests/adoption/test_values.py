"""What adopted tasks are given, and what they may return."""

from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from celery import group
from celery.result import ResultSet
from pydantic import BaseModel

from duly import each, flow, step
from duly.errors import InvalidValue

WHEN = datetime(2027, 3, 1, 9, tzinfo=UTC)
RICH = [WHEN, date(2027, 3, 1), Decimal("1.10"), UUID(int=7), b"\xff", b"text", 2**70, {"a": []}]


class Order(BaseModel):
    due: datetime


@pytest.fixture
def same(task):
    @task
    def same(value):
        return value

    return same


def test_kombus_types_survive_every_way_through_a_flow(kit, task, same):
    @task(bind=True)
    def again(self, value):
        if not self.request.retries:
            raise self.retry(args=[[value]])
        return self.replace(same.s(value[0]))

    child = flow("child", same.s())
    ways = [same.s(), same.si(RICH), same.map(RICH), each(same.s()), again.s(), child.s()]
    assert flow("f", same.s() | group(ways)).delay(RICH).get() == [RICH] * len(ways)


def test_steps_and_tasks_pass_values_to_each_other_across_flows(kit, same):
    @step
    def year(when: datetime) -> int:
        return when.year

    of_steps, of_tasks = flow("steps", year.s()), flow("tasks", same.si(WHEN))
    for canvas in (same.si(WHEN) | year.s(), same.si(WHEN) | of_steps.s(), of_tasks.s() | year.s()):
        assert flow("f", canvas).delay().get() == 2027


def test_a_flow_with_adopted_tasks_still_takes_models(kit, task, same):
    @step
    def first(order: Order) -> int:
        return order.due.year

    @task(pydantic=True)
    def typed(order: Order) -> int:
        return order.due.month

    assert flow("f", group(first.s() | same.s(), typed.s())).delay(Order(due=WHEN)).get() == [
        2027,
        3,
    ]


def test_the_annotations_of_a_task_are_not_enforced(kit, task):
    @task
    def loose(n: int, other: "Unknown" = None) -> dict:  # noqa: F821
        return n

    assert flow("f", loose.s() | loose.s()).delay("5").get() == "5"


def test_a_call_with_the_wrong_arguments_is_refused_as_celery_refuses_it(kit, same):
    with pytest.raises(InvalidValue, match="too many positional"):
        flow("f", same.s()).delay(1, 2)


def test_a_result_that_kombu_cannot_write_fails_the_run(kit, task):
    @task
    def odd():
        return {1, 2}

    assert "cannot be stored as JSON" in kit.run(flow("f", odd.s())).error


def test_the_results_of_runs_can_be_joined_and_forgotten(kit, same):
    work = flow("f", same.s())
    results = ResultSet([work.delay(n) for n in range(3)])
    assert results.get() == results.join_native() == [0, 1, 2]
    results.forget()
