"""`self.retry`, `autoretry_for` and `self.replace` in adopted tasks."""

from contextlib import suppress
from datetime import timedelta

import pytest
from celery import chord, group
from celery.exceptions import Ignore, MaxRetriesExceededError, Reject, Retry

from duly import flow, step


def test_a_bound_task_sees_its_request(kit, task):
    @task(bind=True)
    def look(self, a, b):
        request = self.request
        return [
            request.root_id,
            request.task,
            request.args,
            request.kwargs,
            request.called_directly,
        ]

    result = flow("f", look.s(b=2)).delay(1)
    assert result.get() == [result.id, look.name, [1], {"b": 2}, False]


def test_a_retry_keeps_the_id_and_takes_new_arguments(kit, task):
    seen = []

    @task(bind=True)
    def count(self, n, own, unit="s"):
        seen.append((self.request.id, self.request.retries, n, own, unit))
        if n == 2:
            raise self.retry(args=[1, "new"])
        if unit == "s":
            raise self.retry(kwargs={"unit": "m"})
        return n

    assert flow("f", count.s("own")).delay(2).get() == 1
    assert [x[1:] for x in seen] == [(0, 2, "own", "s"), (1, 1, "new", "s"), (2, 1, "new", "m")]
    assert len({x[0] for x in seen}) == 1


def test_a_retry_carries_an_argument_that_was_changed_in_place(kit, task):
    @task(bind=True)
    def drain(self, items):
        last = items.pop()
        if items:
            raise self.retry(args=[items])
        return last

    assert flow("f", drain.s()).delay([1, 2, 3]).get() == 1


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        (lambda now: {}, 180),
        (lambda now: {"countdown": 0}, 0),
        (lambda now: {"countdown": 7200}, 7200),
        (lambda now: {"eta": now + timedelta(days=1)}, 86400),
        (lambda now: {"eta": (now + timedelta(days=1)).replace(tzinfo=None)}, 86400),
        (lambda now: {"eta": (now + timedelta(days=1)).isoformat()}, 86400),
    ],
)
def test_a_retry_waits_in_the_ledger_for_as_long_as_it_says(kit, task, options, seconds):
    began = kit.now

    @task(bind=True)
    def later(self):
        if not self.request.retries:
            raise self.retry(**options(kit.now))
        return (kit.now - began).total_seconds()

    assert round(flow("f", later.s()).delay().get()) == seconds


@pytest.mark.parametrize(
    ("options", "error", "calls"),
    [
        ({}, MaxRetriesExceededError, 3),
        ({"max_retries": 4}, MaxRetriesExceededError, 5),
        ({"exc": KeyError("why")}, KeyError, 3),
    ],
)
def test_retries_run_out_as_in_celery(kit, task, options, error, calls):
    seen = []

    @task(bind=True, max_retries=2)
    def never(self):
        seen.append(self.request.retries)
        raise self.retry(**options)

    with pytest.raises(error):
        flow("f", never.s()).delay().get()
    assert seen == list(range(calls))


def test_autoretry_for_backs_off_and_leaves_other_errors_alone(kit, task):
    began, times = kit.now, []

    @task(autoretry_for=(OSError,), retry_backoff=10, retry_jitter=False, max_retries=9)
    def flaky():
        times.append(round((kit.now - began).total_seconds()))
        raise OSError if len(times) < 4 else KeyError

    with pytest.raises(KeyError):
        flow("f", flaky.s()).delay().get()
    assert times == [0, 10, 30, 70]


@pytest.mark.parametrize("as_step", [False, True])
def test_a_retry_that_is_not_raised_still_happens(kit, task, as_step):
    @(step if as_step else task)(bind=True)
    def quiet(self):
        if self.request.retries == 0:
            self.retry(throw=False)
        if self.request.retries == 1:
            with suppress(Retry):
                self.retry()
        return self.request.retries

    assert flow("f", quiet.s()).delay().get() == 2


def test_the_retry_of_a_task_that_was_called_as_a_function_fails_its_caller(kit, task):
    @task(bind=True)
    def inner(self):
        raise self.retry()

    @task
    def outer():
        inner()

    assert kit.run(flow("f", outer.s())).state == "failed"


def test_a_retry_with_arguments_that_cannot_be_stored_fails_the_run(kit, task):
    @task(bind=True)
    def odd(self, value=None):
        raise self.retry(args=[object()])

    assert "cannot be stored as JSON" in kit.run(flow("f", odd.s())).error


def test_a_task_that_requeues_itself_runs_again(kit, task):
    calls = []

    @task(acks_late=True)
    def shy():
        calls.append(1)
        if len(calls) < 3:
            raise Reject("not now", requeue=True)
        return len(calls)

    assert flow("f", shy.s()).delay().get() == 3


def test_ignore_ends_the_run_as_skipped(kit, task):
    @task
    def no():
        raise Ignore

    assert kit.run(flow("f", no.s() | no.si())).state == "skipped"


def test_a_replaced_task_hands_its_place_to_the_canvas(kit, task):
    @task
    def total(numbers):
        return sum(numbers)

    @task(bind=True)
    def fibonacci(self, n):
        if n < 2:
            return n
        return self.replace(chord([fibonacci.s(n - 1), fibonacci.s(n - 2)], total.s()))

    assert flow("f", group(fibonacci.s(7), fibonacci.s(1)) | total.s()).delay().get() == 14


def test_a_signature_or_a_result_that_a_task_returns_is_data(kit, app, task):
    @task
    def plan():
        return plan.s()

    @task
    def sent():
        return app.AsyncResult("other")

    signature, result = flow("f", group(plan.s(), sent.s())).delay().get()
    assert signature["task"] == plan.name
    assert result == [["other", None], None]
