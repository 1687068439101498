"""The examples that open the manual's pages for Celery users."""

import re
from pathlib import Path

import pytest

from adoption import projects

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "call"),
    [("celery.md", "report.delay()"), ("durable-apps.md", "add_up.delay([3, 7])")],
)
def test_the_example_makes_a_run(site, page, call):
    example = re.search(r"```python\n(.*?)```", (DOCS / page).read_text(), re.S)[1]
    example = example.replace("redis://localhost:6379/0", site.server.url)
    projects.write(projects.clear(site), example)
    code = f"""
        from duly.testing.kit import Kit

        @app.task(name="sum")
        def add_up(numbers):
            return sum(numbers)

        with Kit(url=os.environ["BROKER"]) as kit:
            run = {call}.id
            kit.settle()
            answer = kit.ledger.values.read(run, kit.ledger.runs.get(run)["output"])
    """
    assert projects.ask(site, code) == 10
