import pytest
from delivery.conftest import git

from duly.jobs import samples
from support.receivers import HANG_UP, GitHub


@pytest.fixture
def github(post, clone, monkeypatch):
    with GitHub(git("-C", clone, "remote", "get-url", "origin")) as github:
        monkeypatch.setenv("GITHUB_TOKEN", github.token)
        post.policies(f"channels.pr = {{ pull_request = 'acme/site', api = '{github.url}' }}")
        github.job = lambda command: post.publish(
            f"[job]\ncapsule.repo = '{clone}'\ncommand = '{command}'\ndeliver = 'pr'\nharmless = true"
        )
        yield github


@pytest.mark.parametrize(
    ("command", "pulls"), [("touch new", 1), ("echo Done", 0), ("touch new; echo NO_REPLY", 0)]
)
def test_it_is_the_changes_that_make_a_pull_request(post, github, command, pulls):
    github.job(command)
    run = post.start()
    assert (run.state, run.delivery.state) == ("succeeded", "delivered" if pulls else "silent")
    assert (len(github.pulls), len(github.branches())) == (pulls, 1 + pulls)


def test_one_whose_answer_was_lost_is_found_even_if_it_has_been_closed(post, github):
    github.job("touch new; echo cc @acme/everyone on \\`@types/node\\`")
    github.script += [github.answer, lambda request: github.answer(request) and HANG_UP]
    run = post.start()
    github.pulls[0]["state"] = "closed"
    assert post.after(2, run).delivery.channels[0].url == github.pulls[0]["html_url"]
    [pull] = github.pulls
    assert pull["body"].startswith("cc @\u200bacme/everyone on `@types/node`")


def test_work_that_is_run_anew_updates_the_one_pull_request(post, github):
    github.job(f"cat {post.root}/says.txt > new")
    post.write("says.txt", "first")
    run = post.start()
    post.write("says.txt", "second")
    assert post.kit.retry(run, from_step="capsule").state == "succeeded"
    (pull,) = github.pulls
    assert git("-C", github.remote, "show", f"{pull['head']['ref']}:new") == "second"


def test_a_rate_limit_is_waited_out_and_a_bad_token_is_final(post, github):
    github.job("touch new")
    github.script.append((403, {}, {"message": "You have exceeded a secondary rate limit."}))
    github.token = "another"
    run = post.after(59, post.start())
    assert len(github.requests) == 1
    assert "GitHub answered 401" in post.after(1, run).error


def test_one_that_was_submitted_too_quickly_is_opened_later(post, github):
    github.job("touch new")
    errors = [{"code": "custom", "message": "was submitted too quickly"}]
    github.script += [github.answer, (422, {}, {"message": "Validation Failed", "errors": errors})]
    run = post.after(59, post.start())
    assert github.pulls == []
    assert post.after(1, run).state == "succeeded" and len(github.pulls) == 1


def test_a_repository_that_has_been_renamed_fails_at_once(post, github):
    github.job("touch new")
    github.script.append((301, {"Location": f"{github.url}/repositories/1/pulls"}))
    assert "its new name" in post.start().error


def test_a_shadow_run_pushes_nothing(post, github):
    github.job("touch new")
    run = post.after(0, samples.start(post, "job", None, None))
    assert "1 file changed" in run.delivery.unsent[0]["channel"]
    assert (github.branches(), github.requests) == (["main"], [])


@pytest.mark.parametrize("channels", [["pr", "team"], ["team", "pr"]])
def test_a_delivery_recovers_although_one_channel_had_nothing_to_send(
    post, github, clone, chat, channels
):
    chat.script.append(403)
    post.publish(f"[job]\ncapsule.repo = '{clone}'\ncommand = 'echo Hi'\ndeliver = {channels}")
    assert [post.start().state, post.start().state, post.inbox] == ["failed", "succeeded", []]


def test_what_had_nothing_to_approve_is_not_sent_unapproved_later(post, github, clone, chat):
    post.publish(
        f"job = {{ capsule.repo = '{clone}', command = 'echo Hi', deliver = 'pr', approve = true }}"
    )
    run = post.start()
    assert run.delivery.state == "silent"
    post.policies(f"channels.pr = '{chat.apprise_url}'")
    run = post.kit.retry(run, from_step="deliver")
    assert (run.delivery.state, chat.requests) == ("awaiting approval", [])
