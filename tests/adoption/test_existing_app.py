"""`adopt(app)` on an app that has a broker, a result backend, plain tasks and a schedule."""

import threading

import pytest
from celery import Celery

from adoption import projects
from adoption.projects import ask
from support import alive, until

PROJECT = """
    from celery.result import AsyncResult

    app = adopt(Celery("proj"))
    app.conf.update(  # after adopt(), as Django's settings come
        broker_url=os.environ["BROKER"],
        result_backend=os.environ["BROKER"].removesuffix("0") + "1",
        beat_schedule={
            "plain": {"task": "proj.tick", "schedule": 1, "args": ["by beat_schedule"]},
            "flow": {"task": "ticking", "schedule": 1, "args": ["a flow by beat_schedule"]},
        },
    )

    @app.task
    def add(a, b):
        return a + b

    @shared_task
    def total(numbers):
        return sum(numbers)

    @app.task
    def tick(name):
        mark(name)

    @app.task
    def stuck(name):
        mark(name)
        hold(name)

    @app.task(bind=True)
    def shaky(self):
        if not self.request.retries:
            raise self.retry(exc=OSError("again"), countdown=0)
        raise KeyError("why")

    @app.task(time_limit=0.5)
    def hard():
        hold("never")

    @app.task(soft_time_limit=0.2)
    def soft():
        try:
            hold("never")
        except SoftTimeLimitExceeded:
            return "warned"

    @app.task(bind=True)
    def limits(self):
        return self.request.timelimit

    canvas = group(add.s(1), add.s(2)) | total.s()
    sums = flow("sums", canvas)
    flow("ticking", tick.s())
    flow("often", tick.s("by every"), every=1)
    flow("nightly", tick.s("by cron"), cron="0 3 * * *", tz="UTC")
    flow("stuck", stuck.s())
    flow("shaky", add.s(1, 2) | shaky.si())
    flow("hard", hard.s())
    flow("soft", soft.s())
    flow("limits", group(limits.s(), limits.s().set(time_limit=9, soft_time_limit=8)))
"""


@pytest.fixture(scope="module")
def site(shared_site):
    projects.write(projects.clear(shared_site), PROJECT)
    shared_site.worker("-c1", "-E", app="proj")
    return shared_site


@pytest.fixture
def stranger(site):
    """A sender that has never heard of duly, or of the project's code."""
    with Celery(broker=site.server.url, set_as_current=False) as app:
        yield app


def test_plain_tasks_and_canvases_work_as_before_and_leave_no_runs(site):
    before = len(site.runs())
    code = """
        results = [add.delay(1, 2), canvas.delay(10), group(add.s(1, 1), add.s(2, 2)).delay()]
        answer = [result.get(30) for result in results] + [type(app.backend).__name__]
    """
    assert ask(site, code) == [3, 23, [2, 4], "RedisBackend"]
    assert len(site.runs()) == before


def test_celery_call_and_result_serve_flows_and_plain_tasks_alike(site):
    def call(name, args):
        sent = site.celery("call", name, "--args", args, app="proj").stdout.strip()
        return sent, site.celery("result", sent, app="proj").stdout.strip()

    run, output = call("sums", "[10]")
    assert (output, call("proj.add", "[1, 2]")[1]) == ("23", "3")
    assert site.json("-A", "proj", "show", run)["output"] == 23
    assert run in [each["id"] for each in site.json("-A", "proj", "runs", "sums")]
    refused = site.celery("call", "sums", "--args", "[1, 2, 3]", app="proj", status=2)
    assert "Bad input for proj.add" in refused.stderr


def test_a_strangers_message_becomes_one_run_of_the_same_id(site, stranger):
    for _ in range(2):
        stranger.send_task("sums", [10], task_id="from-outside")
    until(lambda: site.ledger.runs.find("from-outside"))
    assert site.wait("from-outside").output == 23


def test_a_bare_id_gives_the_result_even_while_its_message_is_on_the_way(site):
    code = """
        stranger = Celery(broker=os.environ["BROKER"], set_as_current=False)
        sent = [stranger.send_task("sums", args, countdown=0.5).id for args in ([10], [1, 2, 3])]
        good, bad = [AsyncResult(each).get(30, propagate=False) for each in sent]
        answer = [good, type(bad).__name__, AsyncResult(sent[0]).state, AsyncResult("nobody").state]
    """
    assert ask(site, code) == [23, "InvalidValue", "SUCCESS", "PENDING"]


def test_a_plain_chain_may_end_in_a_flow(site):
    assert ask(site, "answer = (add.s(4, 6) | sums.s()).delay().get(30)") == 23


def test_revoke_cancels_a_run_and_still_drops_a_plain_message(site):
    run = site.celery("call", "stuck", "--args", '["revoked"]', app="proj").stdout.strip()
    ((pid, _, _),) = until(lambda: site.marks("revoked"))
    code = f"""
        results = [AsyncResult({run!r}), tick.apply_async(["dropped"], countdown=2)]
        for result in results:
            result.revoke()
        answer = [type(result.get(30, propagate=False)).__name__ for result in results]
    """
    assert ask(site, code) == ["TaskRevokedError"] * 2
    site.wait(run, "cancelled")
    until(lambda: not alive(pid))
    assert not site.marks("dropped")


def test_a_task_keeps_its_own_time_limits_and_gets_none_from_duly(site):
    code = """
        runs = [app.send_task(name) for name in ("hard", "soft", "limits")]
        hard, *rest = [run.get(30, propagate=False) for run in runs]
        answer = [type(hard).__name__, *rest]
    """
    assert ask(site, code) == ["TimeLimitExceeded", "warned", [[None, None], [9, 8]]]


def test_events_tell_of_each_step_under_its_own_name(site, stranger):
    state, listening = stranger.events.State(), threading.Event()
    kinds = []

    def on_event(event):
        listening.set()  # by a heartbeat
        state.event(event)
        task = state.tasks.get(event.get("uuid"))
        if task and task.root_id == "watched":
            kinds.append((task.name, event["type"].removeprefix("task-")))
            receiver.should_stop = event["type"] == "task-failed"

    with stranger.connection_for_read() as connection:
        receiver = stranger.events.Receiver(connection, handlers={"*": on_event})
        thread = threading.Thread(target=receiver.capture, daemon=True)
        thread.start()
        assert listening.wait(30)
        ask(site, "answer = app.send_task('shaky', task_id='watched').id")
        thread.join(30)
    ends = [("proj.add", "succeeded"), ("proj.shaky", "retried"), ("proj.shaky", "failed")]
    assert kinds == [(name, kind) for name, end in ends for kind in ("received", "started", end)]


def test_a_flows_schedule_fires_beside_the_apps_own_with_no_private_server(site):
    up = site.spawn("duly", "-A", "proj", "up")
    for name in ("by beat_schedule", "a flow by beat_schedule", "by every"):
        until(lambda name=name: site.marks(name))
    until(lambda: "ready: workers 1, scheduled jobs 2" in up.log.read_text())
    up.terminate()
    assert up.wait(30) == 0
    assert site.runs("often")[0].slot
    assert not (site.root / ".duly/data").exists()
