"""Imported jobs run to their chats on duly's own runner, with no other agent installed."""

import os
import shutil
from pathlib import Path

import pytest
from apprise.plugins.slack import NotifySlack
from apprise.plugins.telegram import NotifyTelegram

from duly.importers.importing import import_jobs
from support.provider import Reply, calls
from support.receivers import Receiver

SAMPLES = Path(__file__).parent.parent / "moving/samples"


@pytest.fixture
def chats(home, monkeypatch):
    """Telegram, Slack and any other chat, on loopback."""
    with Receiver() as receiver:
        receiver.answer = lambda _: (200, {}, {"ok": True})
        monkeypatch.setattr(NotifyTelegram, "notify_url", f"{receiver.url}/bot")
        monkeypatch.setattr(NotifySlack, "api_url", f"{receiver.url}/slack/{{}}")
        for service in (NotifyTelegram, NotifySlack):
            monkeypatch.setattr(service, "request_rate_per_sec", 0)
        home.kit.really_sends = True
        yield receiver


def take(home, provider, chats, store):
    """Import a store, and supply just what the report says is needed."""
    shutil.copytree(SAMPLES, home.root.parent / "old")
    home.settings(f'providers.deepseek.base_url = "{provider.url}/v1"')
    deployment = home.deployment
    deployment.workspace = home.kit.engine.workspace
    report = import_jobs(deployment, str(home.root.parent / "old" / store))
    values = {"TELEGRAM_BOT_TOKEN": "123456789:abcdefg_hijklmnop", "TELEGRAM_HOME_CHANNEL": "5"}
    values["SLACK_BOT_TOKEN"] = "xoxb-1234-1234-abc124"
    for need in (need for job in report.jobs for need in job.needs):
        os.environ[need] = chats.apprise_url if need.endswith("_URL") else values[need]
    return [job.name for job in report.jobs if job.name]


def test_every_job_of_nanobots_reaches_its_chat(home, provider, chats):
    for name in take(home, provider, chats, "nanobot/workspace/cron/jobs.json"):
        assert home.run(name).state == "succeeded"
    weather, stretch, *others = (request.json for request in chats.requests)
    assert weather["chat_id"] == 1000000001 and "Done." in weather["text"]
    assert (stretch["channel"], stretch["thread_ts"]) == ("C0123456", "1790000000.000100")
    assert [message["message"] for message in others] == ["Done.", "Done."]


def test_every_job_of_hermess_reaches_its_chat(home, provider, chats):
    names = take(home, provider, chats, "hermes/cron/jobs.json")
    home.write("bin/duly", '#!/bin/sh\necho "The report of $2."').chmod(0o755)
    os.environ["PATH"] = f"{home.root / 'bin'}:{os.environ['PATH']}"
    provider.script = [calls("skill", name="papers"), Reply("Three titles.")]
    assert [home.run(name).state for name in names] == ["succeeded"] * 7
    assert len(chats.requests) == 7  # one job has two chats, and one has none
    disk = chats.requests[1].json
    assert (disk["chat_id"], disk["message_thread_id"]) == (-1002000000002, 8)
    assert "40% full, in scripts" in disk["text"]
    _, papers, orders, prices, weekly, *_ = provider.requests
    assert "list three titles" in papers.results[0]
    assert "3 orders" in orders.prompt and "40% full" in prices.prompt
    assert "The report of disk." in weekly.prompt

    assert home.run("prices").state == "skipped"
    (home.root.parent / "old/hermes/scripts/disk.sh").write_text("echo full")
    assert home.run("prices").state == "succeeded"
    assert [home.run("weekly").state for _ in range(2)] == ["succeeded", "skipped"]
    home.run("morning-papers")
    assert "Three titles." in provider.requests[-1].prompt


def test_every_job_of_openclaws_reaches_its_chat(home, provider, chats):
    names = take(home, provider, chats, "openclaw/cron/jobs.json")
    os.environ["HOME"] = str(home.root.parent / "old")
    reading = calls("read", path="~/openclaw/workspace/style.md")
    provider.script = [calls("skill", name="digest"), reading, Reply("The digest.")]
    assert [home.run(name).state for name in names] == ["succeeded"] * 2
    skill, style = provider.requests[2].results
    assert "Read style.md first." in skill and style == "Three lines, no more.\n"
    assert provider.requests[0].tools == ["read", "search", "skill"]
    digest, water = (request.json for request in chats.requests)
    assert (digest["chat_id"], digest["message_thread_id"]) == (-1002000000002, 8)
    assert "The digest." in digest["text"] and water["message"] == "Done."
