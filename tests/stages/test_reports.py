import json
import os

import pytest

from duly import flow, step
from duly.jobs import reports, samples
from duly.jobs.scheduling import start
from support.provider import Reply


def files(home, folder="reports"):
    found = (path for path in (home.root / folder).rglob("*") if not path.is_dir())
    return sorted(str(path.relative_to(home.root)) for path in found)


def test_output_is_reported_unasked_under_its_slot_in_the_jobs_zone(home, provider):
    provider.script = [Reply("## Top\nAll calm.", input=100_000, output=50_000)]
    home.job('tz = "Asia/Tokyo"')
    run = home.fire()
    assert run.output == "## Top\nAll calm."
    assert files(home) == ["reports/job/2027-02-03-2100.md"]
    text = (home.root / files(home)[0]).read_text()
    assert text.startswith(
        "## Top\nAll calm.\n\n---\nCost: $0.2000 · Model: local/tiny · Runtime: "
    )
    (home.root / files(home)[0]).unlink()
    kept = reports.of(home.ledger, run.id)
    assert (kept.text, kept.path) == (text, "reports/job/2027-02-03-2100.md")


@pytest.mark.parametrize(
    "options",
    [
        'command = "true"',
        'command = "echo NO_REPLY"',
        'command = "echo news"\nreport = false',
        'command = "echo news"\nwhen = "false"',
        'command = "echo news; false"',
        'command = "echo news"\nverify = "false"',
    ],
)
def test_a_run_with_nothing_to_report_leaves_not_even_a_folder(home, options):
    home.jobs(f"[job]\n{options}")
    assert reports.of(home.ledger, home.run().id) is None
    assert not (home.root / "reports").exists()


@pytest.mark.parametrize("path", ["true", '"out/{slot:%F}.txt"'])
def test_runs_of_one_minute_each_keep_their_own_file_through_reruns(home, path):
    home.jobs(f'[job]\ncommand = "cat news"\nreport = {path}')

    def texts():
        return sorted(
            (home.root / x).read_text().split()[0] for x in files(home) + files(home, "out")
        )

    runs = []
    for news in ("first", "second"):
        home.write("news", news)
        runs.append(home.run())
    assert texts() == ["first", "second"]
    for run, news in zip(runs, ("one", "two"), strict=True):
        home.write("news", news)
        home.kit.retry(run, from_step="command")
        home.kit.retry(run, from_step="report")
    assert texts() == ["one", "two"]


def test_a_run_does_not_take_another_runs_file_for_its_own_because_the_text_is_equal(home):
    home.jobs('[job]\ncommand = "echo same"\nreport = "out/fixed.txt"')
    home.run(), home.run()
    assert len(files(home, "out")) == 2


def test_a_persons_file_or_link_at_the_path_is_left_alone(home, tmp_path):
    (outside := tmp_path / "outside").write_text("mine")
    home.write("notes/a.md", "mine")
    (home.root / "notes/b.md").symlink_to(outside)
    for name in "ab":
        home.jobs(f'[job]\ncommand = "echo news"\nreport = "notes/{name}.md"')
        path = reports.of(home.ledger, home.run().id).path
        assert path.startswith(f"notes/{name}-") and "news" in (home.root / path).read_text()
    assert outside.read_text() == (home.root / "notes/a.md").read_text() == "mine"


def test_only_the_top_folder_may_be_a_link_to_elsewhere(home, tmp_path):
    for name in ("disk", "elsewhere"):
        (tmp_path / name).mkdir()
    (home.root / "notes").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/link").symlink_to(tmp_path / "elsewhere")
    home.jobs(
        """
        a = { command = "echo news", report = "notes/real/a.md" }
        b = { command = "echo news", report = "notes/link/b.md" }
        """
    )
    assert home.run("a").state == "succeeded" and (tmp_path / "disk/real/a.md").exists()
    assert "a link leads out of notes/" in home.run("b").error
    assert not os.listdir(tmp_path / "elsewhere")


def test_a_report_that_cannot_be_written_fails_only_a_job_that_gave_its_path(home):
    home.write("reports", "a file in the way")
    home.jobs(
        """
        usual = { command = "echo news" }
        own = { command = "echo work >> done; echo news", report = "reports/own.md" }
        """
    )
    usual, own = home.run("usual"), home.run("own")
    assert usual.state == "succeeded" and "cannot be written" in usual.steps[-1].note
    assert reports.of(home.ledger, usual.id).text.startswith("news")
    assert own.state == "failed"
    (home.root / "reports").unlink()
    assert home.kit.retry(own).state == "succeeded"
    assert (home.root / "done").read_text() == "work\n" and files(home) == ["reports/own.md"]


def test_a_flows_value_is_reported_as_json_and_stays_the_runs_output(home, monkeypatch):
    monkeypatch.setenv("SITE_TOKEN", "hunter2-hunter2")

    @step
    def count() -> dict:
        return {"pages": 2**70, "said": "é hunter2-hunter2"}

    flow("count", count.s())
    home.jobs('a = { flow = "count" }\nb = { flow = "count", report = "out/b.json" }')
    assert home.run("a").output["pages"] == home.run("b").output["pages"] == 2**70
    written = (home.root / "out/b.json").read_text()
    assert json.loads(written) == {"pages": 2**70, "said": "é [SITE_TOKEN]"}
    assert (home.root / files(home)[0]).read_text().startswith(f"```json\n{written}\n```\n")


@pytest.mark.parametrize("size", [1, None])
def test_a_sample_or_a_shadow_run_writes_no_file_and_is_no_earlier_output(home, size):
    home.jobs('[job]\ncommand = "echo news"\nharmless = true\nverify = { unique = true }')
    sample = home.kit.show(samples.start(home.deployment, "job", None, size))
    assert sample.state == "succeeded" and not files(home)
    assert reports.of(home.ledger, sample.id).path is None
    assert home.run().state == "succeeded" and len(files(home)) == 1


def test_a_runs_id_stays_text_in_the_footer_and_out_of_the_path(home):
    home.jobs('[job]\ncommand = "echo news"')
    home.run()
    home.kit.show(run := start(home.deployment, "job", None, "../`<b>`"))
    made = reports.of(home.ledger, run)
    assert made.path in files(home) and "Run: `../'<b>'` " in made.text


@pytest.mark.parametrize(
    ("path", "fault"),
    [
        ('"../x.md"', 'no ".."'),
        ('"notes/"', "a file's path"),
        ('"beat/new.toml"', "cannot go in beat"),
        ('"./.git/hooks/x"', "cannot go in .git"),
        ('"notes/{date}.md"', "only {slot:FORMAT}"),
        ('"false"', "without quotes"),
    ],
)
def test_an_unsafe_or_mistaken_path_is_refused_with_its_line(home, path, fault):
    home.jobs(f'[job]\ncommand = "date"\nreport = {path}')
    (problem,) = home.problems
    assert "line 3" in problem and fault in problem
