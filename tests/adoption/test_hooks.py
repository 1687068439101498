"""Custom task classes and Celery's signals see an adopted task as they see a plain one."""

import pytest
from celery import Task, current_task, signals

from duly import flow, step

HOOKS = ("before_start", "on_success", "on_retry", "on_failure", "after_return")
SIGNALS = ("task_prerun", "task_success", "task_retry", "task_failure", "task_postrun")


@pytest.fixture
def heard():
    heard = []

    def hear(signal, sender, state=None, **_):
        heard.append(f"{signal.name} {state}" if state else signal.name)

    for name in SIGNALS:
        getattr(signals, name).connect(hear)
    yield heard
    for name in SIGNALS:
        getattr(signals, name).disconnect(hear)


@pytest.fixture
def base(heard):
    def hook(name):
        return lambda self, *args: heard.append(name)

    return type("Hooked", (Task,), {name: hook(name) for name in HOOKS})


@pytest.mark.parametrize("ending", ["returns", "fails"])
def test_hooks_and_signals_come_in_celerys_own_order(kit, task, base, heard, ending):
    @task(bind=True, base=base)
    def work(self):
        if not self.request.retries:
            raise self.retry()
        return {"returns": 1}[ending]

    work.apply()
    celerys, heard[:] = heard[:], []
    kit.run(flow("f", work.s()))
    assert heard == celerys
    assert len(heard) == 11


def test_a_replaced_task_is_not_said_to_have_succeeded(kit, task, base, heard):
    @step
    def other(): ...

    @task(bind=True, base=base)
    def swap(self):
        return self.replace(other.s())

    kit.run(flow("f", swap.s()))
    assert heard[:3] == ["task_prerun", "before_start", "task_postrun IGNORED"]
    assert heard[3:] == ["task_prerun", "task_success", "task_postrun SUCCESS"]


def test_a_hook_that_fails_spoils_neither_the_result_nor_the_cleaning_up(kit, task, heard):
    class Clumsy(Task):
        def on_success(self, *args):
            raise OSError

    @task(base=Clumsy)
    def work():
        return 1

    assert flow("f", work.s()).delay().get() == 1
    assert heard[-1] == "task_postrun SUCCESS"


def test_a_base_class_may_wrap_the_call_and_keep_state(kit, task):
    class InContext(Task):
        calls = 0

        def __call__(self, *args, **kwargs):
            self.calls += 1
            return ["wrapped", self.run(*args, **kwargs)]

    @task(base=InContext)
    def work():
        return [current_task.name, work.calls]

    assert flow("f", work.si() | work.si()).delay().get() == ["wrapped", [work.name, 2]]


def test_a_task_that_is_a_class_is_adopted_too(kit, app):
    class Double(Task):
        name = "double"

        def run(self, n):
            return [n * 2, self.request.task]

    assert flow("f", app.register_task(Double()).s()).delay(2).get() == [4, "double"]
