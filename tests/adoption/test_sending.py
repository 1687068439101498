"""Headers, stamps, request fields, and the app's hooks into sending a task."""

import pytest
from celery import Task, chord, current_task, group, signals
from celery.exceptions import Reject

from duly import each, flow, sleep, step
from duly.errors import UsageError


@pytest.fixture
def connect():
    """Connect to a signal for the length of the test."""
    connected = []

    def connect(signal):
        return lambda receiver: connected.append((signal, signal.connect(receiver)))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture
def header(task):
    @task(bind=True)
    def header(self, seen=(), name="region"):
        return [*seen, self.request.get(name)]

    return header


@pytest.fixture
def context(connect):
    """What tracing does: publishing puts it in a header, and a task has it while it runs."""
    context = {}

    @connect(signals.before_task_publish)
    def pass_on(headers, **_):
        headers["region"] = context.get("region")

    @connect(signals.task_prerun)
    def take_up(task, **_):
        context["region"] = task.request.get("region")

    @connect(signals.task_postrun)
    def put_down(**_):
        context.clear()

    return context


def test_a_signatures_headers_are_its_own_and_a_calls_reach_every_task(kit, header):
    tour = flow("f", header.s() | header.s().set(headers={"region": "own"}) | header.s())
    assert tour.delay().get() == [None, "own", None]
    assert tour.apply_async(headers={"region": "all"}).get() == ["all", "own", "all"]


@pytest.mark.parametrize("hooked", [False, True])
def test_stamps_reach_every_task(kit, header, request, hooked):
    if hooked:
        request.getfixturevalue("context")
    canvas = header.s(name="stamps") | header.s(name="stamps")
    canvas.stamp(batch="march")
    assert flow("f", canvas).delay().get() == [{"batch": "march"}] * 2


def test_a_request_names_its_parent_group_and_chain(kit, task):
    seen = []

    @task(bind=True)
    def note(self, *_):
        seen.append(self.request)

    run = kit.run(flow("f", note.s() | group(note.s(), note.s()) | note.s(7)))
    first, one, two, body = seen
    assert [x.parent_id for x in seen] == [None, first.id, first.id, two.id]
    assert [x.group_index for x in seen] == [None, 0, 1, None]
    assert one.group == two.group is not None
    assert (first.chain[0]["task"], first.chain[0]["args"], body.chain) == (note.name, (7,), None)
    assert {(x.root_id, x.correlation_id == x.id) for x in seen} == {(run.id, True)}


@pytest.mark.parametrize(
    ("cleared", "expected", "state"),
    [
        ([], ["link", "next"], "succeeded"),
        (["chain"], ["link"], "skipped"),
        (["callbacks"], ["next"], "succeeded"),
        (["chain", "callbacks"], [], "skipped"),
    ],
)
def test_a_task_can_clear_its_chain_and_its_callbacks(kit, task, cleared, expected, state):
    heard = []

    @task(bind=True)
    def screen(self):
        for name in cleared:
            setattr(self.request, name, None)

    @task
    def note(word):
        heard.append(word)

    run = kit.run(flow("f", screen.s().set(link=note.si("link")) | note.si("next")))
    assert (heard, run.state) == (expected, state)


def test_any_other_edit_of_the_chain_is_refused(kit, task, header):
    @task(bind=True)
    def skip_one(self):
        self.request.chain.pop()

    with pytest.raises(UsageError, match=r"self\.replace"):
        flow("f", skip_one.s() | header.si() | header.s()).delay().get()


def test_a_rejected_task_is_requeued_without_using_a_retry(kit, task):
    @task(bind=True, acks_late=True)
    def shy(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject("not now", requeue=True)
        return self.request.retries

    assert flow("f", shy.s()).delay().get() == 0


def test_each_task_is_sent_once_in_the_context_of_the_one_before(
    kit, task, header, context, connect
):
    sent = []

    @connect(signals.after_task_publish)
    def note(headers, **_):
        sent.append((headers["id"], current_task.name if current_task else None))

    @task
    def move(seen):
        context["region"] = "moved"
        return seen

    @task(bind=True)
    def swap(self, seen):
        return self.replace(group(header.si(), header.si()))

    context["region"] = "caller"
    both = group(header.s() | move.s(), header.s() | move.s())
    run = kit.run(flow("f", header.s() | both | header.s()))
    assert run.output == [["caller"] * 2] * 2 + ["moved"]
    senders = [None, *[header.name] * 4, move.name]
    assert ([by for _, by in sent], len(dict(sent))) == (senders, 6)

    context["region"] = "caller"
    run = kit.run(flow("g", move.s([]) | swap.s() | header.s()))
    assert run.output == [["moved"], ["moved"], "moved"]


def test_the_callers_context_outlasts_steps_waits_and_child_flows(kit, header, context):
    @step(bind=True)
    def own(self) -> list:
        return [self.request.get("region")]

    inner = flow("inner", header.s())
    canvas = own.s() | header.s() | sleep(60) | header.s() | inner.s()
    context["region"] = "caller"
    run = kit.run(flow("f", canvas))
    assert run.output == ["caller"] * 4
    assert {row.attempts for row in run.steps if row.name == header.name} == {1}


def test_a_base_class_changes_the_arguments_and_options_of_every_call(kit, task):
    began = kit.now

    class ForTenant(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            options = {"countdown": 60, "queue": "acme", "time_limit": 9} | options
            return super().apply_async(args, {**kwargs, "tenant": "acme" * 600}, **options)

    @task(base=ForTenant, bind=True)
    def visit(self, seen, tenant=None):
        minutes = round((kit.now - began).total_seconds() / 60)
        queue = self.request.delivery_info["routing_key"]
        return [*seen, f"{tenant[:4]} {queue} {self.request.timelimit[0]:g} {minutes}"]

    canvas = visit.s() | chord([visit.s().set(countdown=120)], visit.s()) | sleep(0) | visit.s()
    (inner, *rest) = flow("f", canvas).delay([]).get()
    assert [*inner, *rest] == [f"acme acme 9 {minutes}" for minutes in (1, 3, 4, 5)]


def test_the_members_of_a_very_large_group_are_all_sent(kit, header, context, monkeypatch):
    monkeypatch.setattr("duly.celery.sending._MOST", 2)
    context["region"] = "caller"
    work = flow("f", group(header.s() for _ in range(40)) | header.si())
    run = kit.run(work)
    assert {tuple(row.output) for row in run.steps if row.name == header.name} == {("caller",)}


def test_a_retried_run_sends_a_task_anew_only_if_its_input_has_changed(kit, task):
    sent, numbers = [], iter([1, 2])

    class Noting(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            sent.append(args[0])
            return super().apply_async([args[0] * 10], kwargs, **options)

    @task
    def draw():
        return next(numbers)

    @task(base=Noting)
    def check(number):
        assert number == 20
        return number

    run = kit.run(flow("f", draw.s() | check.s()))
    assert (kit.retry(run).state, sent) == ("failed", [1])
    assert (kit.retry(run, from_step=draw).output, sent) == (20, [1, 2])


def test_a_base_class_can_drop_a_duplicate(kit, task, header):
    locks, charged = {}, []

    class Once(Task):
        def apply_async(self, args=None, kwargs=None, task_id=None, **options):
            if locks.setdefault(str(args), task_id) != task_id:
                return self.AsyncResult(locks[str(args)])
            return super().apply_async(args, kwargs, task_id, **options)

    @task(base=Once)
    def charge(order):
        charged.append(order)

    later, first = flow("later", header.s() | charge.s()), flow("first", charge.s())
    assert [kit.run(later).state for _ in range(2)] == ["succeeded", "skipped"]
    assert first.delay(7).id == first.delay(7).id
    kit.settle()
    assert charged == [[None], 7]


def test_a_task_that_cannot_be_sent_fails_and_not_its_sender(kit, task, header):
    class Refusing(Task):
        def apply_async(self, *args, **options):
            raise LookupError("queued already")

    @task(base=Refusing)
    def never(*args): ...

    run = kit.run(flow("f", header.s() | never.s()))
    assert [row.state for row in run.steps] == ["succeeded", "failed"]
    with pytest.raises(LookupError):
        flow("g", never.s()).delay()


def test_a_retry_is_sent_with_its_own_options(kit, task):
    @task(bind=True)
    def again(self):
        if not self.request.retries:
            raise self.retry(queue="slow", headers={"region": "new"})
        return [self.request.delivery_info["routing_key"], self.request.get("region")]

    assert flow("f", again.s()).delay().get() == ["slow", "new"]


def test_sending_an_item_uses_none_of_its_rate(kit, task, context):
    began = kit.now

    @task(rate_limit="1/m")
    def limited(_):
        return round((kit.now - began).total_seconds() / 60)

    assert sorted(flow("f", each(limited.s())).delay([1, 2, 3]).get()) == [0, 1, 2]


def test_a_tasks_own_state_shows_under_the_runs_id(kit, app, task):
    @task(bind=True)
    def export(self):
        self.update_state(state="PROGRESS", meta={"percent": 40})
        polled = app.AsyncResult(self.request.root_id)
        return [polled.state, polled.info]

    result = flow("f", export.s()).delay()
    assert (result.get(), result.state) == (["PROGRESS", {"percent": 40}], "SUCCESS")


def test_a_database_backend_gets_each_tasks_result_and_the_runs(app, kit, header):
    app.conf.result_backend = "cache+memory://"
    run = kit.run(flow("f", header.s() | header.s()))
    stored = [app.backend._get_task_meta_for(x)["result"] for x in (f"{run.id}:0", run.id)]
    assert stored == [[None], [None, None]]
    assert (run.steps[-1].name, run.steps[-1].state) == ("duly.reply", "succeeded")


def test_eager_mode_runs_a_flow_of_tasks_in_the_caller(app, header):
    @step
    def count(seen: list) -> int:
        return len(seen)

    app.conf.task_always_eager = True  # the app's broker is no Redis, so it has no ledger
    inner = flow("inner", header.s())
    result = flow("f", header.s() | inner.s() | count.s()).delay([])
    assert (result.state, result.result) == ("SUCCESS", 2)
    with pytest.raises(UsageError, match="duly_kit"):
        flow("g", header.s() | sleep(5)).delay()
