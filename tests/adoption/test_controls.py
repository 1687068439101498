"""Celery's controls reach steps, from its command line and from Flower."""

import json
import urllib.request
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import redis

from adoption import projects
from duly import flow, step
from duly.celery import control
from duly.ledger import queues
from support import alive, free_port, until

PROJECT = """
    app = adopt(Celery("proj", broker=os.environ["BROKER"], backend=os.environ["BROKER"]))

    @app.task(acks_late=True)
    def held(name):
        mark(name)
        hold(name)
        mark(f"{name} ended")
        return f"after {name}"

    @app.task
    def note(name):
        mark(name)

    pair = flow("pair", held.s() | note.s())
    noting = flow("noting", note.s())
    extra = flow("extra", note.s().set(queue="extra"))
    later = flow("later", note.s().set(countdown=3600))
"""
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def site(site):
    projects.write(projects.clear(site), PROJECT)
    return site


def test_flower_controls_steps(site, stranger):
    site.env["FLOWER_UNAUTHENTICATED_API"], port = "true", free_port()
    site.spawn("celery", "-A", "proj", "flower", "--address=127.0.0.1", f"--port={port}")
    site.worker("-c", 1, app="proj")
    name = "w1@test"

    def api(path, **form):
        data = urlencode(form).encode() if form else None
        return json.load(_direct.open(f"http://127.0.0.1:{port}/api/{path}", data))

    def inspected():
        with suppress(OSError):
            return api(f"workers?refresh=1&workername={name}")[name]

    def start(flow, mark):
        run = stranger.send_task(flow, [mark]).id
        until(lambda: site.ledger.runs.find(run))
        return run

    until(inspected)
    runs = [start("pair", "gentle")]
    until(lambda: site.marks("gentle"))
    api(f"worker/pool/grow/{name}", n=1)
    runs.append(start("pair", "harsh"))
    [(pid, _, _)] = until(lambda: site.marks("harsh"))
    stranger.control.revoke(runs[0], reply=True, limit=1, timeout=30)  # through the worker
    api(f"task/revoke/{runs[1]}:0", terminate="true")  # as Flower lists the step
    site.wait(runs[1], "cancelled")
    assert not alive(pid)
    site.release("gentle")
    site.wait(runs[0], "cancelled")
    assert site.marks("gentle ended") and not site.marks("after gentle")

    api(f"worker/queue/add-consumer/{name}", queue="extra")
    site.wait(start("extra", "served"))
    api(f"worker/queue/cancel-consumer/{name}", queue="extra")
    unserved = start("extra", "unserved")

    api("task/rate-limit/proj.note", workername=name, ratelimit="1/h")
    site.wait(start("noting", "first"))
    limited = start("noting", "second")
    until(lambda: site.show(limited).state == "waiting")
    api("task/rate-limit/proj.note", workername=name, ratelimit="0")
    site.wait(limited)
    assert site.show(unserved).state == "queued"

    api(f"worker/pool/shrink/{name}", n=1)
    until(lambda: len(inspected()["stats"]["pool"]["processes"]) == 1)


def test_the_command_line_lists_and_purges_steps_and_the_list_shows_them(site, stranger):
    broker = redis.Redis.from_url(site.server.url)
    code = "answer = [x.id for x in (pair.delay('busy'), later.delay(''), extra.delay(''))]"
    busy, later, extra = projects.ask(site, code + "\nfor _ in range(5): noting.delay('purged')")
    assert (broker.llen("celery"), broker.llen("extra")) == (6, 1)

    site.worker("-c", 1, app="proj")
    until(lambda: site.marks("busy") and broker.llen("celery") == 5)
    inspect = stranger.control.inspect(limit=1, timeout=30)
    [reserved], [[scheduled]] = inspect.reserved().values(), inspect.scheduled().values()
    assert [x["name"] for x in reserved] == ["proj.note"] * 5
    assert scheduled["request"]["root_id"] == later

    # A message gets past the placeholders, which stay.
    message = stranger.send_task("noting", ["purged"]).id
    until(lambda: site.ledger.runs.find(message) or message in str(inspect.reserved()))
    until(lambda: broker.llen("celery") == 5)

    assert "Purged 5 messages" in site.celery("purge", "-f", app="proj").stdout
    assert not broker.llen("celery")
    assert [site.show(x).state for x in (busy, later, extra)] == ["running", "waiting", "queued"]


def test_a_worker_without_duly_is_not_kept_busy_by_placeholders(site, stranger):
    broker = redis.Redis.from_url(site.server.url)
    site.write("old.py", f"from celery import Celery\napp = Celery(broker={site.server.url!r})")
    projects.ask(site, "answer = [extra.delay('').id for _ in range(40)]")
    old = site.spawn("celery", "-A", "old", "worker", "-Q", "extra", "--without-mingle", "-c", 1)
    until(lambda: not broker.llen("extra"))
    projects.ask(site, "answer = extra.delay('').id")
    assert not broker.llen("extra") and old.poll() is None
    assert "ERROR" not in old.log.read_text()


def test_purge_reaches_every_page_of_every_kind_of_wait(kit):
    task = step(lambda: None, name="work")
    plain, waits = flow("plain", task.s()), flow("waits", task.s(), concurrency=1)
    elsewhere = flow("elsewhere", task.s().set(queue="other")).delay().id
    runs = [plain.apply_async(countdown=number % 2 * 60).id for number in range(250)]
    runs += [waits.delay().id for _ in range(120)]
    assert queues.purge(kit.ledger.connection, ["celery"]) == len(runs)
    assert {kit.ledger.runs.get(run)["state"] for run in runs} == {"cancelled"}
    assert [x.run for x in queues.ready(kit.ledger.connection, ["celery", "other"])] == [elsewhere]


def test_terminate_stops_what_a_plain_revoke_has_left_running_in_child_runs(kit):
    seen = []

    @step
    def work():
        for terminate in (False, True):
            control.revoke(kit.ledger, [result.id], terminate)
            seen.append(len(kit.ledger.connection.call("SMEMBERS", "duly:cancelling")))

    result = flow("outer", flow("inner", work.s()).s()).delay()
    kit.settle()
    assert seen == [0, 1] and result.state == "REVOKED"
