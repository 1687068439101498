"""The placeholders that show a backlog in a list's length, with no worker up."""

import pytest
import redis
from celery import Celery

from duly import adopt
from duly.celery.engine import Engine
from duly.ledger import queues


@pytest.fixture
def client(server):
    return redis.Redis.from_url(server.url)


@pytest.fixture
def send(monkeypatch, server, tmp_path):
    monkeypatch.setattr(Engine, "current", None)
    monkeypatch.setenv("DULY_REDIS_URL", server.url)
    monkeypatch.chdir(tmp_path)
    app = adopt(Celery(set_as_current=False), durable=True)

    def send(broker=server.url):
        app.conf.broker_url = broker
        return app.tasks["celery.accumulate"].apply_async(queue="emails").id

    return send


def test_placeholders_do_not_block_a_long_list(send, client):
    for _ in range(3):
        send()
    assert client.lpush("emails", *["real"] * 10_001) == 10_004
    send()
    assert (client.lindex("emails", -1), client.llen("emails")) == (b"real", 10_001)


def test_a_placeholder_that_a_worker_puts_back_late_is_removed(send, client):
    send()
    taken = client.rpop("emails")
    queues.purge(Engine.current.ledger.connection, ["emails"])
    client.lpush("emails", taken, "real")
    queues.purge(Engine.current.ledger.connection, ["emails"])
    assert client.lrange("emails", 0, -1) == [b"real"]


@pytest.mark.parametrize("is_redis", [True, False])
def test_lists_outside_the_brokers_database_are_left_alone(send, client, server, is_redis):
    client.rpush("emails", "mine")
    send(server.url.removesuffix("0") + "1" if is_redis else "memory://")
    assert (client.lrange("emails", 0, -1), client.llen("duly:placeholders:emails")) == (
        [b"mine"],
        1,
    )
