"""Adopted apps with no result backend, or another broker."""

import pytest

from adoption import projects
from adoption.projects import ask
from support import until

PROJECT = """
    from celery.result import AsyncResult

    app = adopt(Celery("proj", broker=os.environ["BROKER"]))
    if os.environ["BROKER"] == "filesystem://":
        folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], "mail")
        app.conf.broker_transport_options = folders | {"polling_interval": 0.05}

    @app.task(bind=True)
    def note(self, name):
        mark(name)
        return [name, self.request.timelimit]

    noting = flow("noting", note.s())
"""


@pytest.fixture
def site(site):
    projects.write(projects.clear(site), PROJECT)
    (site.root / "mail").mkdir()
    return site


def test_with_another_broker_flows_ask_for_a_redis_and_plain_tasks_work(site):
    site.env["BROKER"] = "filesystem://"
    worker = site.spawn("celery", "-A", "proj", "worker", "-P", "solo")
    site.celery("call", "proj.note", "--args", '["plain"]', app="proj")
    refusals = [
        site.celery("call", "noting", "--args", '["x"]', app="proj", status=2),
        site.duly("-A", "proj", "runs", status=2),
    ]
    assert all("Set DULY_REDIS_URL" in refusal.stderr for refusal in refusals)
    until(lambda: site.marks("plain"))
    assert "runs no flows until DULY_REDIS_URL" in worker.log.read_text()
    assert not (site.root / ".duly").exists()


def test_flows_need_neither_a_redis_broker_nor_a_result_backend(site):
    site.env |= {"BROKER": "filesystem://", "DULY_REDIS_URL": site.server.url}
    site.worker("-P", "solo", "--time-limit=77", app="proj")
    code = """
        note.delay("plain")
        answer = AsyncResult(noting.delay("flow").id).get(30)
    """
    assert ask(site, code) == ["flow", [77, None]]
    until(lambda: site.marks("plain"))


def test_history_is_read_from_the_broker_of_an_app_that_is_adopted_elsewhere(private_site, server):
    site = private_site
    site.write("workers/__init__.py", "from shop import app")
    site.write(
        "shop.py",
        f"""
        import celery, duly

        app = duly.adopt(celery.Celery("shop", broker={server.url!r}))
        duly.flow("order", duly.step(lambda: 1, name="one").s())
        """,
    )
    run = site.call("order")
    assert site.json("show", run)["state"] == "queued"
    assert not (site.root / ".duly/data").exists()
