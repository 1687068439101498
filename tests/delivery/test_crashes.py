"""Real workers and `kill -9`."""

import os
import signal
import threading
from datetime import UTC, datetime, timedelta

import pytest
from delivery.conftest import git

from duly.operations import inbox, runs
from support import kill_family, until
from support.receivers import HANG_UP, GitHub, MailServer

# Stops at a boundary if the test has set a trap there, and says that it has.
TRAP = '#!/bin/sh\ncd "$(dirname "$0")"\nif mv "$1" sprung 2>/dev/null; then sleep 600; fi\n'
BOUNDARIES = [
    "work",
    "verify",
    "approval",
    "before-push",
    "after-push",
    "lookup",
    "before-pr",
    "after-pr",
]


class Trapped(GitHub):
    def answer(self, request):
        if self._springs("before-pr" if request.method == "POST" else "lookup"):
            return HANG_UP
        answer = super().answer(request)
        return HANG_UP if request.method == "POST" and self._springs("after-pr") else answer

    def _springs(self, name):
        if sprung := (self.traps / name).exists():
            (self.traps / name).rename(self.traps / "sprung")
            until(lambda: not (self.traps / "sprung").exists())
        return sprung


@pytest.fixture
def github(site, tmp_path, clone):
    remote, traps = tmp_path / "remote.git", tmp_path / "traps"
    traps.mkdir()
    scripts = {traps / "trap": TRAP}
    for hook, name in (("pre-receive", "before-push"), ("post-receive", "after-push")):
        scripts[remote / "hooks" / hook] = f"#!/bin/sh\n{traps}/trap {name}\n"
    for path, text in scripts.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
    with Trapped(remote) as github:
        github.traps, site.env["GITHUB_TOKEN"] = traps, github.token
        site.write(
            "policies/github.toml",
            f"""
            on_failure.soon = {{ tries = 3, delay = 0 }}
            channels.pr = {{ pull_request = "acme/site", api = "{github.url}" }}
            """,
        )
        site.write(
            "beat/fix.toml",
            f"""
            [fix]
            capsule = {{ repo = "{clone}" }}
            command = "echo fixed >> notes.txt; {traps}/trap work; echo '# Fix the notes'"
            verify = "{traps}/trap verify; grep -q fixed notes.txt"
            on_failure = "soon"
            approve = true
            deliver = "pr"
            """,
        )
        yield github


@pytest.mark.long
def test_killed_at_each_boundary_in_turn_a_job_makes_one_branch_and_one_pr(site, github):
    for name in set(BOUNDARIES) - {"approval"}:
        (github.traps / name).touch()
    run = site.duly("run", "fix").stdout.strip()
    for name in BOUNDARIES:
        worker = site.worker("-c", "1")
        if name == "approval":
            until(lambda: site.show(run).delivery.state == "awaiting approval")
            kill_family(worker)
            assert (github.branches(), github.requests) == (["main"], [])
            inbox.decide(site, inbox.find(site.ledger, run), approved=True)
            continue
        until(lambda name=name: not (github.traps / name).exists())
        kill_family(worker)
        (github.traps / "sprung").unlink()
    site.worker("-c", "1")
    (channel,) = site.wait(run).delivery.channels
    (pull,), (branch,) = github.pulls, set(github.branches()) - {"main"}
    assert (pull["head"]["ref"], pull["title"], channel.url) == (
        branch,
        "Fix the notes",
        pull["html_url"],
    )
    assert git("-C", github.remote, "show", f"{branch}:notes.txt") == "fixed"
    assert git("-C", github.remote, "rev-list", "--count", f"main..{branch}") == "1"


def test_a_crash_between_sending_and_recording_asks_once_and_sends_no_more(site, chat):
    arrived, killed = threading.Event(), threading.Event()
    chat.script.append(lambda request: (arrived.set(), killed.wait(60), 200)[-1])
    site.write("policies/chat.toml", f"quiet = false\nchannels.team = '{chat.apprise_url}'")
    site.write("beat/jobs.toml", "job = { command = 'seq 9000', deliver = 'team' }")
    worker, run = site.worker("-c", "1"), site.duly("run", "job").stdout.strip()
    assert arrived.wait(60)
    kill_family(worker)
    killed.set()
    site.worker("-c", "1")
    (item,) = until(lambda: inbox.items(site.ledger))
    assert "part 1 of the message to team may or may not have arrived" in item.question
    assert (site.show(run).state, site.show(run).delivery.state) == ("waiting", "unknown")
    assert len(chat.requests) == 1


def test_a_timed_out_job_sends_nothing_and_two_schedulers_alert_once(site, owner, chat):
    site.write(
        "policies/chat.toml",
        f"""
        quiet = false
        on_failure.twice = {{ tries = 2, delay = 0 }}
        channels.team = "{chat.apprise_url}"
        channels.me = {{ url = "{owner.apprise_url}", own = true }}
        """,
    )
    site.write(
        "beat/jobs.toml",
        """
        [job]
        command = "kill -0 $(cat pid) && touch both; echo $$ > pid; sleep 70; touch mailed; echo Hi"
        timeout = "0.5s"
        on_failure = "twice"
        deliver = "team"
        """,
    )
    site.beat(), site.beat(), site.worker("-c", "2")
    run = site.wait(site.duly("run", "job").stdout.strip(), "failed")
    (alert,) = until(lambda: site.runs("duly.alert"))
    site.wait(alert.id)
    assert (run.steps[0].attempts, chat.requests, len(owner.texts)) == (2, [], 1)
    assert "passed its time limit" in owner.texts[0]
    assert not {"both", "mailed"} & set(os.listdir(site.root))


def test_mail_held_over_a_clock_change_and_a_restart_arrives_once_in_order(post, mail, server):
    post.write("policies/zone.toml", 'tz = "Europe/Paris"')
    post.policies(f"[channels.mail]\nurl = '{mail.url}'\nown = true")
    post.publish(
        "job = { every = '3h', command = 'echo $DULY_SLOT', deliver = 'mail' }",
        at="2027-10-30T22:00+02:00",
    )
    slots = [datetime(2027, 10, 30, 21, tzinfo=UTC) + timedelta(hours=3 * n) for n in range(4)]
    for slot in slots:
        post.tick(slot.isoformat())
        server.process.send_signal(signal.SIGKILL)
        server.process.wait()
        server.start()
        post.restart()
    post.kit.advance("59m59s")  # 07:59:59 in winter time, ten hours after 23:00 in summer time
    assert mail.mails == []
    post.kit.advance("1h")
    assert mail.texts == [slot.isoformat() for slot in slots]
    assert {x.state for x in runs.recent(post.ledger, runs.Filter("job"), 9, full=False)} == {
        "succeeded"
    }


def test_follow_leaves_a_held_message_and_awake_sends_them_in_order_on_real_workers(site):
    now = datetime.now(UTC)
    hours = f"from = '{now - timedelta(hours=1):%H:%M}', to = '{now + timedelta(hours=2):%H:%M}'"
    with MailServer() as mail:
        site.write(
            "policies/mail.toml",
            f"tz = 'UTC'\nquiet = {{ {hours} }}\nchannels.me = {{ url = '{mail.url}', own = true }}",
        )
        site.write("beat/jobs.toml", "job = { command = 'echo >> n; wc -l < n', deliver = 'me' }")
        site.worker("-c", "3")
        for _ in range(3):
            assert "`duly awake` sends" in site.duly("run", "job", "--follow").stderr
        assert mail.mails == []
        assert site.json("awake")["released"] == 3
        for run in site.runs("job"):
            site.wait(run.id)
        assert mail.texts == ["1", "2", "3"]


def test_urgent_jobs_and_alerts_run_while_every_executor_is_busy(site, owner):
    site.flows("flow('slow', step(lambda: (mark('slow'), hold('go'))[0], name='wait').s())")
    site.write(
        "policies/me.toml", f'quiet = false\n[channels.me]\nwebhook = "{owner.url}"\nown = true'
    )
    site.write("beat/jobs.toml", '[pager]\ncommand = "exit 3"\nurgent = true')
    site.worker("-c", 1)
    site.beat()
    site.duly("run", "slow")
    site.duly("run", "slow")
    until(lambda: site.marks("slow"))

    site.duly("run", "pager")

    assert "pager" in until(lambda: owner.texts)[0]
    until(lambda: len(site.ledger.history.executors()) == 2)  # the busy one, and the event loop
    assert len(site.marks("slow")) == 1
