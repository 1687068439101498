import pytest

from duly import ask, flow, step
from duly.ai.settings import KEY_NAMES
from duly.errors import UsageError
from duly.jobs import overview, scheduling
from duly.jobs.current import job_registry
from duly.operations import inbox

HOURLY = '[poll]\nevery = "1h"\n'


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch):
    for name in ("MAILBOX", *(name for names in KEY_NAMES.values() for name in names)):
        monkeypatch.delenv(name, raising=False)


def needs(office):
    # As a new process would, it reads the environment again.
    assert job_registry(office, fresh=True).problems == []
    return {view.name: view.needs for view in overview.overview(office) if view.kind == "job"}


def test_a_job_is_off_and_silent_until_its_setting_is_there(office, monkeypatch):
    monkeypatch.setenv("MAILBOX", " ")
    other = '[other]\nevery = "1h"\ncommand = "true"'
    office.publish(f'{HOURLY}needs = "MAILBOX"\ncommand = "true"\n{other}', "2027-01-04T00:30Z")
    office.tick("2027-01-04T01:00Z")
    [view] = overview.overview(office, only="poll")
    assert (view.next_run_at, view.notes) == (None, ["needs MAILBOX"])
    assert (office.slots("poll"), office.slots("other")) == ([], [("01:00", "succeeded")])
    assert inbox.items(office.ledger) == []
    with pytest.raises(UsageError, match="'poll' is off: it needs MAILBOX"):
        office.run("poll")
    with pytest.raises(UsageError, match="is off"):
        scheduling.run_slot(office, "poll", "latest")

    monkeypatch.setenv("MAILBOX", "mine")
    office.publish()
    office.tick("2027-01-04T02:00Z")
    assert office.slots("poll") == [("02:00", "succeeded")]


def test_a_job_that_is_off_does_not_follow_another(office):
    office.publish(
        f'{HOURLY}command = "true"\n[b]\nafter = "poll"\nneeds = "MAILBOX"\ncommand = "true"'
    )
    assert office.run("poll").state == "succeeded"
    assert office.slots("b") == []


def test_any_one_key_of_a_tier_turns_a_prompt_on(office, monkeypatch):
    office.publish(f'{HOURLY}prompt = "Hello."')
    assert needs(office) == {"poll": ["GOOGLE_API_KEY or OPENROUTER_API_KEY"]}
    monkeypatch.setenv("GEMINI_API_KEY", "a-key")
    assert needs(office) == {"poll": []}


def test_a_job_needs_what_the_steps_of_its_flows_need(office):
    @step(needs=["MAILBOX", "oauth.work"])
    def read(): ...

    flow("outer", flow("inner", read.s()).s() | ask("Sum it up.", model="bulk"))
    login = 'token_url = "https://example.com"\nclient_id = "a"\nrefresh_token = "${WORK_LOGIN}"'
    office.write("policies/logins.toml", f"[oauth.work]\n{login}")
    office.publish(f'{HOURLY}flow = "outer"')
    assert needs(office) == {"poll": ["MAILBOX", "WORK_LOGIN", "OPENROUTER_API_KEY"]}


def test_an_unset_channel_keeps_off_only_the_jobs_that_deliver_to_it(office):
    office.write("policies/channels.toml", '[channels.me]\nurl = "tgram://${MAILBOX}/1"')
    office.publish(f'{HOURLY}command = "true"\ndeliver = "me"\n[other]\ncommand = "true"')
    assert needs(office) == {"other": [], "poll": ["MAILBOX"]}


def test_adding_a_job_says_what_keeps_it_off(office):
    table = {"every": "1h", "prompt": "Hello.", "model": "bulk"}
    assert scheduling.add(office, "new", table, "new.toml", move=False).needs == [
        "OPENROUTER_API_KEY"
    ]


def test_a_need_that_names_no_table_is_a_fault_of_that_job(office):
    office.publish(f'{HOURLY}command = "true"\nneeds = ["oauth.work"]')
    [problem] = office.registry.problems
    assert "line 4: job 'poll': it needs a table [oauth.work]" in problem


def test_a_job_that_was_on_says_so_when_it_goes_off(office, monkeypatch):
    monkeypatch.setenv("MAILBOX", "mine")
    office.publish(f'{HOURLY}needs = "MAILBOX"\ncommand = "true"', "2027-01-04T00:30Z")
    monkeypatch.delenv("MAILBOX")
    office.publish()
    assert "it needs MAILBOX" in office.ledger.notices.get("off:poll")["text"]
    monkeypatch.setenv("MAILBOX", "mine")
    office.publish()
    assert inbox.items(office.ledger) == []


def test_a_job_is_off_while_a_variable_in_its_env_is_unset(office, monkeypatch):
    office.publish(HOURLY + 'command = "echo ${OWN}"\nenv = { K = "${MAILBOX}" }')
    assert needs(office) == {"poll": ["MAILBOX"]}
    monkeypatch.setenv("MAILBOX", "mine")
    assert needs(office) == {"poll": []}
