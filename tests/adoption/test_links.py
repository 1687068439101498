"""`link` and `link_error`."""

import pytest
from celery import chord, group

from duly import flow, step


@pytest.fixture
def heard():
    return []


@pytest.fixture
def note(task, heard):
    @task
    def note(value, tag=""):
        heard.append((value, tag) if tag else value)
        return value

    return note


@pytest.fixture
def fail(task):
    @task
    def fail(*args, **kwargs):
        raise KeyError("why")

    return fail


def test_callbacks_get_the_result_and_do_not_change_it(kit, note, fail, heard):
    first = note.s().set(link=[note.s("a"), fail.s(), note.si("b")])
    assert flow("f", first | note.s("next")).delay(1).get() == 1
    assert sorted(heard, key=str) == sorted([1, (1, "a"), "b", (1, "next")], key=str)


def test_a_callback_with_an_errback_fails_the_run_so_that_the_errback_is_called(
    kit, note, fail, heard
):
    callback = fail.s().on_error(note.si("heard"))
    assert kit.run(flow("f", note.s().set(link=callback)), 1).state == "failed"
    assert heard == [1, "heard"]


@pytest.mark.parametrize("as_step", [False, True])
def test_an_errback_of_three_arguments_hears_which_task_failed_and_why(
    kit, task, note, fail, heard, as_step
):
    @(step if as_step else task)
    def errback(request, exc, traceback, tag):
        heard.append((request.id, request.task, request.args, request.kwargs, exc, traceback, tag))

    canvas = (note.s() | fail.s(2, k=3)).on_error(errback.s("tag"))
    run = kit.run(flow("f", canvas), 1)
    *request, error, traceback, tag = heard[-1]
    assert request == [run.id, fail.name, [1, 2], {"k": 3}]
    assert (repr(error), tag, run.state) == ("KeyError('why')", "tag", "failed")
    assert 'raise KeyError("why")' in traceback


def test_an_errback_of_one_argument_gets_an_id_that_leads_to_the_error(kit, app, task, fail, heard):
    @task
    def errback(task_id):
        heard.append(repr(app.AsyncResult(task_id).result))

    @task(bind=True)
    def bound(self, task_id, a=None, b=None):
        errback(task_id)

    kit.run(flow("f", fail.s().set(link_error=[errback.s(), bound.s()])))
    assert heard == ["KeyError('why')"] * 2


def test_an_errback_may_retry(kit, task, fail, heard):
    @task(autoretry_for=(OSError,))
    def errback(request, exc, traceback):
        heard.append(type(exc))
        if len(heard) == 1:
            raise OSError

    kit.run(flow("f", fail.s().on_error(errback.s())))
    assert heard == [KeyError] * 2


def test_every_task_of_an_errback_that_is_a_group_is_called(kit, note, fail, heard):
    run = kit.run(flow("f", fail.s().on_error(group(note.s(), note.si("fixed")))))
    assert sorted(heard) == sorted([run.id, "fixed"])


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize(
    "shape",
    [
        lambda ok, bad, back: (ok | bad | bad).on_error(back),
        lambda ok, bad, back: group(bad, ok, ok.clone()).on_error(back),
        lambda ok, bad, back: chord([bad, bad], ok.on_error(back)),
        lambda ok, bad, back: chord([bad, bad], ok).on_error(back),
        lambda ok, bad, back: chord([bad], group(ok, ok.clone()).on_error(back)),
        lambda ok, bad, back: (ok | group(bad, bad) | ok).on_error(back),
    ],
)
def test_an_errback_is_called_once(kit, note, fail, heard, shape):
    run = kit.run(flow("f", shape(note.si("ok"), fail.si(), note.si("errback"))))
    assert (run.state, heard.count("errback")) == ("failed", 1)


def test_an_errback_hears_of_the_canvas_that_replaced_its_task(kit, task, fail, heard):
    @task(bind=True)
    def swap(self):
        return self.replace(fail.s(1))

    @task
    def errback(request, exc, traceback):
        heard.append((request.task, request.args))

    kit.run(flow("f", swap.s().on_error(errback.s())))
    assert heard == [(fail.name, [1])]


def test_an_errback_hears_only_of_its_own_task(kit, note, fail, heard):
    kit.run(flow("f", note.s().on_error(note.si("errback")) | fail.s()), 1)
    assert heard == [1]
