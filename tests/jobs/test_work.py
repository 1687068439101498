"""A job's stages and policies: gates, commands, followers and failure."""

from itertools import pairwise

import pytest

from duly import each, flow, step
from duly.operations import inbox, runs


def test_a_command_has_its_shell_environment_folder_and_stdin(office, monkeypatch):
    monkeypatch.setenv("FROM_HOST", "host")
    (office.root / "sub").mkdir()
    office.publish("""
        [job]
        command = 'echo "${BASH_VERSION:+bash} $A $B $N [$FROM_HOST] ${PWD##*/} $DULY_JOB"; cat; echo oh >&2'
        shell = "/bin/bash"
        env = { A = "${FROM_HOST}!", B = "$${HOME} $HOME", N = 3 }
        inherit_env = false
        cwd = "sub"
        stdin = "fed"
    """)
    run = office.run("job")
    assert run.output == "bash host! ${HOME} $HOME 3 [] sub job\nfed"
    logged = {
        (line.level, line.text)
        for line in runs.log(office.ledger, runs.find(office.ledger, run.id))
    }
    assert {("stderr", "oh"), ("stdout", "fed")} < logged


def test_a_failed_command_gives_its_status_and_its_last_word(office):
    office.publish("[job]\ncommand = 'echo first >&2; echo no such table >&2; exit 3'")
    assert (
        office.run("job").error == "CommandFailed: The command exited with status 3: no such table"
    )


def test_a_flood_of_output_or_bytes_that_are_no_text_do_no_harm(office):
    office.publish(r"""
        [job]
        command = '''printf '\377'; head -c 30000000 /dev/zero | tr '\0' x'''
    """)
    output = office.run("job").output
    assert (output[:5], len(output) < 1_100_000) == ("\\xffx", True)
    assert output.endswith("[the rest of 30,000,001 bytes is left out]")


def test_a_command_ends_although_what_it_left_running_holds_its_output_open(office):
    office.publish("[job]\ncommand = '(while ! test -e stop; do sleep 0.1; done) & echo left'")
    assert office.run("job").output == "left\n"
    (office.root / "stop").touch()


@pytest.mark.parametrize(
    ("gate", "state", "output"),
    [
        ("when = 'echo noise'", "succeeded", "work:"),
        ("when = 'exit 1'", "skipped", None),
        ("when = 'echo not logged in >&2; exit 1'", "failed", None),
        ("when = 'exit 2'", "failed", None),
        ("when = 'no-such-program'", "failed", None),
        ("hydrate = 'echo 3 new'", "succeeded", "work:3 new\n"),
        ("hydrate = 'echo'", "skipped", None),
        ("hydrate = 'exit 1'", "failed", None),
    ],
)
def test_a_gate_skips_only_when_it_finds_no_work_and_fails_when_it_is_broken(
    office, gate, state, output
):
    office.publish(f"[job]\n{gate}\ncommand = 'printf work:; cat'")
    run = office.run("job")
    *_, work, _report = run.steps
    assert (run.state, run.output, work.attempts) == (state, output, int(bool(output)))


def test_a_flow_gets_its_input_through_a_gate_and_after_hydrated_data(office):
    flow("echo", step(lambda *args, **kwargs: [args, kwargs], name="echo-step").s())
    office.publish("""
        [gated]
        when = "true"
        flow = "echo"
        input = { a = 1, b = 1 }
        [fed]
        hydrate = "printf data"
        flow = "echo"
        input = { a = 1 }
    """)
    assert office.run("gated", {"b": 2}).output == [[], {"a": 1, "b": 2}]
    assert office.run("fed").output == [["data"], {"a": 1}]


STAGES = """
    [triage]
    cron = "0 23 * * *"
    command = "head -c 5000 /dev/zero | tr '\\\\0' t"
    [drafts]
    after = "triage"
    command = "test -e mended && wc -c"
    [polish]
    after = "drafts"
    command = "tr -d ' '"
"""


def test_a_job_after_another_gets_its_output_and_waits_for_its_success(office):
    office.publish(STAGES, "2027-01-04T22:00Z")
    office.tick("2027-01-04T23:00Z")
    assert [office.slots(name) for name in ("drafts", "polish")] == [[("23:00", "failed")], []]
    (office.root / "mended").touch()
    office.kit.retry("drafts@2027-01-04T23:00:00Z")
    assert office.kit.show("polish@2027-01-04T23:00:00Z").output == "5000\n"
    assert office.kit.show("triage").steps[0].attempts == 1


def test_a_manual_run_takes_the_same_path_as_a_scheduled_one(office):
    office.publish(
        STAGES.replace('cron = "', 'when = "true"\ntimeout = "9s"\ncron = "'), "2027-01-04T22:00Z"
    )
    office.tick("2027-01-04T23:00Z")
    office.run("triage")
    manual, scheduled = office.ledger.history.runs("triage")
    assert [manual[key] for key in ("graph", "semaphores", "job")] == [
        scheduled[key] for key in ("graph", "semaphores", "job")
    ]
    assert len(office.slots("drafts")) == 2


def waits(run):
    (work,) = [step for step in run.steps if step.name == "duly.command"]
    return [(b.started_at - a.ended_at).total_seconds() for a, b in pairwise(work.history)]


def test_by_default_a_failure_is_recorded_and_left_for_the_next_slot(office):
    office.publish("[job]\ncommand = 'false'")
    run = office.run("job")
    assert (run.state, run.steps[0].attempts) == ("failed", 1)
    assert [item.kind for item in inbox.items(office.ledger)] == ["alert"]


def test_retry_tries_three_times_from_a_minute_then_alerts_once_until_it_recovers(office):
    office.publish(
        "[job]\nhydrate = 'echo x | tee -a hydrated'\ncommand = 'test -e mended'\non_failure = 'retry'"
    )
    run = office.run("job")
    assert (run.state, waits(run), (office.root / "hydrated").read_text()) == (
        "failed",
        [60, 120],
        "x\n",
    )
    office.run("job")
    [alert] = inbox.items(office.ledger)
    assert alert.question.startswith("critical: it failed after 3 tries (CommandFailed")
    (office.root / "mended").touch()
    assert (office.run("job").state, inbox.items(office.ledger)) == ("succeeded", [])


def test_review_is_one_item_and_approval_retries_the_latest_slot_and_each_other_run(office):
    job = "[job]\ncron = '@hourly'\ncommand = 'test -e mended'\non_failure = 'review'"
    office.publish(job, "2027-01-04T09:59Z")
    by_hand, retried = office.run("job"), office.run("job")
    for hour in (10, 11, 12):
        office.tick(f"2027-01-04T{hour}:00Z")
    assert office.kit.retry(retried).state == "failed"
    [item] = inbox.items(office.ledger)
    assert (item.kind, item.count, item.if_approved) == ("review", 5, "retry the latest 3 runs")
    (office.root / "mended").touch()
    assert [office.kit.approve(by_hand).state, office.kit.show(retried).state] == ["succeeded"] * 2
    assert [state for at, state in office.slots("job") if at] == ["failed", "failed", "succeeded"]
    assert inbox.items(office.ledger) == []
    (office.root / "mended").unlink()
    office.run("job")
    assert (office.kit.reject(office.run("job")).state, inbox.items(office.ledger)) == (
        "failed",
        [],
    )


def test_a_named_policy_comes_from_policies(office):
    office.write(
        "policies/failure.toml",
        '[on_failure.patient]\ntries = 4\ndelay = "10s"\nbackoff = 3\nthen = "review"',
    )
    office.publish("[job]\ncommand = 'false'\non_failure = 'patient'")
    assert waits(office.run("job")) == [10, 30, 90]
    assert [item.kind for item in inbox.items(office.ledger)] == ["review"]


def test_further_tries_do_not_run_a_childs_finished_steps_again(office):
    calls = []
    fine = step(lambda: calls.append("fine"), name="fine")
    broken = step(lambda _: calls.append("broken") or 1 / 0, name="broken")
    flow("parent", flow("child", fine.s() | broken.s()).s())
    office.publish("[job]\nflow = 'parent'\non_failure = 'retry'")
    assert (office.run("job").state, calls) == ("failed", ["fine", "broken", "broken", "broken"])


def test_a_commands_text_is_read_as_json_only_where_text_is_not_wanted(office):
    def total(numbers: list[int]) -> int:
        return sum(numbers)

    def same(text: str) -> str:
        return text

    flows = {
        "total": step(total).s(),
        "same": step(same).s(),
        "items": each(step(lambda n: abs(n), name="abs").s()),
    }
    for name, canvas in flows.items():
        flow(name, canvas)
    office.publish(
        "".join(f"[{name}]\nhydrate = 'echo [1,-2]'\nflow = '{name}'\n" for name in flows)
    )
    assert [office.run(name).output for name in flows] == [-1, "[1,-2]\n", [1, 2]]
