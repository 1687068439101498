import json
import os
import re
import shutil
from pathlib import Path

import pytest
from celery import group

from duly import Skip, ask, current_capsule, flow, step
from duly.capsules import cleaning
from duly.jobs import samples
from support.provider import Reply, calls

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="it needs bubblewrap")


def kept(home):
    return sorted(x for x in home.root.glob(".duly/capsules/*/*") if x.is_dir())


def clean(home, *names, dry_run=False):
    return cleaning.clean(home.deployment, names, dry_run=dry_run)


def test_a_capsule_is_empty_has_only_the_listed_environment_and_goes_on_success(home):
    home.write(".env", "LISTED=yes\nUNLISTED=no")
    home.jobs(
        """
        [job]
        capsule = true
        env = { MINE = "${LISTED}" }
        hydrate = "echo $UNLISTED"
        command = "ls -A; cat; pwd; echo $MINE-$LISTED-$UNLISTED; mkdir -p a/b; touch a/b/c; chmod 500 a/b"
        verify = 'test -d a && test -z "$UNLISTED"'
        """
    )
    fed, folder, variables = home.fire().output.split()
    assert (fed, variables) == ("no", "yes--")
    assert Path(folder).parent == home.root / ".duly/capsules/job"
    assert Path(folder).name.startswith("2027-02-03-1200-")
    assert not os.listdir(Path(folder).parent)


def test_a_worktree_starts_from_the_remotes_base_and_leaves_the_clone_alone(home, clone):
    clone.commit("page.md", "two\n")
    clone.git("push", "origin", "main")
    clone.git("reset", "--hard", "HEAD~")
    clone.git("update-ref", "refs/remotes/origin/main", "HEAD")
    clone.git("checkout", "-b", "mine")
    (clone.path / "page.md").write_text("uncommitted\n")
    line = "cat page.md; git branch --show-current; echo new > new.md"
    home.jobs(f'[job]\ncapsule = {{ repo = "{clone.path}" }}\ncommand = "{line}"')
    run = home.fire()
    (branch,) = clone.branches
    assert run.output.split() == ["two", branch] and branch.startswith("duly/job/2027-02-03-1200-")
    assert clone.git("show", f"{branch}:new.md") == "new" and branch in run.steps[-1].note
    assert clone.git("status", "--short", "--branch") == "## mine\n M page.md"
    assert not clone.worktrees and not kept(home)


def test_work_that_changed_nothing_and_a_sample_leave_no_branch(home, clone):
    capsule = f'capsule = {{ repo = "{clone.path}" }}\nharmless = true'
    home.jobs(f'[a]\n{capsule}\ncommand = "true"\n[b]\n{capsule}\ncommand = "touch x"')
    assert home.run("a").state == "succeeded"
    assert home.kit.show(samples.start(home.deployment, "b", None, 1)).state == "succeeded"
    assert not clone.branches and not clone.worktrees


def test_hooks_that_the_work_wrote_are_not_run_by_duly(home, clone):
    clone.git("config", "core.hooksPath", "hooks")
    home.write("hook", f"#!/bin/sh\ntouch {home.root}/hooked\n").chmod(0o755)
    line = "mkdir hooks; cp $DULY_WORKSPACE/hook hooks/post-commit"
    home.jobs(f'[job]\ncapsule = {{ repo = "{clone.path}" }}\ncommand = "{line}"')
    assert home.run().state == "succeeded" and len(clone.branches) == 1
    assert not (home.root / "hooked").exists()


@pytest.mark.parametrize("how", ["policy", None, "command", "report"])
def test_no_kind_of_retry_starts_in_a_half_finished_tree(home, clone, how):
    home.write(
        "work.sh",
        """
        git status --short; cat page.md; git rev-list --count HEAD
        test -e $DULY_WORKSPACE/tried && exit
        touch $DULY_WORKSPACE/tried; echo half > page.md
        git -c user.name=a -c user.email=a@localhost commit -qam half
        touch litter "$(git rev-parse --git-path index.lock)"; exit 1
        """,
    )
    policy = 'on_failure = "retry"' * (how == "policy")
    line = "sh $DULY_WORKSPACE/work.sh"
    home.jobs(f'[job]\ncapsule = {{ repo = "{clone.path}" }}\ncommand = "{line}"\n{policy}')
    run = home.run()
    if how != "policy":
        assert run.state == "failed" and (kept(home)[0] / "litter").exists()
        run = home.kit.retry(run, from_step=how)
    assert run.output == "one\n1\n" and not kept(home)


def test_what_a_killed_git_has_left_does_not_stop_the_next_capsule(home, clone):
    line = "test -e $DULY_WORKSPACE/ok"
    home.jobs(f'[job]\ncapsule = {{ repo = "{clone.path}" }}\ncommand = "{line}"')
    run = home.run()
    clone.git("worktree", "lock", "--reason", "initializing", kept(home)[0])
    (kept(home)[0] / ".git").unlink()
    (clone.path / f".git/refs/heads/{clone.branches[0]}.lock").touch()
    home.write("ok", "")
    assert home.kit.retry(run).state == "succeeded" and not clone.worktrees


def test_a_retry_after_the_checks_keeps_the_finished_work(home):
    home.write("out", "in the way")
    home.jobs(
        """
        [job]
        capsule = true
        command = "echo x >> $DULY_WORKSPACE/tries; echo news"
        verify = "test -e $DULY_WORKSPACE/ok"
        report = "out/news.md"
        """
    )
    run = home.run()
    home.write("ok", "")
    assert "ReportFailed" in home.kit.retry(run, from_step="verify").error
    (home.root / "out").unlink()
    assert home.kit.retry(run).state == "succeeded" and not kept(home)
    assert (home.root / "tries").read_text() == "x\n"
    assert "--from capsule" in home.kit.retry(run, from_step="verify").error


def test_clean_removes_failed_capsules_with_their_branches_and_spares_open_runs(home, clone):
    capsule = f'capsule = {{ repo = "{clone.path}" }}\ncommand = "touch x; false"'
    home.jobs(f'[a]\n{capsule}\n[b]\n{capsule}\n[c]\n{capsule}\non_failure = "retry"')
    first, second, waiting = home.start("a"), home.start("b"), home.start("c")
    assert [x.removed for x in clean(home, dry_run=True)] == [False] * 3 and len(kept(home)) == 3
    assert [(x.run, x.removed) for x in clean(home, first.id[:8])] == [(first.id, True)]
    assert [(x.run, x.in_use) for x in clean(home)] == [(second.id, False), (waiting.id, True)]
    assert len(kept(home)) == len(clone.branches) == clone.worktrees == 1


def test_a_prompts_tools_work_in_its_capsule(home, provider):
    home.write(".env", "UNLISTED=no")
    provider.script = [
        calls("write", path="post.md", text="Hello"),
        calls("exec", command="cat post.md; echo [$UNLISTED]"),
        calls("read", path="../../../../beat/jobs.toml"),
        Reply("Saved"),
    ]
    home.job('capsule = true\ntools = "all"\nverify = { file = "post.md" }')
    assert home.run().output == "Saved" and not (home.root / "post.md").exists()
    _, printed, refused = provider.requests[-1].results
    assert printed == "Hello[]\n" and "outside the job's folder" in refused


def test_an_outside_agent_is_started_in_its_capsule(home):
    reply = json.dumps(
        {"type": "result", "subtype": "success", "result": "%s", "total_cost_usd": 0}
    )
    home.write("bin/claude", f"#!/bin/sh\nprintf '{reply}' \"$PWD$UNLISTED\"").chmod(0o755)
    os.environ |= {"PATH": str(home.root / "bin"), "UNLISTED": "/no"}
    home.jobs('[job]\nprompt = "Go."\nrunner = "claude"\ncapsule = true')
    assert Path(home.run().output).parent == home.root / ".duly/capsules/job"


def test_an_outside_agents_next_try_takes_its_fallback_in_a_new_capsule_too(home):
    home.write("bin/claude", '#!/bin/sh\necho "$*" >> $DULY_WORKSPACE/calls; exit 1').chmod(0o755)
    os.environ["PATH"] = str(home.root / "bin")
    options = (
        'runner = "claude"\nfallbacks = ["anthropic/two"]\ncapsule = true\non_failure = "retry"'
    )
    home.job(options, model="anthropic/one")
    home.run()
    assert re.findall(r"--model=(\w+)", (home.root / "calls").read_text()) == ["one", "two", "one"]


def test_a_flow_and_its_children_share_a_capsule_which_a_try_renews(home, provider):
    seen = []

    @step
    def write(name: str) -> str:
        with (current_capsule().path / name).open("a") as file:
            return str(file.write("x"))

    @step
    def look() -> list[str]:
        seen.append(sorted(x.name + x.read_text() for x in current_capsule().path.iterdir()))
        assert seen[1:]
        return seen[-1]

    provider.answer = lambda request: (
        Reply() if request.results else calls("write", path="c", text="y")
    )
    inner = flow("inner", write.s("b"))
    writer = ask("Write.", model="local/tiny", tools=["write"])
    flow("outer", group(write.si("a"), inner.si()) | writer | look.si())
    home.jobs('[job]\nflow = "outer"\ncapsule = true\non_failure = "retry"')
    assert home.run().state == "succeeded" and seen == [["ax", "bx", "cy"]] * 2


def test_the_capsules_of_skipped_runs_do_not_pile_up(home):
    @step
    def nothing() -> None:
        raise Skip("no news")

    flow("nothing", nothing.s())
    home.jobs('[job]\nflow = "nothing"\ncapsule = true')
    assert [home.run().state for _ in range(3)] == ["skipped"] * 3 and len(kept(home)) == 1


@needs_bubblewrap
def test_a_sandbox_shows_only_what_is_listed(home, clone, tmp_path):
    home.write(".env", "HIDDEN=1")
    home.write("data/in.txt", "in")
    (home.root / "out").mkdir()
    (tmp_path / "other").write_text("other")
    home.write(
        "probe.sh",
        f"""
        try() {{ name=$1; shift; "$@" >/dev/null 2>&1 && echo $name; }}
        try capsule touch new; try status git status; try git touch {clone.path}/.git/x
        try link sh -c 'echo > .git'; try clone cat {clone.path}/page.md
        cd $DULY_WORKSPACE; try read cat data/in.txt; try data touch data/x; try out touch out/x
        try env grep HIDDEN .env; try private ls .duly/capsules/.*.lock; try other cat ../other; true
        """,
    )
    home.jobs(
        f"""
        [job]
        command = "sh $DULY_WORKSPACE/probe.sh"
        verify = "test ! -e {tmp_path}/other"
        capsule = {{ repo = "{clone.path}", sandbox = {{ read = ["."], write = ["out"] }} }}
        """
    )
    run = home.run()
    assert run.state == "succeeded", run.error
    assert run.output.split() == ["capsule", "status", "read", "out"]
    assert (home.root / "out/x").exists() and clone.git("ls-tree", clone.branches[0], "new")


@needs_bubblewrap
@pytest.mark.parametrize(("sandbox", "status"), [("true", "1"), ("{ network = true }", "0")])
def test_a_sandbox_has_no_network_unless_it_asks(home, provider, sandbox, status):
    line = f"bash -c ': > /dev/tcp/127.0.0.1/{provider.server_port}' 2>/dev/null; echo $?"
    provider.script = [calls("exec", command=line)]
    home.job(f'tools = ["exec"]\ncapsule = {{ sandbox = {sandbox} }}')
    assert home.run().state == "succeeded" and provider.requests[-1].results == [f"{status}\n"]


@pytest.mark.parametrize(
    ("capsule", "fault"),
    [
        ('{ repo = "nowhere" }', "is not the top of a git repository"),
        ('{ repo = "CLONE", base = "mian" }', "mian"),
        ('{ sandbox = { read = ["nowhere"] } }', "andbox"),
    ],
)
def test_work_does_not_start_if_its_capsule_cannot_be_made(home, clone, capsule, fault):
    capsule = capsule.replace("CLONE", str(clone.path))
    home.jobs(f'[job]\ncommand = "date"\ncapsule = {capsule}')
    run = home.run()
    assert fault in run.error and [row.attempts for row in run.steps[:2]] == [1, 0]


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ('capsule = true\ncwd = "x"', "has no `cwd`"),
        ('capsule = "worktree"', "write true, or a table"),
        ('capsule = { base = "main" }', "need a `repo`"),
        ('capsule = { repo = ".", base = "--upload-pack=x" }', "write a plain name"),
        ('capsule = { repo = "git@example.com:a/b" }', "Clone it first"),
        ("capsule = { sandbox = { net = true } }", "Did you mean 'network'?"),
    ],
)
def test_a_faulty_capsule_is_refused_when_it_is_read(home, options, fault):
    home.jobs(f'[job]\ncommand = "date"\n{options}')
    assert fault in home.problems[0]


def working(home, clone, script, more=""):
    author = "-c user.name=a -c user.email=a@localhost"
    home.write("work.sh", f"set -e; keep() {{ git add -A; git {author} commit -qm x; }}\n{script}")
    line = "sh $DULY_WORKSPACE/work.sh"
    home.jobs(f'[job]\ncapsule = {{ repo = "{clone.path}" }}\ncommand = "{line}"\n{more}')
    return home.run()


@pytest.mark.parametrize(
    "script",
    [
        "git checkout -qb own; echo x > new; keep",
        "echo x > new; keep; git checkout -q origin/main",
        "echo y > other; keep; git checkout -q origin/main; echo x > new",
    ],
)
def test_the_branch_has_the_work_wherever_that_left_its_head(home, clone, script):
    assert working(home, clone, script).state == "succeeded" and not kept(home)
    (branch,) = clone.branches
    assert clone.git("show", f"{branch}:new") == "x"
    assert ("other" in script) == bool(clone.git("ls-tree", branch, "other"))


@pytest.mark.parametrize(
    "script",
    [
        "echo y > other; keep; git checkout -q origin/main; echo x > new; keep",
        "rm .git; git init -q; echo x > new",
        "mkdir site; cd site; git init -q; echo x > new; keep",
    ],
)
def test_a_capsule_stays_while_it_has_work_that_its_branch_cannot_take(home, clone, script):
    assert working(home, clone, script).state == "succeeded"
    (cleaned,) = clean(home)
    assert not cleaned.removed and cleaned.error and list(kept(home)[0].rglob("new"))
    assert ("other" in script) == bool(clone.git("ls-tree", clone.branches[0], "other"))


@pytest.mark.parametrize("forgotten", [False, True])
def test_clean_keeps_work_that_was_not_delivered_or_whose_run_is_unknown(home, clone, forgotten):
    home.write(
        "policies/out.toml", 'quiet = false\n[channels.out]\ncommand = "exit 75"\nretry_for = 1'
    )
    run = working(home, clone, "echo x | tee new", 'deliver = "out"')
    assert run.state == "failed"
    if forgotten:
        home.kit.ledger.connection.call("DEL", f"duly:run:{run.id}")
    (cleaned,) = clean(home)
    assert cleaned.removed and clone.git("show", f"{cleaned.branch}:new") == "x"


def test_a_capsules_fetch_leaves_what_a_pull_in_the_clone_is_about_to_merge(home, clone):
    (fetched := clone.path / ".git/FETCH_HEAD").write_text("the owner's\n")
    assert working(home, clone, "true").state == "succeeded"
    assert fetched.read_text() == "the owner's\n"


def test_doing_finished_work_again_loses_nothing_that_its_branch_has_come_to_hold(home, clone):
    run = working(home, clone, "echo x > new")
    clone.git("checkout", clone.branches[0])
    clone.commit("mine.md", "by hand")
    assert home.kit.retry(run, from_step="command").state == "failed"  # it is checked out
    assert (clone.git("status", "--short"), clone.git("show", "HEAD:mine.md")) == ("", "by hand")
    clone.git("checkout", "main")
    assert home.kit.retry(run).state == "succeeded"
    assert [bool(clone.git("ls-tree", x, "mine.md")) for x in clone.branches] == [False, True]
