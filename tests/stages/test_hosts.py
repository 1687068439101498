"""Stages on real workers. Each host is a worker with its own DULY_HOST."""

import re

from duly.operations import runs
from support import alive, kill_family, until
from support.provider import Reply, calls, policies


def host(site, name):
    site.env["DULY_HOST"] = name
    return site.worker("-c", "1")


def test_stages_stay_with_their_capsule_and_a_retry_rebuilds_it_once_its_host_is_lost(site):
    site.flows(
        """
        @step
        def write(*_) -> None:
            mark("write", os.environ["DULY_HOST"] + str(os.listdir(current_capsule().path)))
            (current_capsule().path / "page").touch()

        @step
        def look(item: int) -> str:
            return os.environ["DULY_HOST"]

        @step
        def items(*_) -> list[int]:
            return list(range(20))

        flow("edit", write.s() | wait_for("look") | items.s() | each(look.s())
             | approval("Go on?") | write.s())
        """
    )
    site.write("beat/jobs.toml", '[job]\nflow = "edit"\ncapsule = true\nhost_wait = "1s"')
    first = host(site, "first")
    run = site.duly("run", "job").stdout.strip()
    until(lambda: site.marks("write"))
    host(site, "second")
    runs.emit(site.ledger, "look")
    until(lambda: "approval" in (site.show(run).reason or ""))
    assert {x.output for x in site.show(run).steps if x.name.endswith("look")} == {"first"}

    kill_family(first)
    site.duly("approve", run)
    error = site.wait(run, "failed").error
    assert "must run on first" in error and "for 1s" in error
    assert not site.ledger.history.ready_queues()

    site.duly("retry", run)
    runs.emit(site.ledger, "look")
    until(lambda: "approval" in (site.show(run).reason or ""))
    site.duly("approve", run)
    site.wait(run)
    assert [x[2] for x in site.marks("write")] == ["first[]", "second[]", "second['page']"]


def test_a_job_without_a_capsule_moves_on_when_its_host_has_gone(site):
    site.write("policies/own.toml", '[on_failure.soon]\ntries = 2\ndelay = "1s"')
    line = "echo $DULY_HOST | tee -a hosts; test $DULY_HOST = second || sleep 600"
    site.write("beat/jobs.toml", f'[job]\nwhen = "true"\ncommand = "{line}"\non_failure = "soon"')
    first = host(site, "first")
    run = site.duly("run", "job").stdout.strip()
    until((site.root / "hosts").exists)
    host(site, "second")
    kill_family(first)
    assert site.wait(run).output == "second\n"


def test_work_that_timed_out_has_stopped_before_its_next_try_and_follow_tells_each_stage(site):
    site.write("policies/own.toml", '[on_failure.soon]\ntries = 2\ndelay = "10ms"')
    site.write(
        "work.sh",
        """
        cd $DULY_WORKSPACE
        if test -e sender; then
          grep -qs '^State:.[^Z]' /proc/$(cat sender)/status && echo overlapped || echo alone
        else
          setsid sh -c 'echo $$ > sender; sleep 600; touch sent' & wait
        fi
        """,
    )
    site.write(
        "beat/jobs.toml",
        """
        [job]
        capsule = true
        command = "sh $DULY_WORKSPACE/work.sh"
        timeout = "2s"
        on_failure = "soon"
        verify = [{ name = "one at a time", command = "grep -q alone" }, { unique = true }]
        """,
    )
    site.worker("-c", "1")
    told = site.duly("run", "job", "--follow").stdout
    assert not alive((site.root / "sender").read_text()) and not (site.root / "sent").exists()
    stages = [
        r"✓ capsule +succeeded .*\.duly/capsules/job/",
        r"✓ command +succeeded .*attempt 2",
        r"✓ verify +succeeded .*\n  one at a time \.+ PASS\n  not an earlier output \.+ PASS",
        r"✓ report +succeeded .*reports/job/.*\.md",
    ]
    assert re.search(r"[\s\S]*".join(stages), told), told
    assert site.duly("report", "job").stdout.startswith("alone\n\n---\nCost: $0.00")

    told = site.duly("run", "job", "--follow", status=1).stdout
    assert re.search(r"not an earlier output \.+ FAIL  run \S+ gave the same output", told), told
    assert [x["removed"] for x in site.json("clean")] == [True]
    assert not list(site.root.glob(".duly/capsules/job/*"))


def test_a_prompt_is_done_in_its_capsule_by_the_hosts_event_loop(site, provider):
    provider.script = [calls("write", path="post.md", text="Hello"), Reply("Saved")]
    site.write("policies/providers.toml", policies(provider))
    site.write(
        "beat/jobs.toml",
        """
        [job]
        prompt = "Go."
        model = "local/tiny"
        tools = ["write"]
        capsule = true
        verify = { file = "post.md" }
        """,
    )
    assert site.json("run", "job", "--follow")["output"] == "Saved"
    assert "Model: local/tiny" in site.json("report", "job")["text"]


def test_a_capsule_is_not_renewed_while_a_branch_of_the_failed_try_still_works_in_it(site):
    site.flows(
        """
        @step
        def slow() -> None:
            path = current_capsule().path
            mark("slow", os.listdir(path))
            hold("go")
            (path / "late").touch()

        @step
        def flaky() -> None:
            hold("fail")
            assert current_run().attempt > 1

        flow("both", group(slow.si(), flaky.si(), wait_for("never", timeout=1, default=0)))
        """
    )
    site.write("policies/own.toml", '[on_failure.soon]\ntries = 2\ndelay = "10ms"')
    site.write("beat/jobs.toml", '[job]\nflow = "both"\ncapsule = true\non_failure = "soon"')
    site.worker("-c", "3")
    run = site.duly("run", "job").stdout.strip()
    until(lambda: site.marks("slow"))
    site.release("fail")
    until(lambda: site.ledger.runs.get(run).get("rewinding"))
    assert site.show(run).steps[0].attempts == 1
    site.release("go")
    site.wait(run)
    assert [x[2] for x in site.marks("slow")] == ["[]", "[]"]
