"""`celery call` and `celery result` on an adopted app."""

import pytest

from adoption import projects


@pytest.fixture
def site(site):
    app = 'app = adopt(Celery("proj", broker=os.environ["BROKER"], include=["later"]))'
    projects.write(projects.clear(site), app)
    site.write(
        "later.py",
        """
        from duly import flow, step

        @step
        def count(word: str) -> int:
            return word

        flow("counting", count.s())
        """,
    )
    return site


def test_call_imports_the_task_modules_and_so_finds_a_flow(site):
    run = site.celery("call", "counting", "--args", '["a"]', app="proj").stdout.strip()
    assert site.json("-A", "proj", "show", run)["state"] == "queued"
    refused = site.celery("call", "counting", "--args", "[5]", app="proj", status=2)
    assert refused.stderr.startswith("Error: Bad input for later.count")


def test_result_exits_with_1_for_a_failed_run_whatever_its_error(site):
    run = site.celery("call", "counting", "--args", '["a"]', app="proj").stdout.strip()
    site.worker(app="proj")
    failed = site.celery("result", run, app="proj", status=1)
    assert failed.stderr.startswith("Error: Bad output from later.count")


def test_the_option_that_hooks_in_is_not_shown(site):
    assert "--duly" not in site.celery("call", "--help", app="proj").stdout
