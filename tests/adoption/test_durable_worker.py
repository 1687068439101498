"""What a durable app's tasks can count on in their worker, as on stock Celery."""

import re

from adoption import projects
from adoption.projects import ask
from support import until

APP = """
    import contextvars, signal
    from celery import signals
    from celery.exceptions import SoftTimeLimitExceeded
    from celery.worker.request import Request

    app = Celery("proj", broker=os.environ["BROKER"], backend=os.environ["BROKER"])
    adopt(app, durable=True)
    client = contextvars.ContextVar("client", default=0)

    @signals.worker_ready.connect
    def warm_up(**_):
        time.sleep(0.5)
        mark("order", "ready")

    @signals.worker_process_init.connect
    def load_model(**_):
        mark("process")

    @app.task
    def set_up():
        mark("order", "task")
        os.environ["CALLS"] = os.environ.get("CALLS", "") + "x"
        client.set(client.get() + 1)
        os.system("echo from a subprocess")
        return os.environ["CALLS"], client.get()

    @app.task
    def take_alarm():
        signal.signal(signal.SIGALRM, signal.SIG_IGN)

    class Watching(Request):
        def on_timeout(self, soft, timeout):
            mark("timeout", f"{soft} {timeout}")
            super().on_timeout(soft, timeout)

    @app.task(Request=Watching)
    def tidy(name):
        try:
            mark(name)
            hold("never")
        except SoftTimeLimitExceeded:
            return "tidied"

    @app.task
    def crash():
        os._exit(3)
"""


def start(site, *flags):
    """Start a worker, for which two tasks are waiting already."""
    projects.write(projects.clear(site), APP)
    ask(site, "answer = (set_up.si() | set_up.si()).apply_async(task_id='second').id")
    return site.worker("-c1", "--heartbeat-interval=1", *flags, app="proj")


def test_a_task_finds_its_worker_as_in_celery(site):
    worker = start(site)
    assert len(site.marks("process")) == 1
    code = """
        def soon(name):
            while f"{name}\\t" not in open("marks").read():
                time.sleep(0.02)

        answer = [app.AsyncResult("second").get(60)]
        revoked = tidy.delay("revoked")
        soon("revoked")
        with app.connection() as connection:
            def on_beat(event):
                if event["processed"] == 3:
                    answer.append(event["active"])
                    receiver.should_stop = True
            receiver = app.events.Receiver(connection, {"worker-heartbeat": on_beat})
            receiver.capture(limit=10, timeout=60, wakeup=False)
        revoked.revoke(terminate=True, signal="SIGUSR1")
        answer.append(revoked.get(60))
        answer.append((take_alarm.si() | tidy.si("late").set(soft_time_limit=0.1))().get(60))
        answer += [x["total"] for x in app.control.inspect(limit=1, timeout=60).stats().values()]
        crash.apply_async(task_id="crashed")
    """
    totals = {"proj.set_up": 2, "proj.tidy": 2, "proj.take_alarm": 1}
    assert ask(site, code) == [["xx", 2], 1, "tidied", "tidied", totals]
    assert [detail for *_, detail in site.marks("order")] == ["ready", "task", "task"]
    assert [detail for *_, detail in site.marks("timeout")] == ["True 0.1"]
    until(lambda: "It was running proj.crash[crashed]" in worker.log.read_text())
    until(lambda: "Run crashed waits in `duly inbox`" in worker.log.read_text())
    log = worker.log.read_text()
    assert log.count("from a subprocess") == 2
    assert "Soft time limit (0.1s) exceeded for proj.tidy" in log
    assert re.search(r"Executor-\d+\] Task proj.set_up\[second\] succeeded", log)


def test_a_threads_tasks_share_its_context(site):
    start(site, "-P", "threads")
    assert ask(site, 'answer = app.AsyncResult("second").get(60)') == ["xx", 2]
