"""An agent on stdio, as real processes."""

import asyncio
import os
import re
import signal
import sys
import threading
from contextlib import asynccontextmanager

import pytest
from mcp import Client, StdioServerParameters

from support import kill_family, until
from support.receivers import HANG_UP, Receiver
from support.telegram import BOB, Telegram

JOB = '[briefing]\ncron = "0 7 1 1 *"\ncommand = "cat new.txt"\ndeliver = "readers"\n'


class StallingTelegram(Telegram):
    """It loses the first message about a proposal, and keeps its sender waiting until `killed`."""

    def __init__(self):
        self.stalled, self.killed = threading.Event(), threading.Event()
        super().__init__()

    def answer(self, request):
        if b"proposes" not in request.body or self.stalled.is_set():
            return super().answer(request)
        self.stalled.set()
        self.killed.wait(60)
        return HANG_UP


@asynccontextmanager
async def agent(site):
    """Yield a function that calls a tool of `duly mcp`, whose process id is in `mcp.pid`."""
    script = 'echo $$ > "$1/mcp.pid"; exec "$0" -m duly mcp "$1" --as claude'
    arguments = ["-c", script, sys.executable, str(site.root)]
    async with Client(StdioServerParameters(command="sh", args=arguments, env=site.env)) as client:

        async def call(tool, /, **given):
            result = await client.call_tool(tool, given)
            assert not result.is_error, result.structured_content
            return result.structured_content["data"]

        yield call


def kill_everything(site):
    kill_family(site.processes[-1])
    site.server.kill()
    site.server.start()


async def diagnose_and_propose(site, telegram):
    async with agent(site) as call:
        explained = await call("explain_job", name="briefing")
        [slot] = explained["slots"]
        assert slot["state"] == "failed" and explained["job"]["trouble"]
        log = await call("get_log", run=slot["run"])
        missing = re.search(r"cat: (\S+): No such file", str(log["lines"]))[1]
        command = explained["definition"]["command"].replace(missing, "news.txt")
        proposal = await call("edit_job", name="briefing", set={"command": command})
        until(telegram.stalled.is_set)
        os.kill(int((site.root / "mcp.pid").read_text()), signal.SIGKILL)
        kill_everything(site)
        telegram.killed.set()
    return proposal["run"], slot["run"]


async def see_it_through(site, proposal, failed):
    async with agent(site) as call:
        assert (await call("get_run", run=proposal, wait=60))["state"] == "succeeded"
        await call("retry_run", run=failed)
        assert (await call("get_run", run=failed, wait=60))["state"] == "succeeded"


def test_an_agent_can_use_a_flow_that_it_has_just_written(site):
    async def talk():
        async with agent(site) as call:
            assert (await call("list_jobs"))["items"] == []
            site.flows('flow("new", approval("Go?"))')
            return await call("start_run", name="new", input=1)

    assert site.show(asyncio.run(talk())["id"]).name == "new"
    assert [(x["by"], x["via"]) for x in site.json("audit")] == [("claude", "mcp")]


@pytest.mark.long
def test_an_agent_mends_a_job_with_an_approval_from_telegram_across_kills(site):
    with StallingTelegram() as telegram, Receiver() as readers:
        channels = f'[channels.readers]\nurl = "{readers.apprise_url}"\nquiet = false\n'
        site.write("policies/chat.toml", channels + telegram.channel())
        site.write("beat/jobs.toml", JOB)
        site.write("news.txt", "All is well.")
        site.flows("print('A module may print, and that must not reach the agent.')")
        site.env |= {"no_proxy": "*"}
        site.up("--port", "0")
        site.wait(site.duly("run", "briefing").stdout.split()[-1], "failed")
        proposal, failed = asyncio.run(diagnose_and_propose(site, telegram))

        site.up("--port", "0")
        card = telegram.wait_for("claude proposes to edit the job briefing")
        assert '-command = "cat new.txt"\n+command = "cat news.txt"' in card["text"]
        assert "Projected cost: nothing for models" in card["text"]
        kill_everything(site)
        stranger, tap = telegram.tap(card, "Reject", BOB), telegram.tap(card, "Approve")
        second = telegram.tap(card, "Reject")
        assert (site.root / "beat/jobs.toml").read_text() == JOB

        site.up("--port", "0")
        asyncio.run(see_it_through(site, proposal, failed))
        assert "not among this channel's approvers" in telegram.told(stranger)
        assert telegram.told(tap).startswith("Approved")
        assert telegram.told(second) == "Approved by Ada (42). Nothing was done."
        telegram.wait_for("Approved by Ada (42).", buttons=False)
    assert (site.root / "beat/jobs.toml").read_text() == JOB.replace("new.txt", "news.txt")
    assert readers.texts == ["All is well."]
    trail = [(x["action"], x["by"], x["via"]) for x in site.json("audit") if x["via"] != "cli"]
    assert sorted(trail) == [
        ("inbox.approve", "Ada (42)", "telegram"),
        ("job.edit", "claude, approved by Ada (42)", "mcp"),
        ("job.propose", "claude", "mcp"),
        ("run.retry", "claude", "mcp"),
    ]
