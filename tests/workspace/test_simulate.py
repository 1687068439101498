"""`duly simulate`, on small workspaces whose figures can be worked out by hand."""

import textwrap
from datetime import UTC, datetime

import pytest

from duly import approval, ask, each, flow, record_spend, step
from duly.config.workspace import Workspace
from duly.errors import InvalidValue
from duly.jobs import scheduling
from duly.operations.deployment import Deployment
from duly.simulate.simulation import Scenario, simulate
from support.receivers import Receiver

MONDAY = datetime(2027, 2, 1, 0, 30, tzinfo=UTC)
SETTINGS = """
tz = "UTC"
[providers.local]
base_url = "http://127.0.0.1:9/v1"
[prices."local/tiny"]
input = 1.0
output = 2.0
"""


class Stage(Deployment):
    """A workspace whose real ledger is the kit's."""

    has_history = True

    def __init__(self, kit, root):
        self.root, self.engine, self.ledger = root, kit.engine, kit.ledger
        self.workspace = kit.engine.workspace = Workspace(root)
        self.write("policies/own.toml", SETTINGS)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def play(self, jobs=None, **scenario):
        if jobs:
            self.write("beat/jobs.toml", jobs)
        return simulate(self, Scenario(**{"days": 1, "start": MONDAY} | scenario))


@pytest.fixture
def stage(kit, tmp_path):
    return Stage(kit, tmp_path / "stage")


def outcomes(found):
    return {job.name: job.states for job in found.jobs}


def test_slots_collide_and_overlap_and_no_work_is_done(stage):
    found = stage.play(f"""
        [slow]
        cron = "0 * * * *"
        command = "touch {stage.root}/ran"
        timeout = "2h"
        estimate = {{ takes = "70m" }}
        [first]
        cron = "30 6 * * *"
        command = "true"
        lock = "disk"
        estimate = {{ takes = "10m" }}
        [second]
        cron = "32 6 * * *"
        command = "true"
        lock = "disk"
        [third]
        after = "second"
        command = "true"
        timeout = "1m"
        estimate = {{ takes = "2m" }}
    """)
    assert outcomes(found) == {
        "slow": {"succeeded": 12, "skipped": 12},
        "first": {"succeeded": 1},
        "second": {"succeeded": 1},
        "third": {"failed": 1},
    }
    assert [(x.jobs, x.times) for x in found.collisions] == [(["first", "second"], 1)]
    assert [x.what for x in found.overlaps if x.name != "slow"] == ["waited for another run to end"]
    assert len(found.overlaps) == 13
    second, third = (x for x in found.timeline if x.name in ("second", "third"))
    assert f"{second.started_at:%H:%M}" == "06:40"
    assert "passed its time limit of 1m" in third.why
    assert not (stage.root / "ran").exists()
    assert not (stage.root / "reports").exists()


def test_an_outage_interrupts_the_work_and_meets_each_catch_up_rule(stage):
    jobs = "".join(
        f'[{rule}]\nevery = "1h"\ncommand = "true"\ncatch_up = "{rule}"\n'
        for rule in ("latest", "all", "none")
    )
    jobs += '[long]\ncron = "10 9 * * *"\ncommand = "true"\ntimeout = "1h"\nestimate.takes = "50m"'
    found = stage.play(jobs, outage=6 * 3600, outage_at=datetime(2027, 2, 1, 9, 30, tzinfo=UTC))
    assert outcomes(found) == {
        "latest": {"succeeded": 19, "missed": 5},
        "all": {"succeeded": 24},
        "none": {"succeeded": 18, "missed": 6},
        "long": {"failed": 1},
    }


def test_it_says_which_budget_trips_and_spends_no_more(stage):
    job = '[talk]\nevery = "1h"\nprompt = "Go."\nmodel = "local/tiny"\n'
    assert stage.play(job).cost_usd == pytest.approx(24 * (4000 * 1 + 1000 * 2) / 1e6)
    found = stage.play(f"{job}estimate.cost = 0.4\nbudget.day = 3")
    [budget] = found.budgets
    assert (budget.owner, budget.period, f"{budget.first_at:%H:%M}") == ("talk", "day", "08:00")
    assert found.cost_usd == pytest.approx((7 + 1) * 0.4)  # the last slot is the next day's


def test_failures_meet_the_jobs_policy_and_repeat_with_their_seed(stage):
    jobs = """
        [plain]
        every = "15m"
        command = "true"
        [patient]
        every = "15m"
        command = "true"
        on_failure = "retry"
    """
    found = outcomes(stage.play(jobs, failure_rate=0.3))
    assert 15 < found["plain"]["failed"] < 45
    assert found["patient"].get("failed", 0) < 10
    assert outcomes(stage.play(failure_rate=0.3)) == found


def test_history_gives_times_costs_and_items_and_is_left_as_it_was(stage, kit):
    @step
    def items() -> list[int]:
        return list(range(100))

    @step
    def buy(item: int) -> None:
        record_spend(0.01, "paper")
        kit.now = datetime.fromtimestamp(kit.now.timestamp() + 6, UTC)

    flow("shop", items.s() | each(buy.s(), limit=1))
    stage.write(
        "beat/jobs.toml",
        '[shop]\ncron = "0 9 * * *"\nflow = "shop"\n[idle]\nevery = "6h"\ncommand = "true"',
    )
    kit.now = MONDAY
    assert kit.show(scheduling.start(stage, "shop")).cost_usd == 1
    kit.ledger.jobs.set_paused(["idle"], True)
    changes = kit.ledger.history.server()["rdb_changes_since_last_save"]

    found = stage.play()
    [run] = (x for x in found.timeline if x.name == "shop")
    assert (run.cost_usd, (run.ended_at - run.started_at).total_seconds()) == (1, 600)
    assert outcomes(found)["idle"] == {"skipped": 4}
    assert kit.ledger.history.server()["rdb_changes_since_last_save"] == changes
    assert stage.play(history=False).cost_usd == 0


def test_child_flows_run_and_an_approval_is_left_waiting(stage):
    @step
    def draft(size: int) -> str: ...

    flow("letter", flow("drafting", draft.s()).s() | approval("Send it?"))
    found = stage.play('[letter]\ncron = "0 9 * * *"\nflow = "letter"\ninput = 3')
    assert (outcomes(found), found.inbox) == ({"letter": {"waiting": 1}}, ["letter: Send it?"])


def test_an_estimate_is_shared_with_the_steps_of_child_flows(stage):
    @step
    def sand(plank: int) -> int: ...

    sanding = flow("sanding", sand.s() | sand.s())
    flow("only-children", sanding.s() | sanding.s())
    flow("mixed", sand.s() | flow("asking", ask("Go.", model="local/tiny")).s())
    job = '[{0}]\ncron = "0 9 * * *"\nflow = "{0}"\ninput = 3\nestimate = {{ takes = "4m", cost = 2 }}\n'
    found = stage.play(job.format("only-children") + job.format("mixed"))
    assert [(x.cost_usd, (x.ended_at - x.started_at).seconds) for x in found.timeline] == [
        (2, 240)
    ] * 2


def test_a_function_flow_makes_the_calls_that_it_names_and_then_those_of_a_past_run(stage, kit):
    @step
    def buy(item: int) -> None:
        record_spend(0.25, "an item")

    @step
    def unused() -> None: ...

    @flow("shopping")
    def shopping(count: int) -> None:
        for item in range(count):
            buy(item)
        if count > 9:
            unused()

    job = '[shopping]\ncron = "0 9 * * *"\nflow = "shopping"\ninput = 3\n'
    (guessed,) = stage.play(job).timeline
    assert (guessed.cost_usd, (guessed.ended_at - guessed.started_at).seconds) == (0, 4)
    assert kit.run(shopping, 3).state == "succeeded"
    found = stage.play()
    assert (outcomes(found), found.cost_usd) == ({"shopping": {"succeeded": 1}}, 0.75)


def test_quiet_hours_hold_messages_and_mail_waits_for_approval(stage):
    with Receiver() as chat:
        mail = f"mailto://127.0.0.1:{chat.port}?from=a@example.com&to=b@example.com"
        stage.write(
            "policies/channels.toml", f'channels = {{ me = "{chat.apprise_url}", list = "{mail}" }}'
        )
        options = {"late": '"me"', "alarm": '"me"\nurgent = true', "letter": '"list"'}
        found = stage.play(
            "".join(
                f'[{x}]\ncron = "0 3 * * *"\ncommand = "true"\ndeliver = {y}\n'
                for x, y in options.items()
            )
        )
    assert [(x.name, x.channel, f"{x.due_at:%H:%M}") for x in found.held] == [
        ("late", "me", "08:00")
    ]
    ended = {x.name: x.ended_at and f"{x.ended_at:%H:%M}" for x in found.timeline}
    assert (ended, chat.requests) == ({"late": "08:00", "alarm": "03:00", "letter": None}, [])


def test_a_job_that_is_off_is_left_out_unless_asked_for(stage):
    jobs = (
        '[a]\nevery = "12h"\ncommand = "true"\n[b]\nafter = "a"\ncommand = "true"\nneeds = "UNSET"'
    )
    assert list(outcomes(stage.play(jobs))) == ["a"]
    assert list(outcomes(stage.play(everything=True))) == ["a", "b"]


def test_too_many_slots_are_refused(stage):
    with pytest.raises(InvalidValue, match="Simulate fewer days"):
        stage.play('[a]\nevery = "1s"\ncommand = "true"', days=7)
