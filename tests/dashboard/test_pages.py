"""What the pages say, and what their forms do."""

import re
from datetime import date
from typing import Literal

import pytest

from duly import Skip, approval, flow, schedules, step
from duly.jobs.current import job_registry
from duly.operations import inbox, runs
from duly.operations.deployment import Deployment
from duly.web.dashboard.markdown import markdown
from support.provider import Provider, Reply, calls, policies


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("/", "No jobs yet"),
        ("/runs", "No runs yet"),
        ("/runs?name=x&state=failed&since=1d", "No runs match"),
        ("/inbox", "Nothing is waiting for you"),
        ("/costs", "Nothing was spent"),
        ("/events", "No hooks yet"),
        ("/workers", "No worker is running"),
    ],
)
def test_an_empty_page_says_what_would_fill_it(dashboard, monkeypatch, url, words):
    monkeypatch.setattr("duly.jobs.pages.flow_names", set)
    assert words in dashboard.text(url)


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("/nowhere", 404, "No page has this address"),
        ("/runs/nothing", 404, "No run has the id 'nothing'"),
        ("/jobs/nothing", 404, "No job is named 'nothing'"),
        ("/runs?state=red", 400, "'red' is no state"),
        ("/runs?since=soon", 400, "write a length of time"),
        ("/runs?before=-1", 400, "Give a whole number"),
        ("/costs?days=9999", 400, "up to 200"),
    ],
)
def test_a_wrong_address_is_explained(dashboard, url, status, words):
    assert words in dashboard.text(url, status)


def test_a_failure_needs_attention_until_a_later_run_succeeds(dashboard):
    dashboard.jobs('[probe]\ncommand = "test -e ok"\ncron = "30 6 * * *"')
    dashboard.run("probe")
    assert re.search(r"Needs attention.* probe failed .*Jobs and flows", dashboard.text("/"))
    dashboard.write("ok", "")
    dashboard.kit.advance("1m")
    dashboard.run("probe")
    assert "probe failed" not in dashboard.text("/")
    assert re.findall(r'<a class="mark (\w+)"', dashboard.html("/?q=probe")) == [
        "failed",
        "succeeded",
    ]


def test_faulty_files_are_named_and_history_stays_readable(dashboard):
    dashboard.jobs('[tidy]\ncommand = "true"\ncron = "soon"')
    assert "beat/jobs.toml, line 3: job 'tidy'" in dashboard.text("/")
    assert "line 3" in dashboard.text("/jobs/tidy")
    dashboard.write("policies/zone.toml", 'tz = "Nowhere"')
    assert "An edit is not in force policies/zone.toml" in dashboard.text("/")
    assert "No runs yet" in dashboard.text("/runs")


def test_times_and_the_timeline_are_in_the_viewers_zone(dashboard):
    dashboard.jobs(
        """
        first = { command = "true", cron = "0 6 * * *" }
        second = { command = "true", cron = "3 6 * * *" }
        apart = { command = "true", cron = "5 6 * * *" }
        often = { command = "true", cron = "*/5 6-8 * * *" }
        """
    )
    dashboard.client.cookies["duly-zone"] = "Asia%2FKolkata"
    assert "1 collision Today 11:30 first, second" in dashboard.text("/")
    assert "7 collisions" in dashboard.text("/?span=week")
    assert "Tomorrow 11:30" in dashboard.text("/jobs/first")
    # Quiet from 23:00 to 08:00 UTC is 04:30 to 13:30 there; `often` is due from 11:30 to 14:25.
    assert 'class="quiet-hours" x="18.75%" width="37.50%"' in dashboard.html("/")
    assert 'class="band" x="45.83%" width="16.67%"' in dashboard.html("/")
    dashboard.client.cookies["duly-zone"] = "../nowhere"
    assert "Times are in UTC" in dashboard.text("/")


def test_jobs_come_a_page_at_a_time(dashboard):
    dashboard.jobs("".join(f'[job{n:03}]\ncommand = "true"\n' for n in range(90)))
    second = dashboard.text(dashboard.follow("/?q=job0", "Next"))
    assert re.findall(r"job\d+", second) == [f"job{n:03}" for n in range(40, 80)]


def test_a_job_accounts_for_its_runs_and_hides_its_secrets(dashboard):
    dashboard.jobs(
        """
        [digest]
        when = "test -e mail"
        command = "echo '# Two letters'"
        env = { API_TOKEN = "not-for-the-page", COLOUR = "blue" }
        """
    )
    skipped = dashboard.run("digest")
    dashboard.write("mail", "")
    dashboard.run("digest")
    text = dashboard.text("/jobs/digest")
    assert f"skipped started by hand; {skipped.reason}" in text
    assert "<h1>Two letters</h1>" in dashboard.html("/jobs/digest")
    assert "blue" in text and "not-for-the-page" not in text


def test_pausing_and_resuming_are_the_command_lines_own(dashboard):
    dashboard.jobs('[tidy]\ncommand = "true"\nevery = "1h"')
    assert "Paused tidy" in dashboard.post("/jobs/tidy", do="pause")
    assert dashboard.ledger.jobs.paused() == {"tidy"}
    assert "Paused tidy" not in dashboard.html("/jobs/tidy")  # it is said once
    dashboard.post("/jobs/tidy", do="resume")
    assert not dashboard.ledger.jobs.paused()


def test_the_form_to_run_comes_from_the_annotations(dashboard):
    @step
    def plan(
        topic: str,
        count: int = 3,
        tone: Literal["dry", "warm"] = "dry",
        loud: bool = False,
        day: date | None = None,
        tags: list[str] | None = None,
    ) -> list:
        return [topic, count, tone, loud, str(day), tags]

    flow("plans", plan.s())
    dashboard.jobs('[weekly]\nflow = "plans"\ninput = { topic = "bees" }')
    html = dashboard.html("/jobs/plans")
    assert 'name="input.topic" type="text" placeholder="" required' in html
    assert 'name="input.count" type="number" placeholder="3"' in html
    assert 'name="input.day" type="date"' in html and '<select name="input.tone"' in html

    typed = {"topic": "12", "tone": '"warm"', "loud": "true", "day": "2027-03-01", "tags": '["a"]'}
    dashboard.post("/jobs/plans", do="run", **{f"input.{name}": x for name, x in typed.items()})
    assert dashboard.kit.show("plans").output == ["12", 3, "warm", True, "2027-03-01", ["a"]]
    dashboard.post("/jobs/weekly", do="run", **{"input.topic": "", "input.count": "5"})
    assert dashboard.kit.show("weekly").output[:2] == ["bees", 5]
    assert "tags is not JSON" in dashboard.post(
        "/jobs/weekly", 400, do="run", **{"input.tags": "a"}
    )
    assert "count = 1.5" in dashboard.post("/jobs/weekly", 400, do="run", **{"input.count": "1.5"})


def test_bulk_actions_take_the_selected_runs_or_all_that_match(dashboard):
    @step
    def broken() -> None:
        raise ValueError("no")

    flow("ours", broken.s())
    flow("theirs", broken.s())
    ours, theirs = [dashboard.run("ours").id for _ in range(60)], dashboard.run("theirs").id
    assert "Retrying 2 runs." in dashboard.post(
        "/runs", do="retry", run=[f"0 {x}" for x in ours[:2]]
    )
    said = dashboard.post("/runs", do="cancel", run=[f"1 {ours[0]}", f"0 {theirs}"])
    assert "Cancelled 1 run. 1 refused." in said
    assert dashboard.ledger.runs.get(ours[0])["reason"] == "cancelled by ada"
    asked = dashboard.html("/runs?name=ours&state=failed&all=retry")
    shown = re.findall(r'name="run" value="([^"]*)"', asked)
    assert "Retrying 58 runs." in dashboard.post("/runs", do="retry", run=shown)
    assert [x["id"] for x in runs.matching(dashboard.ledger, runs.Filter(state="failed"))] == [
        theirs
    ]
    dashboard.html("/runs?all=cancel", 400)  # never everything


@pytest.fixture
def drafts():
    @step
    def send(draft: dict[str, int] | str) -> dict[str, int] | str:
        return draft

    flow("drafts", approval("Send it?") | send.s())


def test_a_draft_that_only_the_browser_changed_is_not_an_edit(dashboard, drafts):
    run = dashboard.run("drafts", "\nfirst\nsecond")
    assert ">\n\nfirst\nsecond</textarea>" in dashboard.html("/inbox")  # HTML drops one line break
    dashboard.post(
        "/inbox", do="approve", item=dashboard.field("/inbox", "item"), draft="\r\nfirst\r\nsecond"
    )
    done = dashboard.kit.show(run)
    assert done.output == "\nfirst\nsecond"
    assert (done.steps[0].decision["by"], done.steps[0].decision["edited"]) == ("ada", False)


def test_an_edit_that_the_next_step_cannot_take_approves_nothing(dashboard, drafts):
    run, item = dashboard.kit.run("drafts", {"size": 1}), dashboard.field("/inbox", "item")
    assert "not JSON" in dashboard.post("/inbox", 400, do="approve", item=item, draft="{size")
    assert "nothing was approved" in dashboard.post(
        "/inbox", 400, do="approve", item=item, draft="[]"
    )
    dashboard.post("/inbox", do="approve", item=item, draft='{"size": 2}')
    assert dashboard.kit.show(run).output == {"size": 2}


def test_an_old_page_cannot_answer_a_question_that_was_asked_again(dashboard, drafts):
    run, item = dashboard.run("drafts", "one"), dashboard.field("/inbox", "item")
    dashboard.post("/inbox", do="reject", item=item, note="too short")
    assert dashboard.kit.show(run).reason == "rejected by ada: too short"
    dashboard.kit.advance("1m")
    dashboard.kit.retry(run)
    assert "has changed" in dashboard.post("/inbox", 409, do="approve", item=item)
    assert len(inbox.items(dashboard.ledger)) == 1


def test_a_huge_draft_is_not_offered_for_editing_and_goes_on_whole(dashboard, drafts):
    run = dashboard.run("drafts", "x" * 300_000)
    assert "<textarea" not in dashboard.html("/inbox")
    dashboard.post("/inbox", do="approve", item=dashboard.field("/inbox", "item"))
    assert len(dashboard.kit.show(run).output) == 300_000


def test_work_without_a_worker_is_called_that(dashboard):
    @step(queue="gpu")
    def render() -> None: ...

    run = flow("renders", render.s()).delay()
    assert re.search(r"gpu work has no worker 0 1 \S*render \(1\)", dashboard.text("/workers"))
    assert "waiting for a worker that knows" in dashboard.text(f"/runs/{run.id}")


def test_model_and_tool_calls_show_with_their_cost_and_budget(dashboard):
    with Provider() as provider:
        dashboard.write("policies/providers.toml", policies(provider))
        dashboard.write("notes.md", "Water the plants.")
        dashboard.jobs(
            '[brief]\nprompt = "Go."\nmodel = "local/tiny"\ntools = ["read"]\nbudget.day = 2'
        )
        provider.script = [calls("read", path="notes.md"), Reply("All done.", input=250_000)]
        run = dashboard.run("brief")
    text = dashboard.text(f"/runs/{run.id}?step=0")
    assert re.search(r'tool read\(\{"path": "notes.md"\}\).*Water the plants', text)
    assert "model local/tiny 250,000 in, 50 out $0.25 All done." in text
    assert re.search(
        r"brief local/tiny \$0.25 100% .*\$0.25 of \$2.00 today", dashboard.text("/costs")
    )


def test_skips_are_counted_for_any_span_without_reading_their_runs(dashboard):
    @step
    def look() -> None:
        raise Skip("nothing new")

    flow("looks", look.s())
    starts = []
    for count in (2, 0, 3):
        starts.append(dashboard.kit.now.timestamp())
        for _ in range(count):
            dashboard.run("looks")
        dashboard.kit.advance("1d")
    counts = [dashboard.ledger.history.skips(["looks", "other"], since) for since in starts]
    assert counts == [{"looks": count, "other": 0} for count in (5, 3, 3)]


def test_a_lasting_process_sees_edits_to_the_jobs(dashboard, monkeypatch):
    watched = Deployment()
    assert job_registry(watched) is job_registry(watched) and not job_registry(watched).jobs
    dashboard.write("beat/more.toml", '[new]\ncommand = "true"')
    assert list(job_registry(watched).jobs) == ["new"]


def test_a_mended_failure_does_not_come_back_after_many_skipped_runs(dashboard):
    @step
    def poll(how: str) -> None:
        assert how != "fail"
        if how == "skip":
            raise Skip("nothing new")

    flow("poll", poll.s())
    for how, needs_attention in [("fail", True), ("work", False)]:
        for given in [how, *["skip"] * 12]:
            dashboard.kit.advance(1)
            dashboard.run("poll", given)
        assert (
            "poll failed" in dashboard.text("/").partition("Jobs and flows")[0]
        ) == needs_attention


def test_a_definition_gives_lengths_of_time_as_they_are_written(dashboard):
    dashboard.jobs('[disk]\nevery = "15m"\ntimeout = "2h"\ncommand = "df"')
    definition = dashboard.text("/jobs/disk").partition("Definition")[2]
    assert "every 15m" in definition
    assert "timeout 2h" in definition


def test_a_job_is_faulty_although_one_that_differs_only_in_its_input_is_not(dashboard):
    @step
    def double(n: int) -> int:
        return 2 * n

    flow("double", double.s())
    given = {"a": "1", "b": '"x"', "c": "1", "d": '"x"'}
    job = '[{}]\nevery = "1h"\nflow = "double"\ninput = {{ n = {} }}\n'
    dashboard.jobs("".join(job.format(*pair) for pair in given.items()))
    assert set(job_registry(dashboard.deployment).faults) == {"b", "d"}


def test_a_report_loses_the_colours_that_a_command_printed():
    assert markdown("\x1b[31mred\x1b[0m") == "<p>red</p>\n"


def test_a_job_that_fails_all_the_time_does_not_hide_one_that_failed_before(dashboard, monkeypatch):
    @step
    def fail() -> None:
        raise ValueError

    flow("fail", fail.s())
    monkeypatch.setattr("duly.operations.attention._FAILURES", 3)
    dashboard.jobs('[nightly]\nflow = "fail"\n[often]\nflow = "fail"')
    for name in ["nightly", *["often"] * 4]:
        dashboard.kit.advance(1)
        dashboard.run(name)
    problems = dashboard.text("/").partition("Jobs and flows")[0]
    assert re.findall(r"(\w+) failed", problems) == ["often", "nightly"]


def test_a_dynamic_job_appears_and_can_be_paused(dashboard):
    assert "digest-7" not in dashboard.text("/")
    schedules.put("digest-7", command="true", cron="0 8 * * *", tags={"customer": "<b>7"})
    assert "digest-7" in dashboard.text("/") and "the ledger" in dashboard.text("/jobs/digest-7")
    assert "customer=<b>7" in dashboard.text(f"/runs/{dashboard.run('digest-7').id}")
    dashboard.post("/jobs/digest-7", do="pause")
    assert schedules.get("digest-7").paused
