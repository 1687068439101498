import re
import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from duly import flow, step
from duly.jobs import verify
from support.provider import Reply


def results(run):
    (found,) = [row.checks for row in run.steps if row.name == "duly.verify"]
    return [(check["name"], check["detail"] or check["passed"]) for check in found]


def test_an_agent_that_says_saved_and_has_saved_nothing_fails(home, provider):
    provider.script = [Reply("Saved")]
    home.job('verify = "test -s out/report.md"')
    home.write("beat/then.toml", 'then = { after = "job", command = "touch followed" }')
    run = home.run()
    assert run.state == "failed" and "test -s out/report.md: it exited with status 1" in run.error
    reached = [row.name for row in run.steps if row.attempts]
    assert reached == ["duly.prompt", "duly.verify"] and not (home.root / "followed").exists()


def test_a_declared_failure_fails_the_run_and_the_word_failed_does_not(home, provider):
    bad = "Looked at the feed.\r\n===DONE_ERR=== source unavailable\r\n"
    provider.script = [Reply(bad), Reply("Two builds failed; see ===DONE_ERR=== in the docs.")]
    home.job("verify = { fail_pattern = '^===DONE_ERR===' }")
    assert results(home.run())[0][1] == "the output says: ===DONE_ERR=== source unavailable"
    assert home.run().state == "succeeded"


def test_a_reply_that_ignored_its_prompt_is_asked_for_again(home, provider):
    provider.script = [Reply("What would you like me to do?"), Reply("## Top\nNews.")]
    home.job(
        """
        hydrate = "echo x >> hydrated; echo data"
        verify = "grep -q '^## Top'"
        on_failure = "retry"
        """
    )
    run = home.run()
    assert (run.state, run.output, len(provider.requests)) == ("succeeded", "## Top\nNews.", 2)
    assert "data" in provider.requests[1].prompt and (home.root / "hydrated").read_text() == "x\n"


def test_a_job_has_its_tries_in_all_whether_the_work_or_a_check_fails(home):
    home.jobs(
        """
        [job]
        command = "echo x >> tries; test $(wc -l < tries) != 2"
        verify = "false"
        on_failure = "retry"
        """
    )
    began, run = home.kit.now, home.run()
    assert run.state == "failed" and (home.root / "tries").read_text() == "x\n" * 3
    assert (run.ended_at - began).total_seconds() == 60 + 120
    assert any("3 tries" in alert for alert in home.alerts)


def test_a_run_that_waits_to_start_over_says_so_and_still_overlaps(home):
    home.jobs('[job]\ncommand = "echo x >> tries"\nverify = "test -e ok"\non_failure = "retry"')
    first = home.start()
    assert first.state == "waiting" and "try 2 of 3" in first.reason
    assert home.start().state == "skipped"
    assert home.kit.cancel(first).state == "cancelled"
    home.write("ok", "")
    assert home.kit.retry(first).state == "succeeded"
    assert (home.root / "tries").read_text() == "x\n" * 2


def test_a_retry_does_the_work_again_unless_it_is_from_verify(home):
    home.jobs('[job]\ncommand = "echo x >> tries; wc -l < tries"\nverify = "test -e ok"')
    run = home.kit.retry(home.run())
    home.write("ok", "")
    assert home.kit.retry(run, from_step="verify").output.strip() == "2"


def test_every_check_is_run_and_has_its_own_result(home, monkeypatch):
    def strict(output):
        assert len(output) > 99, "too short"

    async def late(output):
        return "news" in output

    rules = SimpleNamespace(strict=strict, late=late, search=lambda text: re.search("^#", text))
    monkeypatch.setitem(sys.modules, "rules", rules)
    home.write("sub/empty", "")
    home.jobs(
        """
        [job]
        command = "echo news | tee 2027.txt"
        cwd = "sub"
        verify = [
          "echo no title >&2; exit 3",
          { name = "has news", command = "grep -q news" },
          { python = "rules:strict" }, { python = "rules:late" }, { python = "rules:search" },
          { file = "{slot:%Y}.txt" }, { file = "empty" }, { file = "none", unique = true },
        ]
        """
    )
    run = home.run()
    assert run.error.startswith("CheckFailed: 5 of 9 checks failed.")
    assert results(run) == [
        ("echo no title >&2; exit 3", "it exited with status 3: no title"),
        ("has news", True),
        ("python rules:strict", results(run)[2][1]),
        ("python rules:late", True),
        ("python rules:search", "it returned None"),
        ("file {slot:%Y}.txt", True),
        ("file empty", "sub/empty is empty"),
        ("file none", "there is no file sub/none"),
        ("not an earlier output", True),
    ]
    assert results(run)[2][1].startswith("AssertionError: too short")


def test_a_file_left_by_an_earlier_run_does_not_pass(home, monkeypatch):
    home.write("out/report.md", "Yesterday's.")
    tomorrow = time.time() + 86_400
    home.kit.now = datetime.fromtimestamp(tomorrow, UTC)
    monkeypatch.setattr(verify, "time", SimpleNamespace(time=lambda: tomorrow))
    home.jobs('[job]\ncommand = "echo Saved"\nverify = { file = "out/report.md" }')
    assert "was last written before this run began" in home.run().error


def test_a_file_that_only_came_with_the_worktree_does_not_pass(home, clone):
    options = f'capsule = {{ repo = "{clone.path}" }}\nverify = {{ file = "page.md" }}'
    home.jobs(f'[a]\ncommand = "true"\n{options}\n[b]\ncommand = "date >> page.md"\n{options}')
    assert "page.md is as it was on main" in home.run("a").error
    assert home.run("b").state == "succeeded"


def test_an_output_counts_as_earlier_only_if_its_run_stands(home):
    home.jobs('[job]\ncommand = "cat news"\nverify = [{ unique = true }, "test ! -e veto"]')

    def says(text):
        home.write("news", text)
        return home.run()

    first = says("Cron is  old.")
    assert says("Queues are new.").state == "succeeded"
    assert f"run {first.id} gave the same output" in says("Cron is\nold.\n").error
    assert home.kit.retry(first, from_step="verify").state == "succeeded"
    assert [says("NO_REPLY").state for _ in range(2)] == ["succeeded"] * 2
    veto = home.write("veto", "")
    assert (vetoed := says("Locks are hard.")).state == "failed"
    veto.unlink()
    home.write("news", "Leases are short.")
    assert home.kit.retry(vetoed).state == "succeeded"
    assert says("Locks are hard.").state == "succeeded"


def test_a_flow_whose_output_fails_is_run_again_from_its_top(home):
    seen = []

    @step
    def fetch(topic: str) -> int:
        seen.append(topic)
        return len(seen)

    @step
    def shape(count: int) -> dict:
        return {"count": count}

    flow("feed", fetch.s() | shape.s())
    home.jobs(
        """
        [job]
        flow = "feed"
        input = { topic = "cron" }
        verify = { fail_pattern = '"count":1' }
        on_failure = "retry"
        """
    )
    assert (home.run().output, seen) == ({"count": 2}, ["cron", "cron"])


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ('{ files = "x" }', "Did you mean 'file'?"),
        ("{ fail_pattern = '(' }", "not a regular expression"),
        ("{ fail_pattern = 'ERR|' }", "every output would fail"),
        ('{ name = "x" }', "give it one of `command`"),
        ('""', "must not be empty"),
    ],
)
def test_a_faulty_check_is_refused_when_it_is_read(home, value, fault):
    home.jobs(f'[job]\ncommand = "date"\nverify = {value}')
    assert fault in home.problems[0]
