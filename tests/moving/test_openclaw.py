import hashlib
import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from duly.config.durations import seconds
from duly.config.snapshot import read_snapshot
from duly.errors import UsageError

UUID = "3f1c0a52-9d0e-4c5b-8a77-1b2c3d4e5f60"


def job(**changes):
    payload = {"kind": "agentTurn", "message": "Say hello."}
    schedule = {"kind": "cron", "expr": "30 9 * * *", "tz": "UTC"}
    return {"id": UUID, "name": "Hello", "schedule": schedule, "payload": payload} | changes


def database(path, *jobs):
    """Return a connection to a store whose rows are all still in its write-ahead log."""
    path.parent.mkdir(parents=True, exist_ok=True)
    store = sqlite3.connect(path, isolation_level=None)
    store.execute("PRAGMA journal_mode = WAL")
    store.execute("CREATE TABLE cron_jobs (job_id, name, enabled, job_json)")
    for one in jobs:
        row = one["id"], one["name"], one.get("enabled", True), json.dumps(one)
        store.execute("INSERT INTO cron_jobs VALUES (?, ?, ?, ?)", row)
    return closing(store)


def test_of_45_jobs_one_is_named_as_malformed_and_a_second_import_changes_nothing(home):
    jobs = [job(id=f"id{number}") for number in range(45)]
    jobs[20] |= {"name": "Broken", "schedule": {"kind": "cron", "expr": "at noon"}}
    first = home.take({"version": 1, "jobs": jobs})
    written = home.text
    second = home.take({"version": 1, "jobs": jobs})
    assert len(home.tables) == 44
    assert home.text == written
    for report, outcome in ((first, "imported"), (second, "already imported")):
        (left,) = [account for account in report.jobs if account.outcome != outcome]
        assert left.original == "Broken (id id20)"
        assert "'at noon'" in left.reason


def test_an_agent_job_keeps_its_prompt_and_shows_its_tools_and_limit(home):
    prompt = 'Save """it""" to C:\\new\\$(date +%F).md with ${TOKEN}, {x} and \'\'\'.\r\n完 '
    payload = {"kind": "agentTurn", "message": prompt, "model": "a/b", "modelFallbacks": ["c/d"]}
    table, notes = home.one([job(agentId="ops", payload=payload)])
    assert table | {"imported": None} == {
        "cron": "30 9 * * *",
        "tz": "UTC",
        "prompt": prompt,
        "runner": "openclaw",
        "agent": "ops",
        "model": "a/b",
        "fallbacks": ["c/d"],
        "tools": "all",
        "timeout": "1h",
        "paused": True,
        "imported": None,
    }
    assert "$(date +%F)" in notes
    assert "{slot:%F}" in notes


@pytest.mark.parametrize("tools", [[], ["read"]])
def test_a_list_of_tools_is_never_widened(home, tools):
    table, _ = home.one([job(payload={"message": "Hi", "toolsAllow": tools})])
    assert table["tools"] == tools


@pytest.mark.parametrize(
    ("old", "expected"),
    [
        ({"schedule": "5 4 * * *"}, {"cron": "5 4 * * *", "tz": "UTC"}),
        ({"schedule": {"kind": "CRON", "cron": "5 4 * * *"}}, {"cron": "5 4 * * *"}),
        ({"schedule": {"atMs": 4102444800000}}, {"at": "2100-01-01T00:00:00+00:00"}),
        ({"schedule": {"kind": "at", "at": "4102444800000"}}, {"at": "2100-01-01T00:00:00+00:00"}),
        ({"schedule": {"at": "2100-01-01T08:00"}}, {"at": "2100-01-01T08:00:00+00:00"}),
        ({"schedule": {"at": "2001-01-01T08:00Z"}}, {"catch_up": "none"}),
        (
            {"schedule": {"kind": "every", "ms": 90_000}, "createdAtMs": 61_500},
            {"every": "1m30s", "anchor": "1970-01-01T00:01:01+00:00"},
        ),
        (
            {"payload": None, "message": "Hi", "model": "a/b", "timeoutSeconds": 90},
            {"prompt": "Hi", "model": "a/b", "timeout": "1m30s"},
        ),
        ({"payload": None, "command": "rm -r old"}, {"prompt": "rm -r old", "command": None}),
        ({"payload": {"text": "Hi"}}, {"prompt": "Hi"}),
        (
            {"payload": {"kind": "AGENTTURN", "message": "Hi", "timeoutSeconds": 0}},
            {"timeout": "24h"},
        ),
        (
            {
                "payload": {
                    "kind": "command",
                    "argv": ["echo", "a b", "$x"],
                    "input": "in",
                    "cwd": "/",
                }
            },
            {"command": "echo 'a b' '$x'", "stdin": "in", "cwd": "/", "timeout": "10m"},
        ),
    ],
)
def test_every_spelling_is_read(home, old, expected):
    table, _ = home.one([job(**old)])
    assert {key: table.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("expr", "cron", "offset"),
    [
        ("5 9 */2 * 1", "5 9 1-31/2 * 1", None),
        ("5 9 1 * */2", "5 9 1 * 0-6/2", None),
        ("5 9 */2 * *", "5 9 */2 * *", None),
        ("5 9 ? * MON", "5 9 1-31 * MON", None),
        ("5 9 * * ?", "5 9 * * *", None),
        ("5 9 8-14 * +2", "5 9 * * 2#2", None),
        ("5 9 * * 5#L", "5 9 * * 5L", None),
        ("20 5 9 * * * *", "5 9 * * *", "20s"),
        ("*/10 * * * * *", "*/10 * * * * *", None),
    ],
)
def test_an_expression_keeps_the_meaning_that_openclaw_gives_it(home, expr, cron, offset):
    table, _ = home.one([job(schedule=expr)])
    assert (table["cron"], table.get("offset")) == (cron, offset)


def test_a_job_on_the_hour_keeps_its_stagger_unless_it_is_exact(home):
    exact = {"expr": "0 * * * *", "staggerMs": 0}
    home.take([job(schedule="0 */2 * * *"), job(id="2", name="Exact", schedule=exact)])
    delay = int(hashlib.sha256(UUID.encode()).hexdigest()[:8], 16) % 300_000 // 1000
    assert seconds(home.tables["hello"]["offset"]) == delay > 0
    assert "offset" not in home.tables["exact"]
    assert home.tables["exact"]["exact"]


@pytest.mark.parametrize(("expr", "stated"), [("30 2 * * *", True), ("30 3 * * *", False)])
def test_a_clock_change_is_mentioned_for_the_jobs_that_it_touches(home, expr, stated):
    _, notes = home.one([job(schedule={"expr": expr, "tz": "Europe/Paris"})])
    assert ("clocks change" in notes) == stated


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (job(payload={"kind": "heartbeat"}), "heartbeat"),
        (job(payload={"kind": "script", "script": "go()"}), "JavaScript"),
        (job(trigger={"script": "check()"}), "trigger"),
        (job(schedule={"kind": "on-exit", "command": "make"}), "on-exit"),
        (job(schedule="0 0 9 1 1 * 2040"), "year 2040"),
        (job(schedule="0 9 15 * +1"), "both"),
        (job(schedule={"kind": "every", "everyMs": "often"}), "everyMs = 'often'"),
        (job(schedule={"at": 10**30}), "milliseconds"),
        (job(schedule=None), "schedule is missing"),
        (job(payload={"kind": "agentTurn"}), "no message"),
        (None, "not an object"),
    ],
)
def test_a_job_that_cannot_be_imported_is_named_with_its_reason(home, raw, reason):
    (account,) = home.take([raw]).jobs
    assert account.outcome == "not imported"
    assert reason in account.reason


def test_settings_with_no_place_here_stay_in_the_comments(home):
    payload = {"message": "Hi", "deliver": True, "provider": "sms", "to": "7", "lightContext": True}
    home.take([job(payload=payload, failureAlert={"after": 3})])
    assert '{"mode": "announce", "channel": "sms", "to": "7"}' in home.text
    assert '{"after": 3}' in home.text
    assert "lightContext" in home.text


def test_an_import_says_how_to_deliver_again_and_when_that_would_be_held(home):
    night = {"kind": "cron", "expr": "0 3 * * *", "tz": "UTC"}
    (home.root / "policies").mkdir(exist_ok=True)
    (home.root / "policies/quiet.toml").write_text("quiet.tz = 'UTC'")
    notes = " ".join(home.take([job(schedule=night, failureAlert=False)]).jobs[0].notes)
    assert "name it in `deliver`" in notes
    assert "its messages are held until 08:00 (UTC)" in notes
    assert "alerts = false" in home.text


def test_a_chat_that_the_job_names_becomes_a_channel_through_openclaw(home):
    chat = {"mode": "announce", "channel": "telegram", "to": "-100 $(id)", "threadId": 7}
    jobs = [job(id=name, name=name, delivery=chat) for name in "ab"]
    home.take(jobs, dry_run=True)
    assert not (home.root / "policies").exists()
    home.take(jobs[:1]), home.take(jobs)
    ((name, channel),) = read_snapshot(
        home.deployment.workspace, None, None
    ).settings.channels.items()
    assert ([x["deliver"] for x in home.tables.values()], channel.quiet) == ([name] * 2, True)

    home.source('#!/bin/sh\nprintf "%s\\n" "$@"; exit 1', "bin/openclaw").chmod(0o755)
    text = "--json `id` 'x'"
    ended = subprocess.run(channel.command, shell=True, input=text, capture_output=True, text=True)
    assert ended.stdout.splitlines() == [
        *("message", "send", "--channel=telegram", "--target=-100 $(id)", "--thread-id=7"),
        f"--message={text}",
    ]
    assert ended.returncode == 1  # its failure does not prove that nothing was sent


@pytest.mark.parametrize(
    "delivery",
    [
        {"channel": "last", "to": "7"},
        {"channel": "telegram"},
        {"mode": "none", "channel": "telegram", "to": "7"},
        {"channel": "discord", "to": "7", "threadId": "8"},
    ],
)
def test_a_destination_is_never_guessed(home, delivery):
    table, _ = home.one([job(delivery=delivery)])
    assert "deliver" not in table


def test_the_url_of_a_webhook_is_kept_out_of_the_job_file(home):
    url = "https://example.com/hook/s3cr3t"
    home.take([job(delivery={"mode": "webhook", "to": url})])
    assert url not in home.text
    assert "${SECRET_HELLO_URL1}" in home.text
    assert (home.root / ".env").read_text() == f"SECRET_HELLO_URL1='{url}'\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff// mine\r\n{jobs: [{name: 'a', schedule: '@daily', message: 'Hi',},]}",
        '[{"jobId": 7, "name": "cut \\ud83d", "schedule": "@daily", "message": "Hi"}]',
    ],
)
def test_json5_and_what_only_javascript_writes_are_read(home, text):
    assert home.one(text)[0]["prompt"] == "Hi"


def test_broken_json_is_refused_with_its_line(home):
    with pytest.raises(UsageError, match="source is not valid JSON or JSON5: line 2"):
        home.take('{"jobs": [\n}')


def test_a_listing_that_is_only_one_page_says_so(home):
    listed = job(status="ok", effectiveAgentId="main", nextRunAtMs=1, lastRunStatus="ok")
    report = home.take({"jobs": [listed], "total": 60, "hasMore": True})
    assert "only 1 of 60" in " ".join(report.notes)
    assert home.tables["hello"]["agent"] == "main"
    assert "no effect" not in home.text


def test_a_live_database_is_read_whole_and_not_touched(home):
    path = home.folder / "state" / "openclaw.sqlite"
    with database(path, job(), job(id="2", name="Off", enabled=False)) as store:
        store.execute("INSERT INTO cron_jobs VALUES ('3', 'Damaged', 1, '{')")
        before = {file: file.stat().st_mtime_ns for file in path.parent.iterdir()}
        report = home.take_file(path)
        assert {file: file.stat().st_mtime_ns for file in path.parent.iterdir()} == before
    assert [account.name for account in report.jobs] == ["hello", "off", None]
    assert home.tables["off"]["imported"]["was"] == "off"


def test_a_job_is_known_again_and_watched_after_openclaw_moves_it_to_a_database(home):
    home.take([job()], "claw/cron/jobs.json")
    path = home.folder / "claw/state/openclaw.sqlite"
    with database(path, job(schedule="1 1 * * *")) as store:
        (account,) = home.take_file(path).jobs
        assert account.outcome == "already imported"
        assert "has changed" in account.notes[0]
        (original,) = home.originals()
        assert original.still_on
        assert f"openclaw cron disable {UUID}" in original.how_to_turn_off
        store.execute("UPDATE cron_jobs SET enabled = 0")
        assert home.originals()[0].still_on is False


def test_a_listing_is_no_evidence_that_a_job_is_still_on(home):
    home.take({"jobs": [job()], "total": 1})
    assert home.originals()[0].still_on is None
    with database(home.folder / "openclaw/state/openclaw.sqlite", job()):
        assert home.originals()[0].still_on


def test_two_stores_may_use_the_same_id(home):
    home.take([job(id="1")], "one.json")
    home.take([job(id="1", schedule="@daily")], "two.json")
    assert list(home.tables) == ["hello", "hello-2"]


def test_a_job_without_an_id_is_followed_by_its_name(home):
    home.take([job(id=None)])
    assert home.originals()[0].still_on
    (account,) = home.take([job(id=None, enabled=False)]).jobs
    assert account.outcome == "already imported"
    assert home.originals()[0].still_on is False
