import pytest

from duly import current_run, deliver, flow, step
from duly.cli import drawing
from duly.delivery.outbox import Outbox
from duly.errors import UsageError
from duly.jobs import samples
from duly.operations import runs


def test_a_draft_waits_its_owner_is_told_and_the_edit_is_what_is_sent(post, chat, owner):
    post.job("Draft", more="approve = true")
    run = post.start()
    post.alert()
    (item,) = post.inbox
    assert (run.delivery.state, item.draft, chat.texts) == ("awaiting approval", "Draft", [])
    assert owner.texts == [
        f"job: Send this to team?\nDraft\nduly approve {item.id}, or duly reject {item.id}"
    ]
    assert (post.kit.approve(run, edit="Better").output, chat.texts) == ("Draft", ["Better"])


@pytest.mark.parametrize(
    ("more", "lines"), [("", ["deliver team"]), ("approve = true", ["approve", "deliver team"])]
)
def test_a_delivery_is_drawn_as_plain_stages(post, capsys, more, lines):
    post.job(more=more)
    run = post.start()
    view, rows = runs.show(post.ledger, (post.kit.approve(run) if more else run).id)
    for draw in (lambda: drawing.draw(view, rows), lambda: drawing.print_progress([rows])):
        draw()
        drawn = [line for line in capsys.readouterr().out.splitlines() if "✓" in line]
        names = [line.partition("succeeded")[0].strip("✓ ") for line in drawn]
        assert names == ["command", "report", *lines]


def test_a_draft_expires_unsent(post, chat):
    post.job(more="approve = '2h'")
    run = post.after("2h", post.start())
    assert (run.state, run.delivery.state, chat.texts, post.inbox) == (
        "cancelled",
        "expired",
        [],
        [],
    )


@pytest.mark.parametrize("kind", ["mail", "social", "marked"])
def test_mail_and_social_channels_need_approval_whatever_the_job_says(
    post, mail, chat, monkeypatch, kind
):
    urls = {"mail": mail.url, "social": f"mastodon://token@127.0.0.1:{chat.port}"}
    monkeypatch.setenv("WHERE_TO", urls.get(kind, chat.apprise_url))
    post.policies("[channels.out]\nurl = '${WHERE_TO}'\n" + "public = true" * (kind == "marked"))
    post.job(deliver="out", more="approve = false\nurgent = true")
    assert post.after("1d", post.start()).delivery.state == "awaiting approval"
    assert mail.mails == chat.requests == []


def test_a_channel_that_turns_public_under_a_held_message_gets_it_only_once_approved(
    post, chat, mail
):
    post.at("2027-03-01T07:00Z")
    post.policies(f"channels.out = '{chat.apprise_url}'")
    post.job(deliver="out")
    run = post.start()
    post.policies(f"channels.out = '{mail.url}'")
    assert "--from draft" in post.after("1h", run).error
    assert (post.kit.retry(run, from_step="draft").state, mail.mails) == ("waiting", [])
    post.kit.approve(run)
    assert (mail.texts, post.worked) == (["Hello"], 1)


def test_a_shadow_run_shows_its_message_and_touches_nothing(post, chat):
    effects = []

    @step
    def work() -> str:
        run = current_run()
        run.once("post", lambda: effects.append(1))
        run.state["seen"] = run.state.get("seen", 0) + 1
        return f"Seen {run.state['seen']}"

    child = flow("child", work.s() | deliver("me"))
    flow("parent", child.s())
    post.publish("""
        job = { flow = "parent", deliver = "team", approve = true }
        next = { after = "job", command = "cat" }
    """)
    post.at("2027-03-01T03:00Z")
    for _ in range(2):
        run = post.after(0, samples.start(post, "job", None, None))
        assert (run.state, run.shadow, run.delivery.state) == ("succeeded", True, "shadowed")
        assert [(x["channel"], x["parts"], x["reason"]) for x in run.delivery.unsent] == [
            ("team", ["Seen 1"], "after approval and the end of quiet hours"),
            ("me", ["Seen 1"], "after the end of quiet hours"),
        ]
    assert effects == chat.requests == post.inbox == post.alert() == []
    assert not runs.recent(post.ledger, runs.Filter("next"), 1, full=False)


def test_a_shadow_run_refuses_a_command_that_is_not_declared_harmless(post):
    post.job()
    with pytest.raises(UsageError, match="in spite of --shadow"):
        samples.start(post, "job", None, None)
    post.job(more="harmless = true")
    assert post.after(0, samples.start(post, "job", None, None)).delivery.state == "shadowed"


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ("[channels.x]\nown = true", "more.toml, line 1: channel 'x': give it exactly one of"),
        ("[channels.x]\nurl = 'hush-hush'", "must be one of Apprise's"),
        ("[channels.x]\nwebhook = 'example.com/hush-hush'", "must start with https://"),
        ("[channels.x]\nurl = 'a://hush-hush'\nsecret = 'x'", "`secret` is for a channel with a"),
        ("[channels.x]\nurls = 'a://hush-hush'", "Did you mean 'url'"),
        ("alerts = 'taem'", "more.toml: alerts = 'taem' names no channel. Did you mean 'team'"),
        ("quiet = { from = '11pm' }", "24-hour clock"),
        ("quiet = { from = '08:00' }", "write quiet = false"),
    ],
)
def test_a_faulty_policy_is_named_with_its_fix_and_without_its_url(post, policies, message):
    post.policies(policies)
    with pytest.raises(UsageError, match=message) as refusal:
        post.reread()
    assert "hush-hush" not in str(refusal.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("deliver = 'taem'", "line 3: job 'job': deliver = 'taem' names no channel"),
        ("approve = true", "so give that too"),
        ("deliver = true", "name a channel"),
        ("deliver = 'pr'", "needs a worktree"),
    ],
)
def test_a_job_that_could_not_deliver_is_refused_as_it_loads(post, options, message):
    post.policies("channels.pr.pull_request = 'acme/site'")
    post.write("beat/jobs.toml", f"[job]\ncommand = 'date'\n{options}")
    assert message in post.registry.problems[0]


def test_a_held_question_is_withdrawn_once_it_is_answered(post, owner):
    post.at("2027-03-01T02:00Z")
    post.job("Draft", more="approve = true\n[bad]\ncommand = 'false'")
    answered, _, _ = post.start(), post.start(), post.start("bad")
    post.alert()
    post.kit.approve(answered)
    Outbox(post.ledger.connection).awake(3600)
    post.kit.advance("10m")
    (waiting,) = (item for item in post.inbox if item.draft)
    said = "\n".join(owner.texts)
    assert (said.count("Send this"), waiting.id in said, "bad: it is" in said) == (1, True, True)


def test_show_has_the_text_as_it_was_edited(post, capsys):
    post.job("Draft", more="approve = true")
    run = post.kit.approve(post.start(), edit="Better")
    drawing.draw(*runs.show(post.ledger, run.id))
    assert "edited by test to\n  Better" in capsys.readouterr().out


FOLLOWER = "\n[next]\nafter = 'job'\ncommand = 'cat >> next.txt'"


def test_a_job_that_runs_after_a_draft_gets_only_what_is_approved(post):
    post.job("Draft", more="approve = '2h'" + FOLLOWER)
    rejected, approved, _expired = (post.start() for _ in range(3))
    post.kit.reject(rejected)
    assert not (post.root / "next.txt").exists()
    post.kit.approve(approved, edit="Better")
    post.kit.advance("3h")
    assert (post.root / "next.txt").read_text() == "Better"


def test_a_job_that_runs_after_another_does_not_wait_for_a_held_message(post, chat):
    post.job(more=FOLLOWER)
    post.at("2027-03-01T23:30Z")
    assert (post.start().state, chat.texts) == ("waiting", [])
    assert (post.root / "next.txt").read_text() == "Hello"
