"""A command that fails inside a pipe fails its line. One that is cut off or finds nothing does not."""

import json
import sys

import pytest

ENDLESS = f"{sys.executable} -ISc 'while True: print(1)'"  # it ends with a BrokenPipeError


def run(office, line, key="command", more=""):
    work = "" if key == "command" else 'command = "echo worked"'
    office.write("beat/jobs.toml", f"[job]\n{key} = {json.dumps(line)}\n{work}\n{more}")
    return office.run("job")


@pytest.mark.parametrize(
    "line",
    [
        "(exit 22) | cat",
        "(exit 22)|cat|sort",
        "exec 2>/dev/null; (exit 22) | cat",
        "(exit 22) | head -1",
        "echo a | (exit 22) | head -1 && echo next",
        "(exit 22) | grep a | sort",
        "(exit 22) | head -1 && echo fine || echo handled",
        "(exit 22) | cat >/dev/null && touch next",
        "x=$( (exit 22) | cat) && touch next",
        "(exit 22) | head -1 && touch next",
        "(exit 22) | grep a | sort && touch next",
        "cd . && (exit 22) |\n  cat",
    ],
)
def test_a_failure_inside_a_pipe_fails_the_command(office, line):
    assert "status 22" in run(office, line).error
    assert not (office.root / "next").exists()


@pytest.mark.parametrize(
    ("line", "status"),
    [("false | cat | head -1 && touch next", 1), ("echo missing | xargs grep a | sort", 123)],
)
def test_a_status_that_could_be_harmless_is_a_failure_when_it_is_not(office, line, status):
    assert f"status {status}" in run(office, line).error
    assert not (office.root / "next").exists()


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("yes | head -1", "y\n"),
        ("echo -n user:pw | base64", "dXNlcjpwdw==\n"),
        ("yes | cat | head -1 && echo next", "y\nnext\n"),
        ("if yes | grep -q y; then echo found; fi", "found\n"),
        ("yes | (read a; echo $a)", "y\n"),
        (f"{ENDLESS} | head -1", "1\n"),
        (f"{ENDLESS} | head -1 | cat && echo next", "1\nnext\n"),
        (f"{ENDLESS} | cat | head -1 && echo next", "1\nnext\n"),
        ("echo /dev/null | xargs -n 1 grep b | sort && echo next", "next\n"),
        ("echo a | grep b | wc -l | tr -d ' '", "0\n"),
        ("exec 2>&1; IFS=,; echo a | grep b | sort; echo end", "end\n"),
        ("echo a | timeout 5 grep b | sort", ""),
        ("nice -n 5 grep b /dev/null | sort && echo next", "next\n"),
        ("false | cat || echo handled", "handled\n"),
        ("false | grep -q a && echo found || echo handled", "handled\n"),
        ("echo 'a|b' | cat; false | true; echo $? $0", "a|b\n1 /bin/sh\n"),
    ],
)
def test_a_pipe_that_does_what_was_meant_succeeds(office, line, output):
    found = run(office, line)
    assert (found.state, found.output) == ("succeeded", output)


@pytest.mark.parametrize(
    ("key", "line", "state"),
    [
        ("hydrate", "false | cat", "failed"),
        ("hydrate", "echo a | grep b | sort", "skipped"),
        ("when", "(exit 22) | grep -q a", "failed"),
        ("when", "false | grep -q a", "failed"),
        ("when", "echo a | grep b | grep -q c", "skipped"),
        ("when", "yes | grep -q y", "succeeded"),
    ],
)
def test_a_gate_tells_a_broken_pipe_from_no_work(office, key, line, state):
    assert run(office, line, key).state == state


@pytest.mark.parametrize("more", ["pipefail = false", 'imported = { format = "crontab" }'])
def test_an_imported_line_keeps_the_meaning_that_cron_gave_it(office, more):
    assert run(office, "false | cat", more=more).state == "succeeded"
