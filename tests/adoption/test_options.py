"""The options of signatures, tasks and routes: each is honoured, or refused at definition."""

from datetime import timedelta

import pytest
from celery import chain, group
from celery.exceptions import TaskRevokedError
from kombu import Queue

from duly import flow, sleep, step
from duly.errors import DefinitionError, UsageError


@pytest.fixture
def clock(kit, task):
    began = kit.now

    @task
    def clock(*args):
        return [*args, round((kit.now - began).total_seconds())]

    return clock


def test_a_countdown_runs_from_when_its_task_is_reached(clock):
    canvas = clock.s().set(countdown=60) | clock.s().set(countdown=30)
    assert flow("f", canvas).apply_async(countdown=5).get() == [[65], 95]


def test_an_eta_holds_its_task_back_and_a_past_one_does_not(kit, clock):
    hour = timedelta(hours=1)
    starts = [{"eta": kit.now + hour}, {"eta": kit.now - hour}, {"countdown": -5}]
    assert flow("f", group(clock.s().set(**x) for x in starts)).delay().get() == [[3600], [0], [0]]


def test_a_group_can_be_skewed(clock):
    assert flow("f", group(clock.s(), clock.s()).skew(10, step=5)).delay().get() == [[10], [15]]


@pytest.mark.parametrize("given", [int, lambda n: timedelta(seconds=n), "instant"])
def test_a_task_that_expires_before_it_starts_cancels_its_run(kit, clock, given):
    def run(seconds):
        expires = kit.now + timedelta(seconds=seconds) if given == "instant" else given(seconds)
        return flow("f", clock.s().set(countdown=60, expires=expires)).delay()

    assert run(90).get() == [60]
    with pytest.raises(TaskRevokedError, match="expired"):
        run(30).get()


def test_map_starmap_and_chunks_give_their_results_in_order(kit, task):
    @task
    def add(a, b=0):
        return a + b

    pairs = zip(range(5), range(5), strict=True)
    canvas = group(add.map(range(3)), add.starmap([(1, 2), (3, 4)]), add.chunks(pairs, 2))
    assert flow("f", canvas).delay().get() == [[0, 1, 2], [3, 7], [[0, 2], [4, 6], [8]]]


def test_an_immutable_chain_takes_no_arguments(clock):
    assert flow("f", (clock.s() | clock.s()).set(immutable=True)).delay("x").get() == [[0], 0]


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
def test_priority_zero_goes_first_and_the_default_is_five(kit, app, task):
    order = []
    app.conf.task_routes = {"routed": {"priority": 2}}

    def start(name, signature_options=(), **options):
        @task(name=name, **options)
        def note():
            order.append(name)

        flow(f"{name}-flow", note.s().set(**dict(signature_options))).delay()

    start("last", priority=6)
    start("beyond", {"priority": 200})
    start("plain")
    start("own", priority=4)
    start("routed")
    start("set", {"priority": 0}, priority=9)
    kit.settle()
    assert order == ["set", "routed", "own", "plain", "last", "beyond"]


@pytest.mark.filterwarnings("ignore::celery.exceptions.CDeprecationWarning")
def test_a_task_goes_to_the_queue_that_celery_would_send_it_to(kit, app, task):
    def by_attribute(name, args, kwargs, options, task=None, **_):
        return getattr(task, "desk", None)

    app.conf.task_queues = [Queue("celery"), Queue("keyed", routing_key="the.key")]
    app.conf.task_queues += [Queue("signed", routing_key="signed.key")]
    app.conf.task_routes = [{"mail.*": "mail", "key": {"routing_key": "the.key"}}, by_attribute]

    def where(name, **options):
        @task(name=name, bind=True, **options)
        def where(self):
            return self.request.delivery_info["routing_key"]

        return where.s()

    routed = {
        "celery": where("plain"),
        "mail": where("mail.send"),
        "own": where("mail.own", queue="own"),
        "set": where("mail.set", queue="own").set(queue=Queue("set")),
        "keyed": where("key"),
        "signed": where("signed").set(routing_key="signed.key"),
        "front": where("asked", desk="front"),
    }
    assert flow("f", group(*routed.values())).delay().get() == list(routed)


def test_a_rate_limit_spaces_the_calls_of_all_runs(kit, task):
    began = kit.now

    @task(rate_limit="60/h")
    def limited():
        return round((kit.now - began).total_seconds() / 60)

    work = flow("f", limited.s())
    assert [result.get() for result in [work.delay() for _ in range(3)]] == [0, 1, 2]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"task_id": "mine"}, "task_id='mine', which every run"),
        ({"serializer": "pickle"}, "values travel as JSON"),
        ({"expires": "soon"}, "expires"),
        ({"countdwn": 5}, "Did you mean 'countdown'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_when_the_flow_is_defined(
    clock, options, words
):
    with pytest.raises(DefinitionError, match=f"In 'f'.*{words}"):
        flow("f", clock.s() | group(clock.s(), clock.s().set(**options)))


def test_a_task_that_needs_pickle_and_a_late_sleep_are_refused_too(task, clock):
    @task(serializer="pickle")
    def pickled(): ...

    for canvas in (pickled.s(), chain(sleep(1)).set(countdown=5), clock.chunks([], 0)):
        with pytest.raises(DefinitionError):
            flow("f", canvas)


def test_options_that_only_concern_messages_are_accepted(clock):
    moot = {"serializer": "json", "compression": "zlib", "retry": False, "ignore_result": True}
    assert flow("f", clock.s().set(**moot)).apply_async(**moot).get() == [0]


def test_a_step_in_a_canvas_that_is_no_flow_is_refused(kit):
    @step
    def one(): ...

    with pytest.raises(UsageError, match=r"flow\(NAME, canvas\)"):
        (one.s() | one.si()).delay()


def test_apply_calls_a_step_on_the_spot_and_refuses_a_flow(kit):
    @step
    def double(n: int) -> int:
        return n * 2

    assert double.apply([2]).get() == 4
    with pytest.raises(UsageError, match="duly_kit"):
        flow("f", double.s()).apply([2]).get()
