"""A Django project, laid out as Celery's own guide has it, before and after it adopts duly."""

import difflib
import textwrap

import pytest

from adoption import projects
from adoption.projects import ask

BEFORE = {
    "proj/__init__.py": """
        from .celery import app as celery_app
    """,
    "proj/settings.py": """
        import os

        INSTALLED_APPS = ["shop"]
        DATABASES = {
            "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "CONN_MAX_AGE": None}
        }
        CELERY_BROKER_URL = os.environ["BROKER"]
    """,
    "proj/celery.py": """
        import os

        from celery import Celery

        os.environ.setdefault("DJANGO_SETTINGS_MODULE", "proj.settings")
        app = Celery("proj")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        app.autodiscover_tasks()
    """,
    "shop/__init__.py": "",
    "shop/models.py": """
        from django.db import models

        class Order(models.Model):
            state = models.TextField(default="new")
    """,
    "shop/tasks.py": """
        from celery import shared_task

        from shop.models import Order

        @shared_task
        def advance(order_id, state):
            order = Order.objects.get(id=order_id)
            order.state += f", {state}"
            order.save()
            return order_id

        fulfil = advance.s("paid") | advance.s("shipped")
    """,
}

ADOPTION = {
    "proj/celery.py": {
        "from celery import Celery": "from celery import Celery\nfrom duly import adopt",
        'Celery("proj")': 'adopt(Celery("proj"))',
    },
    "shop/tasks.py": {
        "import shared_task": "import shared_task\nfrom duly import flow",
        'advance.s("paid") | advance.s("shipped")': (
            'flow("fulfil", advance.s("paid") | advance.s("shipped"))'
        ),
    },
}

# Each finds out whether the connection that the one before it used is still open.
PROBES = """
    from asgiref.sync import sync_to_async
    from celery import shared_task
    from django.db import connection
    from duly import flow, step

    from shop.models import Order

    used = []

    def probe(found):
        still_open = sum(each.connection is not None for each in used)
        Order.objects.count()
        used.append(connection.cursor().db)
        return [*found, [len(used), still_open]]

    @step
    async def in_async_step(found):
        await Order.objects.acount()
        return await sync_to_async(probe)(found)

    in_task, in_step = shared_task(probe), step(probe, name="in_step")
    sync = flow("sync", in_task.s() | in_step.s() | in_task.s())
    asynchronous = flow("async", in_async_step.s() | in_async_step.s())
"""

SHELL = """
    import django

    django.setup()
    from django.db import connection, transaction
    from shop.models import Order
    from shop.probes import asynchronous, sync
    from shop.tasks import advance, fulfil
"""


def before(name):
    return textwrap.dedent(BEFORE[name])


def after(name):
    text = before(name)
    for old, new in ADOPTION.get(name, {}).items():
        text = text.replace(old, new)
    return text


@pytest.fixture(scope="module")
def site(shared_site):
    site = projects.clear(shared_site)
    for name in BEFORE:
        site.write(name, after(name))
    site.write("shop/probes.py", PROBES)
    site.write("shell.py", f"    import proj\n{SHELL}")
    ask(site, "with connection.schema_editor() as db: answer = db.create_model(Order)", "shell")
    site.worker("-c1", "--include", "shop.probes", app="proj")
    return site


def test_adopting_changes_under_five_lines(site):
    lines = [
        line
        for name in BEFORE
        for line in difflib.ndiff(
            before(name).splitlines(), (site.root / name).read_text().splitlines()
        )
    ]
    written, removed = (sum(line.startswith(sign) for line in lines) for sign in "+-")
    assert 0 < removed <= written < 5


def test_a_run_starts_when_its_transaction_commits_and_never_if_it_rolls_back(site):
    code = """
        import os, redis

        before = redis.from_url(os.environ["BROKER"]).keys("duly:run:*")
        with transaction.atomic():
            fulfil.apply_async_on_commit([Order.objects.create().id], task_id="rolled-back")
            fulfil.delay_on_commit(Order.objects.create().id)
            transaction.set_rollback(True)
        with transaction.atomic():
            answer = Order.objects.create().id
            fulfil.delay_on_commit(answer)
            assert redis.from_url(os.environ["BROKER"]).keys("duly:run:*") == before
    """
    order = ask(site, code, "shell")
    (run,) = site.runs("fulfil")
    assert site.wait(run.id).output == order
    states = "answer = [order.state for order in Order.objects.all()]"
    assert ask(site, states, "shell") == ["new, paid, shipped"]


def test_database_connections_are_closed_between_steps_sync_or_async(site):
    code = "answer = [sync.delay([]).get(30), asynchronous.delay([]).get(30)]"
    assert ask(site, code, "shell") == [[[1, 0], [2, 0], [3, 0]], [[1, 0], [2, 0]]]
