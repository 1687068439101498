"""Time limits, cancellation and a worker's death all end the whole process tree."""

import json
import sys

import pytest

from support import alive, kill_family, until

# A plain child, one in a session of its own, and a daemon whose parent has gone.
TREE = """
def grow():
    mark("child", subprocess.Popen(["sleep", "600"]).pid)
    mark("child", subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    line = "sleep 600 >/dev/null & echo $!"
    mark("child", subprocess.check_output(line, shell=True, start_new_session=True, text=True).strip())
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can adopt daemons")


def tree_flow(site, kind="def", **options):
    wait = "time.sleep(600)" if kind == "def" else "await asyncio.sleep(600)"
    body = f"@step(**{options!r})\n{kind} browse():\n    grow()\n    {wait}\n"
    site.flows(f'{TREE}\n{body}\nmain = flow("main", browse.s())\n')


def children(site):
    until(lambda: len(site.marks("child")) >= 3)
    return [pid for _, _, pid in site.marks("child")[:3]]


@linux_only
@pytest.mark.parametrize(
    ("kind", "limit", "error"),
    [
        ("def", "time_limit", "TimeLimitExceeded"),
        ("def", "soft_time_limit", "SoftTimeLimitExceeded"),
        ("async def", "time_limit", "TimeLimitExceeded"),
    ],
)
def test_a_time_limit_ends_the_whole_tree(site, kind, limit, error):
    tree_flow(site, kind, **{limit: 1})
    site.worker()
    assert site.wait(site.call("main"), "failed").error.startswith(error)
    until(lambda: not any(map(alive, children(site))))


@linux_only
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_cancel_ends_the_whole_tree(site, kind):
    tree_flow(site, kind)
    site.worker()
    run = site.call("main")
    pids = children(site)
    site.duly("cancel", run)
    site.wait(run, "cancelled")
    until(lambda: not any(map(alive, pids)))
    assert len(site.marks("child")) == 3


@linux_only
def test_kill_9_of_the_worker_ends_the_whole_tree(site):
    tree_flow(site)
    worker = site.worker()
    site.call("main")
    pids = children(site)
    worker.kill()
    until(lambda: not any(map(alive, pids)))


def test_with_every_python_process_killed_a_steps_group_still_ends(site):
    tree_flow(site)
    worker = site.worker()
    site.call("main")
    plain = children(site)[0]
    kill_family(worker, spare=lambda process: process.name() == "sh" or process.pid == int(plain))
    until(lambda: not alive(plain))


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_limits_hold_on_the_pools_where_celery_ignores_them(site, pool):
    site.flows("""
        @step(time_limit=1)
        def spin():
            while True:
                pass

        main = flow("main", spin.s())
    """)
    site.worker("-P", pool)
    assert "passed its time limit of 1s" in site.wait(site.call("main"), "failed").error


def test_a_hard_limit_is_retried_and_holds_while_redis_is_down(site, server):
    site.flows("""
        @step(time_limit=2, autoretry_for=(TimeLimitExceeded,), default_retry_delay=0)
        def stuck():
            mark("stuck")
            time.sleep(600 if current_run().attempt == 1 else 0)

        main = flow("main", stuck.s())
    """)
    site.worker()
    run = site.call("main")
    [(pid, _, _)] = until(lambda: site.marks("stuck"))
    server.kill()
    until(lambda: not alive(pid))
    server.start()
    assert [each.state for each in site.wait(run).steps[0].history] == ["failed", "succeeded"]


def test_a_step_can_catch_its_soft_limit_and_tidy_up(site):
    site.flows("""
        @step(soft_time_limit=0.3)
        def plain():
            try:
                time.sleep(600)
            except SoftTimeLimitExceeded:
                return "tidied"

        @step(soft_time_limit=0.3)
        async def awaited():
            try:
                await asyncio.gather(asyncio.sleep(600))
            except SoftTimeLimitExceeded:
                await asyncio.sleep(0.01)
                return "tidied"

        main = flow("main", group(plain.s(), awaited.s()))
    """)
    site.worker()
    assert site.wait(site.call("main")).output == ["tidied"] * 2


def test_a_step_claimed_straight_after_another_has_its_own_limit_and_its_own_name(site):
    site.flows("""
        @step(time_limit=1)
        def first():
            mark("first")
            time.sleep(0.2)

        @step(time_limit=60)
        def second(_):
            mark("second")
            time.sleep(1.5)
            hold("go")

        main = flow("main", first.s() | second.s())
    """)
    site.worker("-c1")
    run = site.call("main")
    [(pid, _, _)] = until(lambda: site.marks("second"))
    [[active]] = json.loads(site.celery("inspect", "active", "--json", "-t", 3).stdout).values()
    site.release("go")
    site.wait(run)
    assert (active["name"], active["root_id"], active["worker_pid"]) == (
        "flows.main.second",
        run,
        pid,
    )
    assert site.marks("first")[0][0] == pid


@pytest.mark.parametrize("how", ["cancel", "time limit"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_stopped_step_and_its_processes_can_tidy_up(site, kind, how):
    line = "trap 'sleep 0.3; touch trapped; exit' TERM; touch started; sleep 600 & wait"
    wait = "subprocess.run(LINE, shell=True)"
    if kind != "def":
        wait = "await (await asyncio.create_subprocess_shell(LINE)).wait()"
    site.flows(f"""
        LINE = {line!r}

        @step(name="rents", time_limit={600 if how == "cancel" else 1.5})
        {kind} rents():
            try:
                {wait}
                mark("went on")
            except Exception:
                mark("went on")
            finally:
                current_run().once("rent", lambda: print("given back"))
    """)
    site.worker("-c1")
    run = site.call("rents")
    until((site.root / "started").exists)
    if how == "cancel":
        site.duly("cancel", run)
    site.wait(run, "cancelled" if how == "cancel" else "failed")
    assert (site.root / "trapped").exists() and not site.marks("went on")
    assert "given back" in site.duly("logs", run).stdout


def test_a_step_that_will_not_stop_is_killed_after_the_grace_and_stays_failed(site):
    site.env["DULY_STOP_GRACE_SECONDS"] = "1"
    site.flows("""
        @step(name="deaf", time_limit=0.3)
        def deaf(returns):
            while True:
                try:
                    time.sleep(600)
                except BaseException:
                    if returns:
                        return "too late"
    """)
    site.worker("-c1")
    for returns in (True, False):
        assert site.wait(site.call("deaf", returns), "failed").error.startswith("TimeLimitExceeded")
