"""Hermes Agent's and nanobot's jobs, and what holds for every runner's."""

import copy
import json
import os
import re
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import pytest

from duly.importers import sources
from duly.importers.commands import _report_lines

SAMPLES = Path(__file__).parent / "samples"
HERMES, NANOBOT = "hermes/cron/jobs.json", "nanobot/workspace/cron/jobs.json"


def hermes(**changes):
    return {"id": "ab12", "name": "Job", "prompt": "Go.", "schedule": "0 9 * * *"} | changes


@pytest.fixture
def installed(home):
    shutil.copytree(SAMPLES, home.folder, dirs_exist_ok=True)
    return home


def test_hermes_jobs_take_their_zone_model_and_skills_from_its_folder(installed):
    report, tables = installed.take_file(installed.folder / HERMES), installed.tables
    papers, folder = tables["morning-papers"], installed.folder / "hermes"
    assert report.format == "hermes"
    assert {key: papers[key] for key in ("cron", "tz", "model", "skills", "remember")} == {
        "cron": "0 6 * * 1-5",
        "tz": "Asia/Tokyo",
        "model": "openrouter/anthropic/claude-sonnet-4.5",
        "skills": [str(folder / "skills/research/papers")],
        "remember": 1,
    }
    assert (tables["disk"]["every"], tables["disk"]["anchor"]) == (
        "1h30m",
        "2026-10-07T10:20:00+09:00",
    )
    assert tables["weekly"]["hydrate"]["disk"].startswith("duly report disk")
    assert tables["tidy"]["imported"]["was"] == "off"
    channels = installed.policies["channels"]
    assert channels[tables["disk"]["deliver"]]["url"].endswith("/-1002000000002:8")
    assert [name for name, x in channels.items() if x.get("own")] == [papers["deliver"]]

    (folder / "scripts/disk.sh").unlink()
    again = installed.take_file(installed.folder / HERMES)
    assert [(job.outcome, job.notes) for job in again.jobs] == [("already imported", [])] * 7
    assert again.jobs[1].needs == [f"the file {folder}/scripts/disk.sh", "TELEGRAM_BOT_TOKEN"]
    assert [x.still_on for x in installed.originals()] == [True] * 5 + [False, True]
    assert "hermes cron pause 00000000000a" in installed.originals()[0].how_to_turn_off


def test_the_report_ends_with_each_jobs_needs_and_cost(home):
    home.source('prices."openai/m" = { input = 1, output = 2 }', "site/policies/own.toml")
    hourly = hermes(schedule="every 1h", provider="openai", model="m", enabled_toolsets=["tts"])
    jobs = [hourly, hermes(id="2", name="Lab", provider="lab", model="m", skills=["gone"])]
    lines = list(_report_lines(home.take(jobs), dry_run=False))
    assert "  job (about $4.32 for 720 runs): needs OPENAI_API_KEY" in lines  # 4,000 in, 1,000 out
    (lab,) = (line for line in lines if line.startswith("  lab (cost unknown for 30 runs): needs"))
    assert "skill 'gone'" in lab and "LAB_BASE_URL and LAB_API_KEY" in lab


def test_a_provider_that_cannot_search_leaves_only_an_unrestricted_job_without_it(home):
    lab = {"base_url": "http://127.0.0.1:8000/v1", "provider": "custom", "model": "m"}
    report = home.take([hermes(**lab), hermes(id="2", enabled_toolsets=["web"], **lab)])
    assert home.tables["job"]["tools"] == ["read", "write", "edit", "exec", "fetch"]
    assert report.jobs[0].needs == []
    assert "[search.brave]" in report.jobs[1].needs[0]


@pytest.mark.parametrize(
    ("expr", "cron", "offset"),
    [  # each as croniter fires it
        ("5 9 */2 * 1", "5 9 1-31/2 * 1", None),
        ("5 9 1 * */2", "5 9 1 * 0-6/2", None),
        ("5 9 ? * MON", "5 9 * * MON", None),
        ("5 9 * * L5", "5 9 * * 5L", None),
        ("0 22-1 * * fri-mon", "0 22,23,0,1 * * 5,6,0,1", None),
        ("5 9 * * 1 30", "5 9 * * 1", "30s"),
        ("* * * * * */20", "*/20 * * * * *", None),
    ],
)
def test_an_expression_keeps_the_meaning_that_croniter_gives_it(home, expr, cron, offset):
    table, _ = home.one([hermes(schedule=expr)])
    assert (table["cron"], table.get("offset")) == (cron, offset)


@pytest.mark.parametrize(
    ("job", "model", "table"),
    [
        ({}, "deepseek/chat", {"base_url": "https://api.deepseek.com"}),
        ({"provider": "custom:My Lab"}, "my-lab/chat", {"base_url": "https://lab.example/v1"}),
        ({"provider": "gemini", "model": "google/gemini-3"}, "google/gemini-3", None),
        ({"provider": "openai", "base_url": "https://api.openai.com/v1"}, "openai/chat", None),
        (
            {"provider": "anthropic", "base_url": "https://anthropic.example"},
            "anthropic-example/chat",
            {"api": "anthropic", "api_key": "${ANTHROPIC_EXAMPLE_API_KEY}"},
        ),
    ],
)
def test_a_model_keeps_its_server_and_no_key_goes_to_another(home, job, model, table):
    home.source(
        "model: {default: chat, provider: deepseek, base_url: 'https://openrouter.ai/api/v1'}\n"
        "custom_providers: [{name: My Lab, base_url: 'https://lab.example/v1'}]",
        "hermes/config.yaml",
    )
    assert home.one([hermes(**job)])[0]["model"] == model
    written = home.policies.get("providers", {}).get(model.partition("/")[0])
    assert written.items() >= table.items() if table else not written


def test_with_no_settings_the_stored_times_tell_the_zone(home, monkeypatch):
    monkeypatch.setattr(sources.tzlocal, "get_localzone_name", lambda: "UTC")
    jobs = {"jobs": {"ab12": hermes(next_run_at="2026-10-08T09:00:00+08:00")}}
    assert "Check the zone" in " ".join(home.take(jobs, dry_run=True).jobs[0].notes)
    table, notes = home.one(jobs, tz=None)
    assert table["tz"] == "Etc/GMT-8" and "UTC+0800" in notes and "Check the zone" not in notes


def test_nanobots_own_jobs_stay_and_its_pending_edits_count(installed):
    added = {"id": "e5", "name": "Late", "schedule": {"kind": "every", "every_ms": 60_000}}
    added["payload"] = {"message": "Hi", "origin_channel": "telegram", "origin_chat_id": "7"}
    edits = [
        {"action": "add", "params": added},
        {"action": "del", "params": {"job_id": "c3d4e5f6"}},
    ]
    installed.source(
        "\n".join(map(json.dumps, edits)) + "\n{", "nanobot/workspace/cron/action.jsonl"
    )
    report, tables = installed.take_file(installed.folder / NANOBOT), installed.tables
    assert [job.name for job in report.jobs] == ["weather", "stretch", "parcel", None, "late"]
    assert tables["weather"]["model"] == "openrouter/anthropic/claude-haiku-4-5"
    assert tables["weather"]["cwd"] == str(installed.folder / "nanobot/workspace")
    channels = installed.policies["channels"]
    assert [channels[x["deliver"]]["url"] for x in tables.values()] == [
        "tgram://${TELEGRAM_BOT_TOKEN}/1000000001",
        "slack://${SLACK_BOT_TOKEN}/%2BC0123456:1790000000.000100",
        "${CHAT_URL}",
        "tgram://${TELEGRAM_BOT_TOKEN}/7",
    ]
    assert all(x.still_on for x in installed.originals())


def test_a_secret_in_a_field_with_no_place_here_goes_to_the_env_file(home):
    home.take(
        [hermes(api_key="sk-abcdef123456", base_url="https://u:hunter22@lab.example", model="m")]
    )
    written = home.text + json.dumps(home.policies)
    assert "abcdef" not in written and "hunter22" not in written
    assert "sk-abcdef123456" in (home.root / ".env").read_text()


# One job with every field that each runner writes. `unknown` stands for those of later versions.
CRON = {"kind": "cron", "expr": "5 9 * * *", "tz": "Asia/Tokyo", "unknown": "a"}
TIMES = {"everyMs": 60_000, "atMs": 4_102_444_800_000}
CHAT = {"channel": "telegram", "to": "7"}
OPENCLAW_JOB = {
    **dict.fromkeys(["id", "name", "description", "displayName", "declarationKey", "unknown"], "a"),
    **dict.fromkeys(["agentId", "sessionKey", "owner", "sessionTarget", "wakeMode"], "a"),
    "enabled": True,
    "deleteAfterRun": True,
    "pacing": {"min": "1m"},
    "schedule": CRON | TIMES | {"staggerMs": 60_000, "anchorMs": 0},
    "payload": {
        **dict.fromkeys(["message", "thinking", "cwd", "input", "unknown"], "a"),
        "kind": "agentTurn",
        "model": "a/b",
        "fallbacks": ["c/d"],
        "toolsAllow": ["read"],
        "timeoutSeconds": 60,
        "lightContext": True,
        "argv": ["a"],
        "env": {"A": "a"},
    },
    "delivery": CHAT | {"mode": "announce", "threadId": 1, "accountId": "a", "bestEffort": True},
    "failureAlert": CHAT | {"after": 2, "cooldownMs": 1, "includeSkipped": True},
}
NANOBOT_JOB = {
    "id": "a",
    "name": "a",
    "enabled": True,
    "deleteAfterRun": True,
    "unknown": "a",
    "schedule": CRON | TIMES,
    "payload": {
        **dict.fromkeys(["message", "sessionKey", "originChannel", "originChatId", "unknown"], "a"),
        **CHAT | {"kind": "agent_turn", "channelMeta": {"a": "a"}, "originMetadata": {"a": "a"}},
    },
}
HERMES_JOB = {
    **dict.fromkeys(["id", "name", "prompt", "model", "provider", "script", "workdir"], "a"),
    **dict.fromkeys(["interpreter", "monitor_url", "reasoning_effort", "paused_reason"], "a"),
    **dict.fromkeys(
        ["profile", "description", "model_snapshot", "provider_snapshot", "unknown"], "a"
    ),
    "skills": ["a"],
    "context_from": ["b"],
    "enabled_toolsets": ["web"],
    "enabled": True,
    "base_url": "https://a.example",
    "no_agent": False,
    "attach_to_session": True,
    "deliver": "origin",
    "failure_deliver": "slack",
    "repeat": {"times": 5, "completed": 1},
    "origin": {"platform": "telegram", "chat_id": "7", "thread_id": "1"},
    "schedule": CRON | {"minutes": 5},
}


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return [path]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, inner in items for leaf in leaves(inner, (*path, key))]


@pytest.mark.parametrize(
    "job",
    [
        OPENCLAW_JOB,
        OPENCLAW_JOB | {"payload": OPENCLAW_JOB["payload"] | {"kind": "command"}},
        OPENCLAW_JOB | {"schedule": OPENCLAW_JOB["schedule"] | {"kind": "every"}},
        NANOBOT_JOB,
        NANOBOT_JOB | {"schedule": CRON | TIMES | {"kind": "at"}},
        HERMES_JOB,
        HERMES_JOB | {"no_agent": True},
    ],
)
def test_every_field_is_carried_over_or_named(home, job):
    """A field that is dropped in silence could change, and the import would be the same."""

    def imported(job):
        (entry,) = sources.read(os.fspath(home.source([job])), None, None, "UTC").entries
        return entry

    usual, ignored = imported(job), []
    assert not usual.reason
    for *around, key in leaves(job):
        holder = reduce(getitem, around, changed := copy.deepcopy(job))
        old = holder[key]
        holder[key] = not old if type(old) is bool else old + (7000 if type(old) is int else "1")
        ignored += [(*around, key)] if imported(changed) == usual else []
    assert not ignored


def test_a_runners_folder_is_imported_as_the_manual_says(installed):
    installed.source({"jobs": []}, "openclaw/workspace/cron/jobs.json")
    page = (Path(__file__).parents[2] / "docs/moving.md").read_text()
    runners = re.findall(r"(?m)^duly import ~/\.(\S+)$", page)
    reports = [installed.take_file(installed.folder / runner) for runner in runners]
    found = {report.format: len(report.jobs) for report in reports}
    assert found == {"openclaw": 2, "hermes": 7, "nanobot": 5}
    assert sum(bool(original.still_on) for original in installed.originals()) == 12


def test_a_thread_that_is_kept_is_not_reported_as_lost(installed):
    entries = sources.read(str(installed.folder / NANOBOT), None, None, "UTC").entries
    assert "1790000000.000100" in entries[1].channels[0].table["url"]
    assert "no effect" not in " ".join(entries[1].notes)


def test_a_model_named_null_is_no_model(home):
    table, _ = home.one([hermes(model="null", provider="null")])
    assert "model" not in table and "providers" not in home.policies


@pytest.mark.parametrize(("cap", "is_told"), [(0.01, True), (1, False)])
def test_a_budget_that_would_stop_the_jobs_is_pointed_out(home, cap, is_told):
    prices = 'prices."openai/m" = { input = 1, output = 2 }'
    home.source(f"budget.day = {cap}\n{prices}", "site/policies/own.toml")
    report = home.take([hermes(model="m", provider="openai")])
    assert ("may cost $0.03 a day" in " ".join(report.notes)) == is_told
