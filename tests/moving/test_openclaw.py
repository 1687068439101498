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
    table, notes = home.one([job(agentId="ops", payload=payload)], runner="openclaw")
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
        "deliver": "chat",
        "paused": True,
        "imported": None,
    }
    assert "$(date +%F)" in notes
    assert "{slot:%F}" in notes


@pytest.mark.parametrize(
    ("allowed", "tools"),
    [
        ([], []),
        (["Read", "bash", "message"], ["read", "exec"]),
        (["group:fs", "ollama_web_search"], ["read", "write", "edit", "search"]),
        (["web_*"], ["fetch", "search"]),
        (["memory_*", "message"], []),
    ],
)
def test_a_list_of_tools_is_mapped_and_never_widened(home, allowed, tools):
    table, notes = home.one([job(payload={"message": "Hi", "toolsAllow": allowed})])
    assert (table["tools"], table.get("runner")) == (tools, None)
    assert ("message, so it runs without" in notes) == ("message" in allowed)


def test_its_settings_give_a_job_its_model_its_folder_and_its_skills(home):
    home.source(
        "---\nname: feed\ndescription: Feeds.\n---\n", "claw/workspace/skills/feed/SKILL.md"
    )
    home.source(
        """{agents: {defaults: {model: {primary: "lab/big", fallbacks: ["openai-codex/gpt-5"]},
                                models: {"anthropic/claude-haiku-4.5": {alias: "Quick"}}}},
            models: {providers: {lab: {baseUrl: "https://lab.example/v1", apiKey: "k-123456"}}}}""",
        "claw/openclaw.json",
    )
    quick = job(id="2", name="Quick", payload={"message": "Hi", "model": "quick"})
    report = home.take([job(), quick], "claw/cron/jobs.json")
    table, folder = home.tables["hello"], home.folder / "claw/workspace"
    assert (table["model"], table["fallbacks"]) == ("lab/big", ["openai/gpt-5"])
    assert (table["cwd"], table["skills"]) == (str(folder), [str(folder / "skills")])
    assert home.tables["quick"]["model"] == "anthropic/claude-haiku-4-5"
    assert home.policies["providers"] == {
        "lab": {"base_url": "https://lab.example/v1", "api_key": "${LAB_API_KEY}"}
    }
    assert report.jobs[0].needs == ["LAB_API_KEY or OPENAI_API_KEY", "CHAT_URL"]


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
        (job(payload={"text": "__openclaw_memory_core_dream__"}), "housekeeping"),
        (job(description="[managed-by=memory-core.promotion] Promote."), "housekeeping"),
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


def test_a_chat_gets_its_messages_at_the_same_times_and_then_the_alerts_too(home):
    home.source("stagger = true", "site/policies/own.toml")
    group = {"channel": "telegram", "to": "-1007:topic:9"}
    alerts = {"channel": "slack", "to": "channel:C0123456", "accountId": "ops"}
    report = home.take([job(delivery=group, failureAlert=alerts), job(id="2", failureAlert=False)])
    channels, table = home.policies["channels"], home.tables["hello"]
    unheld = {"quiet": False, "public": False}
    assert channels.pop(table["deliver"]) == {
        "url": "tgram://${TELEGRAM_BOT_TOKEN}/-1007:9",
        **unheld,
    }
    assert list(channels.values()) == [
        {"url": "${CHAT_URL}", **unheld},
        {"url": "slack://${SLACK_OPS_BOT_TOKEN}/%2BC0123456", "own": True, **unheld},
    ]
    assert table["exact"] and home.tables["hello-2"]["alerts"] is False
    assert report.notes[-1].endswith("once .env has SLACK_OPS_BOT_TOKEN.")


def test_while_only_openclaw_has_a_chats_credentials_the_channel_goes_through_it(home):
    home.source('#!/bin/sh\nprintf "%s\\n" "$@"; exit 1', "bin/openclaw").chmod(0o755)
    chat = {"mode": "announce", "channel": "telegram", "to": "-100 $(id)", "threadId": 7}
    jobs = [job(id=name, name=name, delivery=chat) for name in "ab"]
    home.take(jobs, dry_run=True)
    assert not (home.root / "policies").exists()
    home.take(jobs[:1]), home.take(jobs)
    ((name, channel),) = read_snapshot(
        home.deployment.workspace, None, None
    ).settings.channels.items()
    assert ([x["deliver"] for x in home.tables.values()], channel.quiet) == ([name] * 2, False)

    text = "--json `id` 'x'"
    ended = subprocess.run(channel.command, shell=True, input=text, capture_output=True, text=True)
    assert ended.stdout.splitlines() == [
        *("message", "send", "--channel=telegram", "--target=-100 $(id)", "--thread-id=7"),
        f"--message={text}",
    ]
    assert ended.returncode == 1  # its failure does not prove that nothing was sent


@pytest.mark.parametrize("delivery", [{"channel": "last", "to": "7"}, {"mode": "announce"}, None])
def test_an_unnamed_chat_is_the_users_own_channel(home, delivery):
    home.source('channels.me = { command = "cat", own = true }', "site/policies/own.toml")
    assert home.one([job(delivery=delivery)])[0]["deliver"] == "me"
    assert home.policies.keys() == {"channels"} and len(home.policies["channels"]) == 1


def test_with_no_chat_at_all_there_is_still_a_channel_for_alerts(home):
    table, _ = home.one([job(delivery={"mode": "none", "channel": "telegram", "to": "7"})])
    assert "deliver" not in table
    assert home.policies == {"channels": {"alerts": {"url": "${ALERTS_URL}", "own": True}}}


def test_the_url_of_a_webhook_is_kept_out_of_the_job_file(home):
    url = "https://example.com/hook/s3cr3t"
    home.take([job(delivery={"mode": "webhook", "to": url})])
    assert url not in home.text
    channel = home.policies["channels"][home.tables["hello"]["deliver"]]
    assert channel == {"webhook": "${SECRET_HELLO_URL1}"}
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
