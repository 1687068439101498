"""From stock Celery to a durable app and back, on real workers, with work waiting at each change."""

from adoption import projects
from adoption.projects import ask
from support import until

APP = """
    app = Celery("proj", broker=os.environ["BROKER"], backend=os.environ["BROKER"])
    if os.environ["MODE"] != "stock":
        adopt(app, durable=os.environ["MODE"] == "durable")

    @app.task
    def note(name, waits_for=None):
        mark("began", name)
        if waits_for:
            hold(waits_for)
        mark("note", name)
        return name

    @app.task(time_limit=0.3)
    def overrun():
        time.sleep(60)
"""


def details(site, name="note"):
    return sorted(detail for _, _, detail in site.marks(name))


def stop(worker):
    worker.terminate()
    worker.wait(60)


def test_a_deploy_to_durable_and_back_loses_and_repeats_nothing(site):
    projects.write(projects.clear(site), APP)

    def start(mode):
        site.env["MODE"] = mode
        quick = "-c2", "--without-mingle", "--without-gossip", "-n", mode
        return site.spawn("celery", "-A", "proj", "worker", *quick)

    def send(mode, code):
        site.env["MODE"] = mode
        return ask(site, code)

    # The stock worker counts one part of a chord, and holds a message until its ETA.
    worker = start("stock")
    code = """
        note.apply_async(["eta"], countdown=3600, task_id="eta")
        parts = note.s("early"), note.s("running", "deployed") | note.si("late")
        answer = chord(parts, note.s()).delay().id
    """
    joined = send("stock", code)
    until(lambda: details(site, "began") == ["early", "running"])
    worker.terminate()
    site.release("deployed")
    worker.wait(60)

    worker = start("durable")
    code = f"""
        revoked = note.apply_async(["revoked"], countdown=3600)
        linked = note.apply_async(["queued"], link=note.si("link"))
        overran = overrun.apply_async(link_error=note.si("errback"))
        answer = [x.get(60) for x in (linked, app.AsyncResult({joined!r}))]
        revoked.revoke()
        answer += [type(x.get(60, propagate=False)).__name__ for x in (revoked, overran)], revoked.id
    """
    *results, revoked = send("stock", code)
    assert results == ["queued", ["early", "late"], ["TaskRevokedError", "TimeLimitExceeded"]]
    site.wait(revoked, "cancelled")
    assert site.show("eta").state == "waiting"
    until(lambda: {"link", "errback"} <= set(details(site)))
    stop(worker)

    code = 'answer = chord([note.s("a") | note.si("b")], note.s()).delay().id'
    joined = send("durable", code)
    assert "still durable" in site.duly("-A", "proj", "drain", status=2).stderr
    worker = start("adopted")
    site.duly("-A", "proj", "drain")
    stop(worker)
    code = f"""
        import json, redis
        queued = redis.from_url(os.environ["BROKER"]).lrange("celery", 0, -1)
        held = [json.loads(x)["headers"] for x in queued]
        answer = [app.AsyncResult({joined!r}).result, [[x["id"], bool(x["eta"])] for x in held]]
    """
    assert send("stock", code) == [["b"], [["eta", True]]]
    once = "early", "running", "late", "['early', 'late']", "queued", "link", "errback", "a", "b"
    assert details(site) == sorted([*once, "['b']"])
