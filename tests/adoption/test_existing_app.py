"""`adopt(app)` on an app that has a broker, a result backend, plain tasks and a schedule."""

import threading

import pytest
from celery import Celery

from adoption import projects
from adoption.projects import ask
from support import alive, until

LINKS = ("link", "link_error")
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

    @step(name="broken")
    def broken():
        raise LookupError("no rate")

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
    shared_site.worker_log = shared_site.worker("-c1", "-E", app="proj").log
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


def test_a_strangers_get_and_links_hear_how_the_run_has_ended(site, stranger):
    stranger.conf.result_backend = site.server.url.removesuffix("0") + "1"

    def send(name, *args, tag):
        links = {x: stranger.signature("proj.tick", [f"{tag} {x}"], immutable=True) for x in LINKS}
        return stranger.send_task(name, args, **links)

    good, bad = send("sums", 10, tag="ok"), send("shaky", tag="bad")
    assert (good.get(30), repr(bad.get(30, propagate=False))) == (23, "KeyError('why')")
    held = send("stuck", "x", tag="cut")  # last, since it takes the worker's one slot
    until(lambda: site.marks("x"))
    site.ledger.runs.cancel(held.id, "enough")
    assert type(held.get(30, propagate=False)).__name__ == "TaskRevokedError"
    until(lambda: site.marks("ok link") and site.marks("bad link_error"))
    assert not any(map(site.marks, ["ok link_error", "bad link", "cut link", "cut link_error"]))


def test_a_flow_may_be_any_part_of_a_plain_canvas(site):
    code = """
        both = group(sums.s(10), add.s(1, 1))
        canvases = [add.s(4, 6) | sums.s(), sums.s(10) | add.s(1), both, both.clone() | total.s()]
        answer = [each.delay().get(30) for each in canvases]
    """
    assert ask(site, code) == [23, 24, [23, 2], 25]


def test_the_failure_of_a_task_or_a_step_is_in_the_workers_log(site):
    ask(
        site,
        "answer = [app.send_task(x).get(30, propagate=False) and 0 for x in ('shaky', 'broken')]",
    )
    for line in ('raise KeyError("why")', 'raise LookupError("no rate")'):
        until(lambda line=line: line in site.worker_log.read_text())


def test_revoke_cancels_a_run_and_still_drops_a_plain_message(site):
    run = site.celery("call", "stuck", "--args", '["revoked"]', app="proj").stdout.strip()
    ((pid, _, _),) = until(lambda: site.marks("revoked"))
    code = f"""
        results = [AsyncResult({run!r}), tick.apply_async(["dropped"], countdown=2)]
        for result in results:
            result.revoke(terminate=True)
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
