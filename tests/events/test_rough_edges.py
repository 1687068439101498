import asyncio
from datetime import date
from zoneinfo import ZoneInfo

import click
import pytest
from click.testing import CliRunner
from telemetry.test_metrics import scrape

from duly import flow, limits, step, wait_for
from duly.budgets import anomalies
from duly.budgets.accounts import Day
from duly.cli import runs
from duly.delivery.commands import awake
from duly.errors import Final, UsageError
from duly.hooks import advice, commands
from duly.jobs import samples
from duly.ledger.spend import Total
from duly.simulate import commands as simulate
from duly.simulate.profiles import Profiles


@pytest.mark.parametrize(("says", "verdict"), [("NO_REPLY", "slow"), ("", "keep")])
def test_a_silent_run_found_nothing_though_its_job_delivers_nowhere(desk, says, verdict):
    desk.publish(f'[watch]\nevery = "1d"\ncommand = "echo {says}"')
    for _ in range(10):
        desk.run("watch")
    (found,) = advice.advise(desk)
    assert (found.empty, found.advice) == (10, verdict)


def test_a_shadow_run_is_no_history(desk):
    desk.publish('[watch]\nevery = "1d"\ncommand = "echo hi"\nharmless = true')
    assert desk.kit.show(samples.start(desk, "watch", None, None)).state == "succeeded"
    assert Profiles(desk.registry, desk.ledger)._recent("watch") == []
    assert advice.advise(desk)[0].runs == 0


@pytest.mark.parametrize(("kind", "found"), [("runs", ["model"]), ("samples", [])])
def test_a_model_that_only_a_trial_used_is_no_anomaly(desk, kind, found):
    desk.write("beat/jobs.toml", '[ask]\nprompt = "Hello"')
    past = {date(2027, 3, 1): Day({"openai/other": Total()}, **{kind: 1})}
    seen = anomalies.find("ask", desk.registry.get("ask"), past, list(past), ZoneInfo("UTC"))
    assert [x.kind for x in seen] == found


def test_a_length_of_time_needs_its_unit_and_days_may_have_theirs():
    for command, option in ((simulate.simulate, "--outage"), (awake, "--for")):
        with pytest.raises(click.BadParameter, match="6h"):
            command.make_context("", [option, "6"])
        command.make_context("", [option, "0"])
    assert simulate.simulate.make_context("", ["--days", "7d"]).params["days"] == 7


def test_a_final_error_is_read_without_the_name_of_its_class(desk):
    @step
    def refuse() -> None:
        raise Final("No such customer.")

    assert desk.kit.run(refuse).error == "No such customer."


def test_a_wrong_name_leads_to_the_right_one(desk, monkeypatch):
    desk.open()
    for module in (commands, runs):
        monkeypatch.setattr(module, "deployment", lambda: desk)
    with pytest.raises(UsageError, match=r"'work' is a job.*hook 'builds'"):
        CliRunner().invoke(commands.replay, ["work", "e1"], catch_exceptions=False)
    assert "Did you mean 'work'?" in CliRunner().invoke(runs.list_runs, ["wrok"]).output
    assert CliRunner().invoke(runs.list_runs, ["work"]).output == "No runs match.\n"


def test_the_runs_of_a_job_on_a_hook_are_counted_from_zero(desk):
    desk.open()
    assert scrape(desk)["duly_runs_total work failed"] == 0


def test_expired_events_are_passed_over_in_a_few_commands(desk):
    def list_commands():
        stats = desk.ledger.connection.call("INFO", "commandstats").decode().splitlines()
        ours = (x for x in stats if x.startswith(("cmdstat_lpop:", "cmdstat_lindex:")))
        return sum(int(x.partition("calls=")[2].partition(",")[0]) for x in ours)

    for n in range(300):
        desk.kit.emit("rain", n)
    desk.kit.advance("20d")
    desk.kit.emit("rain", "first"), desk.kit.emit("rain", "second")
    desk.kit.advance("11d")
    listener, before = flow("listener", wait_for("rain")), list_commands()
    assert desk.kit.run(listener).output == "first"
    assert list_commands() - before < 100


def test_bodies_whose_signatures_are_unchecked_have_a_total(desk, monkeypatch):
    monkeypatch.setitem(vars(limits.UNVERIFIED_BYTES), "value", 1500)
    desk.open('auth = "github"')

    async def overlap():
        begun, end = asyncio.Event(), asyncio.Event()

        async def slowly():
            yield b" " * 1000
            begun.set()
            await end.wait()

        first = asyncio.ensure_future(desk.request(content=slowly()))
        await begun.wait()
        second = await desk.request(content=b" " * 1000)
        end.set()
        return [second, await first, await desk.request(content=b" " * 1000)]

    assert [x.status_code for x in desk.loop.run_until_complete(overlap())] == [503, 401, 401]
