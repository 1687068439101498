"""What a job keeps between runs with no Python: `seen`, and `$DULY_STATE`."""

import json

import pytest

from duly import current_run, flow, step
from duly.jobs import samples, seen

JOB = '[job]\nhydrate = "cat feed"\ncommand = "test ! -e broken && cat"\nharmless = true\n'


def run_on(office, feed):
    office.write("feed", feed if isinstance(feed, str) else json.dumps(feed))
    return office.run("job")


def ids(*numbers):
    return [{"id": number} for number in numbers]


def test_an_item_counts_as_seen_only_once_a_run_has_succeeded_with_it(office):
    office.publish(JOB + 'seen = "id"')
    assert json.loads(run_on(office, ids(1, 2, 2)).output) == ids(1, 2)
    assert run_on(office, ids("2", 1)).reason == "it has seen every item before"
    office.write("broken", "")
    assert run_on(office, ids(1, 3, 4)).state == "failed"
    (office.root / "broken").unlink()
    assert json.loads(office.kit.show(samples.start(office, "job", None, 1)).output) == ids(3)
    assert json.loads(office.run("job").output) == ids(3, 4)


@pytest.mark.parametrize(
    ("field", "first", "second", "new"),
    [
        ('"a.b"', '[{"a":{"b":1}}]', '\ufeff[{"a":{"b":1}}]\n[{"a": {"b":2}, "p":1.10}]', None),
        ('"a.b"', '{"a":{"b":1}}', '{"a":{"b":1}}\r\n{"a": {"b":2}, "p":1.10}\r\n', None),
        ("true", "[a] x\r\n", "[a] x\n\n[b] y", "[b] y\n"),
        ("true", "[2027-01-01] x\n", "[2027-01-01] x\n[2027-01-02] y", "[2027-01-02] y\n"),
        ("true", '["a", [1]]', '[[1], "b", "a"]', '["b"]\n'),
    ],
)
def test_new_items_pass_exactly_as_they_were_printed(office, field, first, second, new):
    office.publish(JOB + f"seen = {field}")
    run_on(office, first)
    assert run_on(office, second).output == (new or '[{"a": {"b":2}, "p":1.10}]\n')


@pytest.mark.parametrize(
    ("feed", "problem"),
    [
        ('{"items": []}', "item 1 has no such id. It has: items"),
        ('[{"id": 1}, {"id": null}]', "item 2 has no such id"),
        ('[{"id": 1},', "stops before its closing bracket"),
        ("<html>", "is not one"),
    ],
)
def test_data_that_is_no_list_of_ids_fails_the_run(office, feed, problem):
    office.publish(JOB + 'seen = "id"')
    assert problem in str(run_on(office, feed).error)


def test_the_oldest_ids_are_forgotten_but_none_that_is_still_listed(office):
    office.publish(JOB + 'seen = "id"')
    run_on(office, ids(*range(seen.MAX_IDS)))
    run_on(office, ids(0, -1))
    assert json.loads(run_on(office, ids(-1, 0, 1, 2)).output) == ids(1)
    assert "keeps 20,000 ids" in str(run_on(office, ids(*range(seen.MAX_IDS + 1))).error)


def test_named_sources_are_steps_or_shell_lines_and_each_list_has_its_own_ids(office):
    step(lambda: ids(1), name="listed")
    office.publish("""
        [job]
        hydrate = { a = "listed", b = "cat feed", note = "echo $WORD", here = "pwd" }
        env.WORD = "hello"
        seen = "id"
        command = "cat"
    """)
    rest = {"note": "hello\n", "here": f"{office.root}\n"}
    assert json.loads(run_on(office, ids(1)).output) == {"a": ids(1), "b": ids(1), **rest}
    assert json.loads(run_on(office, ids(1, 2)).output) == {"a": [], "b": ids(2), **rest}
    assert office.run("job").state == "skipped"
    assert "said that there is no work" in run_on(office, 'x\n{"wakeAgent": false}\n').reason
    (office.root / "feed").unlink()
    assert "`hydrate.b` command exited" in str(office.run("job").error)


def test_shell_lines_share_the_state_and_it_is_saved_only_on_success(office):
    office.publish("""
        [job]
        hydrate = 'n=$(cat "$DULY_STATE/n" 2>/dev/null); echo $((n + 1)) | tee "$DULY_STATE/n"'
        command = 'cat "$DULY_STATE/n"; sh ./more'
    """)
    outcomes = []
    for more in ("", "exit 1", 'rm "$DULY_STATE/n"', ""):
        office.write("more", more)
        outcomes.append(office.run("job").output)
    assert outcomes == ["1\n", None, "2\n", "1\n"]
    for more, problem in {
        'head -c 200000 /dev/zero | tr "\\0" x > "$DULY_STATE/big"': "64 KiB",
        'ln -s "$PWD/more" "$DULY_STATE/link"': "must be a plain file",
        'printf "\\377" > "$DULY_STATE/bytes"': "not UTF-8",
    }.items():
        office.write("more", more)
        assert problem in str(office.run("job").error)


def test_a_steps_values_keep_their_type_and_a_secret_stays_out_of_the_ledger(office, monkeypatch):
    @step
    def look(_):
        state = current_run().state
        state.setdefault("count", 1)
        return state["count"]

    flow("look", look.s())
    monkeypatch.setenv("FEED_TOKEN", "tok-9f8e7d6c5b4a")
    office.write(
        "more",
        """cd "$DULY_STATE"; if [ -e count ]; then test "$(cat url)" = "x?$FEED_TOKEN" && echo 7 > count
        else echo "x?$FEED_TOKEN" > url; fi && echo go""",
    )
    office.publish('[job]\nhydrate = "sh more"\nflow = "look"')
    assert [office.run("job").output for _ in range(2)] == [1, 7]
    assert b"9f8e7d" not in b"".join(office.ledger.connection.call("HVALS", "duly:state:job"))
