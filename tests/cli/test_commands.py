"""The commands that people type, `celery`'s among them."""

import json
import re

from support import until

FLOWS = """
@step
def split(text: str) -> list[str]:
    print("splitting", text)
    return text.split()

@step
def measure(word: str) -> int:
    if word == "bad" and not Path("mended").exists():
        raise ValueError("a bad word")
    time.sleep(0.05)
    return len(word)

lengths = flow("word-lengths", split.s() | each(measure.s(), limit=1))
"""


def test_a_new_workspace_runs_its_example_with_nothing_else_running(private_site):
    site = private_site
    site.duly("init")
    said = site.duly("run", "example", "--follow").stdout
    assert re.search(
        r"✓ find_files.*✓ each\(count_lines\).*\[#{20}\] 3/3.*✓ add_up.*lines in 3 files",
        said,
        re.S,
    )
    [run] = site.json("runs")
    assert run.keys() >= {
        "id",
        "name",
        "state",
        "slot",
        "input",
        "output",
        "error",
        "reason",
        "cost_usd",
    }
    assert [(each["state"], each["attempts"]) for each in run["steps"]] == [("succeeded", 1)] * 5
    assert [(job["name"], job["state"]) for job in site.json("list")] == [("example", "succeeded")]


def test_celery_call_records_a_run_with_no_worker_and_result_waits_for_it(site):
    site.flows(FLOWS)
    run = site.call("word-lengths", text="a bb")
    assert site.json("show", run)["reason"].startswith("waiting for a worker")
    waiter = site.spawn("celery", "-A", "workers", "result", run)
    site.worker()
    assert (waiter.wait(60), waiter.log.read_text()) == (0, "[1, 2]\n")
    assert (
        "ValueError: a bad word"
        in site.celery("result", site.call("word-lengths", "bad"), status=1).stderr
    )


def test_mistakes_get_one_line_that_names_the_fix_and_record_nothing(site):
    site.flows(FLOWS)
    mistakes = [
        (site.celery, ["call", "word-lenghts"], "Did you mean 'word-lengths'?"),
        (site.celery, ["call", "word-lengths", "--kwargs", '{"text": 5}'], "text = 5"),
        (site.celery, ["result", "no-such-id"], "No run has the id"),
        (site.duly, ["run", "word-lenghts"], "Did you mean 'word-lengths'?"),
        (site.duly, ["run", "word-lengths", "--input", '{"txet": "a"}'], "Did you mean 'text'?"),
        (site.duly, ["run", "word-lengths", "--input", "{text: a}"], "is not JSON"),
        (site.duly, ["show", "nothing"], "`duly runs` lists them"),
        (site.duly, ["cancel"], "or a filter"),
        (site.duly, ["rnus"], "Did you mean 'runs'?"),
    ]
    for command, arguments, advice in mistakes:
        said = command(*arguments, status=2).stderr
        assert (advice in said, "Traceback" in said) == (True, False), said
    assert site.runs() == []


def test_a_flow_module_that_fails_is_named_with_its_line_and_stops_no_other(site):
    site.flows(FLOWS)
    site.write("flows/broken.py", "\nimport no_such_library")
    listed = site.duly("list", status=2)
    assert "word-lengths" in listed.stdout
    assert "No module named 'no_such_library' (flows/broken.py, line 2)" in listed.stderr
    site.worker()
    site.wait(site.call("word-lengths", "a"))


def test_a_failed_run_is_shown_logged_and_retried_by_filter(site):
    site.flows(FLOWS)
    site.worker()
    start = [
        "run",
        "word-lengths",
        "--input",
        json.dumps("ok \x1b[2J bad"),
        "--idempotency-key",
        "k-1",
        "-f",
    ]
    assert 'raise ValueError("a bad word")' in site.duly(*start, status=1).stderr
    assert re.search(
        r"✗ \[2\] measure +failed .*ValueError: a bad word", site.duly("show", "k-1").stdout
    )
    assert site.duly("logs", "k-1").stdout.endswith("split stdout: splitting ok \\x1b[2J bad\n")
    assert "other input" in site.duly(*start[:3], '"else"', *start[4:], status=2).stderr
    (site.root / "mended").touch()
    assert site.duly("retry", "--name", "word-lengths").stdout == "Retrying k-1.\n"
    assert site.duly(*start).stdout.endswith("[2,4,3]\n")
    again = site.json("retry", "k-1", "--from", "split", "--follow")
    assert [each["attempts"] for each in again["steps"]] == [2, 2, 2, 3]


def test_cancel_works_in_bulk_and_is_stored_for_workers_that_come_later(site):
    site.flows(FLOWS)
    doomed = [site.call("word-lengths", "a") for _ in range(2)]
    assert [run["id"] for run in site.json("cancel", "--state", "queued")] == doomed
    site.worker()
    site.wait(site.call("word-lengths", "a"))
    assert [(site.show(run).state, site.show(run).steps[0].attempts) for run in doomed] == [
        ("cancelled", 0)
    ] * 2


def test_jobs_are_added_listed_paused_and_removed_with_nothing_running(private_site):
    site = private_site
    added = site.duly(
        "add",
        "seo",
        "--schedule",
        "0 10 * * *",
        "--tz",
        "Asia/Kolkata",
        "--command",
        "true",
        "--timeout",
        300,
    )
    assert re.fullmatch(
        r"Job 'seo' scheduled at 0 10 \* \* \*\. Next run: \S+T10:00:00\+05:30\.\n", added.stdout
    )
    assert 'timeout = "5m"' in (site.root / "beat/jobs.toml").read_text()
    assert site.json("next", "seo", "--after", "2027-03-01T10:00", "--count", 1) == [
        "2027-03-02T10:00:00+05:30"
    ]
    assert "At 10:00 every day (Asia/Kolkata)" in site.duly("list").stdout
    assert not (site.root / ".duly/data").exists()
    site.duly("pause", "seo")
    assert [(job["paused"], job["next_run_at"]) for job in site.json("list")] == [(True, None)]
    site.duly("resume", "seo")
    assert "Next run" in site.duly("why", "seo").stdout
    site.duly("remove", "seo")
    assert site.json("list") == []


def test_doctor_gives_a_fix_for_each_fault_and_passes_once_they_are_made(site):
    site.write("beat/jobs.toml", '[render]\nevery = "1h"\ncommand = "true"\nqueue = "gpu"')
    site.ledger.connection.call(
        "CONFIG", "SET", "appendonly", "no", "maxmemory-policy", "allkeys-lru"
    )
    faults = [each for each in site.json("doctor", status=1) if each["level"] == "error"]
    assert [each["check"] for each in faults] == [
        "persistence",
        "eviction",
        "workers",
        "workers",
        "beat",
    ]
    assert "-Q gpu" in faults[3]["fix"]
    site.ledger.connection.call(
        "CONFIG", "SET", "appendonly", "yes", "maxmemory-policy", "noeviction"
    )
    site.up()
    until(lambda: site.duly("doctor", status=None).returncode == 0)


def test_follow_with_nothing_running_also_sees_out_the_jobs_after_its_own(private_site):
    site = private_site
    site.write(
        "beat/jobs.toml",
        '[a]\ncommand = "echo 1"\n[b]\nafter = "a"\ncommand = "sleep 1; cat"\n'
        '[c]\nafter = "b"\ncommand = "cat"',
    )
    site.duly("run", "a", "--follow")
    assert [(run["name"], run["output"]) for run in site.json("runs")] == [
        (x, "1\n") for x in "cba"
    ]


def test_an_edit_that_the_next_step_could_not_take_is_refused_and_the_item_stays(site):
    site.flows("""
        @step
        def pay(amounts: list[int]) -> int:
            return sum(amounts)

        main = flow("main", approval() | pay.s())
    """)
    run = site.call("main", [1])
    assert "nothing was approved" in site.duly("approve", run, "--edit", '["x"]', status=2).stderr
    site.duly("approve", run, "--edit", "[2, 3]")
    site.worker()
    assert site.wait(run).output == 5
