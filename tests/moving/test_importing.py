import json
import os
import pwd
import stat

import pytest
from dotenv import dotenv_values

from duly.errors import UsageError
from duly.worker import commands

LINES = "0 6 * * * /srv/a\n0 7 * * * /srv/b\n"


def test_a_job_that_was_renamed_moved_and_broken_is_still_recognised(home):
    home.take(LINES)
    edited = home.text.replace("[a]", "[mine]").replace("0 6 * * *", "oops")
    (home.root / "beat/crontab.toml").unlink()
    (home.root / "beat/mine.toml").write_text(edited)
    report = home.take("# a new line\n" + LINES, "copy")
    assert [(job.name, job.outcome) for job in report.jobs] == [
        ("mine", "already imported"),
        ("b", "already imported"),
    ]


def test_a_line_that_stands_twice_is_two_jobs_and_never_three(home):
    text = "TO=x\n@daily /srv/a\nTO=y\n@daily /srv/a\n@daily /srv/a\n"
    home.take(text)
    home.take(text)
    assert [job["env"]["TO"] for job in home.tables.values()] == ["x", "y", "y"]


def test_a_job_file_that_cannot_be_read_stops_the_import(home):
    (home.root / "beat/mine.toml").write_text("[oops")
    with pytest.raises(UsageError, match=r"beat/mine\.toml"):
        home.take(LINES)


def test_a_dry_run_writes_no_job_and_no_secret(home):
    assert home.take("TOKEN=abc\n" + LINES, dry_run=True).jobs[0].outcome == "imported"
    assert not home.text
    assert not (home.root / ".env").exists()


def test_secrets_go_to_a_private_file_that_git_ignores(home):
    odd, env = "it's ${HOME} \\n \"#$", home.root / ".env"
    env.write_text("SECRET_API_KEY=mine")
    url = "postgres://app:pw@db/app"
    home.take(f"API_KEY={odd}\nDB={url}\n{LINES}API_KEY=other\n@daily /srv/c\n")
    stored = dotenv_values(env)
    keys = [stored[job["env"]["API_KEY"][2:-1]] for job in home.tables.values()]
    assert keys == [odd, odd, "other"]
    assert (stored["SECRET_API_KEY"], stored["SECRET_DB"], len(stored)) == ("mine", url, 4)
    assert url not in home.text
    assert stat.S_IMODE(env.stat().st_mode) == 0o600
    assert ".env" in (home.root / ".gitignore").read_text().split()


def test_an_original_is_on_until_its_line_is_commented_out(home):
    home.take(LINES)
    path = home.source("\n#" + LINES)
    off, on = home.originals()
    assert (off.still_on, on.still_on) == (False, True)
    assert f"line 3 of {path}" in on.how_to_turn_off
    path.unlink()
    assert [original.still_on for original in home.originals()] == [None, None]


def test_turning_a_job_off_in_a_copy_of_the_crontab_is_not_enough(home):
    home.take(LINES)
    home.source("")
    home.installed_crontab("echo '0  7 * * * /srv/b'")
    off, on = home.originals()
    assert (off.still_on, on.still_on) == (False, True)
    assert "crontab -e" in on.how_to_turn_off


def test_a_piped_crontab_is_resumed_only_once_cron_has_let_go(home, private_site):
    site = private_site
    report = site.json("import", "-", input=LINES + "@reboot /srv/c\n")
    assert [job["outcome"] for job in report["jobs"]] == ["imported", "imported", "not imported"]
    home.installed_crontab("echo '0 7 * * * /srv/b'")
    assert "line 1 of the crontab" in site.duly("resume", "--imported", status=1).stderr
    home.installed_crontab("echo '#0 7 * * * /srv/b'")
    assert site.json("resume", "--imported") == {"resumed": ["a", "b"]}
    assert "paused" not in (site.root / "beat/crontab.toml").read_text()
    assert not (site.root / ".duly/data").exists(), "a server was started"


def test_a_job_that_was_off_or_cannot_run_is_not_resumed_with_the_rest(private_site):
    job = {"schedule": "@daily", "message": "Hi"}
    limited = {"payload": {"message": "Hi", "toolsAllow": ["read"]}}
    jobs = [
        job | {"id": "on"},
        job | {"id": "off", "enabled": False},
        job | {"id": "tied"} | limited,
    ]
    report = private_site.duly("import", "--runner", "openclaw", input=json.dumps(jobs)).stdout
    assert "a fix: `openclaw agent` cannot be held to tools" in report
    done = private_site.duly("resume", "--imported", "--json")
    assert json.loads(done.stdout) == {"resumed": ["on"]}
    assert "'off' stays paused" in done.stderr
    assert "'tied' stays paused" in done.stderr


def test_an_imported_command_runs_as_it_did_under_cron(site, tmp_path):
    site.env["OUTSIDE"] = "leaked"
    crontab = (
        f"HOME={tmp_path}\nA = ${{HOME}}/$x\nAPI_TOKEN=it's-${{a}}-secret\n"
        '@daily { pwd; echo "$A|$OUTSIDE|$PATH|$API_TOKEN|9\\%"; cat; } > seen%one%two\n'
    )
    site.duly("import", input=crontab)
    site.duly("run", "pwd", "--follow")
    assert (tmp_path / "seen").read_text().splitlines() == [
        str(tmp_path.resolve()),
        "${HOME}/$x||/usr/bin:/bin|it's-${a}-secret|9%",
        "one",
        "two",
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_root_runs_another_users_job_as_that_user(site):
    site.duly("import", input="HOME=/\n@daily nobody echo $(id -u) $LOGNAME\n")
    run = site.json("run", "echo", "--follow")
    assert run["output"].split() == [str(pwd.getpwnam("nobody").pw_uid), "nobody"]


@pytest.mark.parametrize(("user", "message"), [("root", "runs as another"), ("no-such", "no user")])
def test_any_other_worker_refuses_another_users_job(monkeypatch, user, message):
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    monkeypatch.setattr(commands, "current_run", lambda: None)
    with pytest.raises(commands.CommandFailed, match=message):
        commands.run(commands.Command(line="true", user=user))
