"""Real kills: of an adopted task, and of the Redis under a worker that holds a plain message."""

import os
import signal

import pytest

from adoption import projects
from adoption.projects import ask
from duly.config.workspace import Workspace
from duly.ledger import Connection
from duly.operations import inbox
from duly.server.private import PrivateServer
from support import kill_family, until

TASKS = """
    def work(name):
        mark(name)
        hold("gate")
        return name

    early = shared_task(name="early")(work)
    late = shared_task(name="late", acks_late=True)(work)
    flow("default", early.s("default"))
    flow("acks_late", late.s("acks_late"))
    flow("on-the-flow", early.s("on-the-flow"), rerun=True)
    flow("on-the-signature", early.s("on-the-signature").set(rerun=True))
"""
RERUN = ("acks_late", "on-the-flow", "on-the-signature")


@pytest.mark.parametrize("victim", ["its process", "the whole worker"])
def test_an_interrupted_task_runs_again_only_if_it_may_and_else_asks_a_person(site, victim):
    site.flows(TASKS)
    worker = site.worker("-c4")
    names = ("default", *RERUN)
    runs = ask(site, f"answer = {{x: app.send_task(x).id for x in {names}}}", "workers")
    pids = [until(lambda name=name: site.marks(name))[0][0] for name in names]
    if victim == "its process":
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    else:
        kill_family(worker)
        site.worker("-c1")
    site.release("gate")
    for name in RERUN:
        assert site.wait(runs[name]).output == name
        assert len(site.marks(name)) == 2

    (item,) = until(lambda: site.json("inbox"))
    assert (item["run"], len(site.marks("default"))) == (runs["default"], 1)
    inbox.decide(site, inbox.find(site.ledger, runs["default"]), approved=True, by="test")
    assert site.wait(runs["default"]).output == "default"


def _outlives(site, app, restart):
    worker = site.spawn("celery", "-A", app, "worker", "-c2", "-l", "INFO", "--without-mingle")
    ask(site, "answer = app.send_task('late', ['held']).id", app)
    until(lambda: site.marks("held"))
    restart()
    until(lambda: worker.log.read_text().count("Connected to") > 1 or worker.poll() is not None)
    site.release("gate")
    code = "answer = [x.get(40) for x in (app.send_task('early', ['plain']), app.send_task('default'))]"
    assert worker.poll() is None
    assert ask(site, code, app) == ["plain", "default"]


def test_a_workspaces_worker_that_holds_a_plain_message_outlives_its_private_server(private_site):
    private_site.flows(TASKS)
    connection = Connection(PrivateServer.of(Workspace(private_site.root)).url)

    def restart():  # the worker starts it again
        info = dict(
            x.split(b":", 1) for x in connection.call("INFO", "server").splitlines()[1:] if x
        )
        os.kill(int(info[b"process_id"]), signal.SIGKILL)

    _outlives(private_site, "workers", restart)


@pytest.mark.parametrize("adopted", [False, True])
def test_a_worker_that_holds_a_plain_message_outlives_a_restart_of_redis(site, adopted):
    if adopted:
        app = (
            '\n    app = adopt(Celery(broker=os.environ["BROKER"], backend=os.environ["BROKER"]))\n'
        )
        projects.write(projects.clear(site), app + TASKS)
    else:
        site.flows(TASKS)

    def restart():
        site.server.kill()
        site.server.start()

    _outlives(site, "proj" if adopted else "workers", restart)
