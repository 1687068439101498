from functools import partial

import pytest
from celery import Celery

from duly import adopt
from duly.celery.engine import Engine
from duly.testing.kit import Kit
from support import Server, Site


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    """A site for a whole module, whose tests then share its workers."""
    folder = tmp_path_factory.mktemp("adoption")
    server = Server(folder / "redis")
    site = Site(folder / "site", server)
    yield site
    site.close()
    server.kill()


@pytest.fixture
def stranger(site):
    """A sender without duly, which reads results from the same Redis."""
    with Celery(broker=site.server.url, backend=site.server.url, set_as_current=False) as app:
        yield app


@pytest.fixture
def app(monkeypatch):
    """An adopted app of the test's own."""
    monkeypatch.setattr(Engine, "current", None)
    return adopt(Celery(set_as_current=False, broker="memory://"))


@pytest.fixture
def task(app):
    """`@app.task`, for tasks that no later app inherits."""
    return partial(app.task, shared=False)


@pytest.fixture
def kit(app, server):
    with Kit(url=server.url) as kit:
        yield kit
