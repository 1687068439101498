"""The faults that celery/patches.py works around, each shown on the unpatched library.

If an assertion on the stock library fails after an upgrade, delete its patch.
"""

import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import kombu
import pytest
import redis
from celery import Celery, Task, chord
from celery.bin.base import CLIContext
from celery.bin.purge import purge
from celery.bin.worker import worker
from celery.exceptions import Retry
from celery.worker.heartbeat import Heart
from click.testing import CliRunner
from kombu.transport import redis as stock

from duly.celery import patches

ENVELOPE = {
    "body": "[]",
    "content-type": "application/json",
    "content-encoding": "utf-8",
    "headers": {},
    "properties": {"delivery_tag": "1", "delivery_info": {"exchange": "", "routing_key": "q"}},
}


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def receive(server, client):
    """Give one raw message to a new consumer, and return its connection and what it was given."""
    connections = []

    def receive(text, *, patched):
        app = Celery(broker=server.url, set_as_current=False)
        if patched:
            patches.patch_redis_transport(app)
        connections.append(connection := app.connection_for_read())
        messages = []
        kombu.Consumer(connection, [kombu.Queue("q")], on_message=messages.append).consume()
        client.lpush("q", text)
        connection.drain_events(timeout=30)
        return connection, messages

    yield receive
    for connection in connections:
        connection.release()


def nothing(): ...


def stock_app():
    return Celery(broker="memory://", set_as_current=False)


def waiting(app, queue):
    with app.connection_for_write() as connection:
        return connection.default_channel.queue_purge(queue)


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


@pytest.mark.parametrize("method", ["restore_unacked", "ack"])
def test_kombu_uses_a_dropped_client_for_unacknowledged_messages(receive, method):
    def after_a_lost_connection(patched):
        connection, (message,) = receive(json.dumps(ENVELOPE), patched=patched)
        qos = message.channel.qos
        qos.restore_at_shutdown = False
        connection.collect()  # as Celery's consumer does
        message.channel._disconnect_pools()
        getattr(qos, method)(message.delivery_tag if method == "ack" else None)

    with pytest.raises(AttributeError, match="'NoneType' object has no attribute"):
        after_a_lost_connection(patched=False)
    after_a_lost_connection(patched=True)


@pytest.mark.parametrize("text", ["{not json", "[]", "{}", json.dumps(ENVELOPE | {"headers": 7})])
def test_kombu_raises_at_a_corrupt_message(receive, client, caplog, text):
    with pytest.raises((ValueError, TypeError, KeyError, AttributeError)):
        receive(text, patched=False)
    assert receive(text, patched=True)[1] == []
    assert "A corrupt message was dropped" in caplog.text
    assert not client.exists("q", "unacked")  # or it would come back for ever


def test_kombu_keeps_idle_connections_to_the_old_primary(client):
    def idle_connection_survives(kind):
        channel = object.__new__(kind)
        channel.connection = SimpleNamespace(cycle=None)
        channel._pool = pool = client.connection_pool
        pool.release(idle := pool.get_connection())
        channel._on_connection_disconnect(object())
        return idle._sock is not None

    assert idle_connection_survives(stock.SentinelChannel)
    assert not idle_connection_survives(patches.SentinelChannel)


def test_send_task_passes_over_the_tasks_own_apply_async():
    app, calls = stock_app(), []

    class Recorded(Task):
        def apply_async(self, *args, **options):
            calls.append(args)

    app.task(nothing, name="recorded", base=Recorded, shared=False, lazy=False)
    app.send_task("recorded", queue="by-name")
    assert (calls, waiting(app, "by-name")) == ([], 1)


def test_retry_publishes_a_message_by_itself():
    app = stock_app()
    task = app.task(nothing, name="again", shared=False, lazy=False)
    task.push_request(id="1", args=(), kwargs={}, called_directly=False, delivery_info={})
    with pytest.raises(Retry):
        task.retry(queue="retried")
    assert waiting(app, "retried") == 1


def test_an_app_keeps_the_amqp_that_it_has_made():
    app = stock_app()
    app.amqp_cls = own = type("Own", (type(app.amqp),), {})
    assert not isinstance(app.amqp, own)


def test_a_backend_gets_a_chord_without_its_tasks_and_before_they_are_sent():
    app, seen = stock_app(), []
    app.conf.update(result_backend="cache+memory://", task_default_queue="parts")
    task = app.task(nothing, name="part", shared=False, lazy=False)
    app.backend.apply_chord = lambda header, body, **_: seen.append((header, waiting(app, "parts")))
    chord([task.si(), task.si()], task.si(), app=app).delay()
    [((_, results), sent)] = seen
    assert ({type(x) for x in results}, sent) == ({app.AsyncResult}, 0)
    assert waiting(app, "parts") == 2


@pytest.mark.parametrize("setting", ["prefork", "solo"])
def test_the_worker_command_takes_prefork_for_no_choice_of_pool(setting):
    def parsed(*flags):
        app = stock_app()
        app.conf.worker_pool = setting
        with worker.make_context("worker", list(flags), obj=CLIContext(app, True, None)) as context:
            return context.params["pool"], patches.was_given_a_pool(context.params)

    pool, _ = parsed()
    assert [parsed(), parsed("-P", "prefork")] == [(pool, False), (pool, True)]


def test_kombu_ignores_the_transport_setting_for_a_unix_socket():
    app = Celery(broker="redis+socket:///unused.sock", set_as_current=False)
    app.conf.broker_transport = own = type("Own", (stock.Transport,), {})
    assert app.connection_for_read().get_transport_cls() is not own


def test_a_heartbeat_cannot_be_given_its_counts():
    assert list(inspect.signature(Heart).parameters) == ["timer", "eventer", "interval"]


def test_the_purge_command_passes_over_the_apps_control():
    app, calls = stock_app(), []
    app.conf.task_default_queue = "purged"
    app.control.purge = lambda *_, **__: calls.append(1)
    app.send_task("any")
    result = CliRunner().invoke(purge, ["-f"], obj=CLIContext(app, True, None))
    assert (result.exit_code, calls, waiting(app, "purged")) == (0, [], 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a parent death signal")
def test_billiard_loads_a_c_parser_to_set_the_parent_death_signal():
    pytest.importorskip("cffi")
    code = (
        "import sys; from celery import platforms; from duly.celery import patches; {}; "
        "platforms.set_pdeathsig('SIGKILL'); print('pycparser' in sys.modules)"
    )
    assert python(code.format("pass")) == "True"
    assert python(code.format("patches.patch_process_initializer()")) == "False"


def test_celery_sets_a_process_title_on_macos_too():
    code = (
        "import sys, types; from celery import platforms; from duly.celery import patches; "
        "platforms._setproctitle = types.SimpleNamespace(setproctitle=print); "
        "sys.platform = 'darwin'; {}; platforms.set_mp_process_title('celeryd')"
    )
    assert "celeryd" in python(code.format("pass"))
    assert python(code.format("patches.patch_process_initializer()")) == ""
