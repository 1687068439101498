"""A run's tags are checked, shown, and passed on to every run that it starts."""

import pytest

from duly import flow, step
from duly.cli.drawing import draw
from duly.errors import InvalidValue


def test_tags_reach_children_and_the_runs_that_a_step_starts(kit, capsys):
    @step
    def leaf() -> None: ...

    @step
    def start() -> str:
        return leaf.apply_async(tags={"part": "mail", "plan": "free"}).id

    parent = flow("parent", flow("child", start.s()).s())
    tags = {"plan": "pro", "customer": "c-12 é"}
    run = kit.show(parent.apply_async(tags=tags).id)

    assert run.tags == kit.show(run.steps[0].child).tags == tags
    assert kit.show(run.output).tags == {"customer": "c-12 é", "part": "mail", "plan": "free"}
    assert kit.run(parent).tags == {}
    draw(run, [])
    assert "customer=c-12 é, plan=pro" in capsys.readouterr().out


def test_a_jobs_tags_reach_its_followers(office):
    office.publish("""
        [first]
        command = "echo a"
        tags = { team = "ops", stage = "1" }
        [second]
        after = "first"
        command = "cat"
        tags = { stage = "2" }
    """)
    first = office.run("first")
    assert first.tags == {"stage": "1", "team": "ops"}
    assert office.kit.show(f"second@{first.id}").tags == {"stage": "2", "team": "ops"}


def test_bad_tags_are_named_and_start_nothing(kit):
    @step
    def grow(depth: int) -> None:
        grow.apply_async([depth + 1], tags={f"t{depth}-{n}": "x" for n in range(20)})

    for tags, words in [
        (["a"], "give names and values"),
        ({"a=b": "c"}, "'a=b' cannot be a tag's name"),
        ({"order": 7}, "order is 7. Give it a string"),
        ({"note": "x" * 201}, "1 to 200 characters"),
        ({"note": "a\nb"}, "note has a line break"),
        ({f"t{n}": "x" for n in range(21)}, "the limit is 20"),
    ]:
        with pytest.raises(InvalidValue, match=words):
            grow.apply_async([0], tags=tags)
    assert not kit.ledger.connection.call("EXISTS", "duly:created")

    kit.run(grow, 0)
    assert kit.ledger.connection.call("ZCARD", "duly:created") == 3
    assert kit.ledger.history.ended_since("failed", 0) == 1
