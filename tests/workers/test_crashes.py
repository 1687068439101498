"""Workers, executors and Redis die, on real processes with real signals."""

import os
import signal
import time

import pytest

from duly.ledger.work import lease
from support import alive, family, kill_family, signal_all, until

THREE_STEPS = """
@step
def fetch():
    mark("fetch")
    return 1

@step(**OPTIONS)
def analyze(x):
    mark("analyze")
    hold("go")
    return x + 1

@step
def recommend(x):
    mark("recommend")
    return x + 1

main = flow("main", fetch.s() | analyze.s() | recommend.s())
"""


def three_steps(site, **options):
    site.flows(THREE_STEPS.replace("OPTIONS", repr(options)))


def counts(site):
    return [len(site.marks(name)) for name in ("fetch", "analyze", "recommend")]


def kill_parent(site, pid):
    site.owner(pid).kill()


def kill_everything(site, pid):
    kill_family(site.owner(pid))


def kill_executor(site, pid):
    os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("kill", "options"),
    [
        (kill_parent, {}),
        (kill_executor, {}),
        (kill_everything, {}),
        (kill_everything, {"lock": "x"}),
    ],
)
def test_after_kill_9_only_the_interrupted_step_runs_again(site, kill, options):
    three_steps(site, **options)
    site.worker("-c1"), site.worker("-c1")
    run = site.call("main")
    [(pid, _, _)] = until(lambda: site.marks("analyze"))
    kill(site, pid)
    until(lambda: len(site.marks("analyze")) == 2, timeout=25)  # before the long lease could end
    assert not alive(pid)
    site.release("go")
    view = site.wait(run)
    assert (view.output, counts(site)) == (3, [1, 2, 1])
    assert [attempt.state for attempt in view.steps[1].history] == ["interrupted", "succeeded"]


def test_a_killed_workers_idle_executors_cost_its_step_no_second_crash(site):
    three_steps(site)
    worker = site.worker("--autoscale=8,8")
    until(lambda: len(family(worker)) >= 18)  # the supervisor, and each executor with its shell
    site.worker("-Q", "other")  # a neighbour, which reports each death as soon as it sees it
    run = site.call("main")
    until(lambda: site.marks("analyze"))
    doomed = family(worker)
    worker.kill()
    until(lambda: not any(alive(process.pid) for process in doomed))
    site.release("go")
    site.worker()
    history = site.wait(run).steps[1].history
    assert [attempt.state for attempt in history] == ["interrupted", "succeeded"]


def test_a_step_that_outlasts_many_leases_and_holds_the_gil_is_started_once(site):
    site.flows(f"""
        import ctypes

        @step
        def long():
            mark("long")
            ctypes.PyDLL(None).sleep({int(2 * lease()) + 1})

        main = flow("main", long.s())
    """)
    site.worker(), site.worker()
    site.wait(site.call("main"))
    assert len(site.marks("long")) == 1


def test_a_frozen_workers_step_moves_on_and_its_own_result_is_never_recorded(site):
    site.flows("""
        @step
        def whoami():
            mark("whoami")
            hold("go")
            return os.getpid()

        main = flow("main", whoami.s())
    """)
    site.worker("-c1"), site.worker("-c1")
    run = site.call("main")
    [(stale, _, _)] = until(lambda: site.marks("whoami"))
    frozen = family(site.owner(stale))
    signal_all(frozen, signal.SIGSTOP)
    until(lambda: len(site.marks("whoami")) == 2)
    signal_all(frozen, signal.SIGCONT)
    site.release("go")
    assert site.wait(run).output == site.marks("whoami")[1][0]
    until(lambda: not alive(stale))


def test_a_run_finishes_although_every_wake_up_is_dropped(site):
    three_steps(site)
    site.release("go")
    worker = site.worker("-c1")
    # A stopped executor's blocking read still takes the wake-up, as a stopping worker's takes a message.
    signal_all(family(worker), signal.SIGSTOP)
    runs = [site.call("main") for _ in range(2)]
    kill_family(worker)
    for key in site.ledger.connection.call("KEYS", "duly:wakeup:*"):
        site.ledger.connection.call("DEL", key)
    site.worker()
    assert [site.wait(run).output for run in runs] == [3, 3]
    assert counts(site) == [2, 2, 2]


def test_a_delay_fires_once_and_survives_a_restart_of_every_worker(site):
    three_steps(site)
    site.release("go")
    first = site.worker()
    run = site.celery("call", "main", "--countdown", 2 * lease()).stdout.strip()
    kill_family(first)
    site.worker(), site.worker()
    view = site.wait(run)
    assert (view.started_at - view.created_at).total_seconds() >= 2 * lease()
    assert counts(site) == [1, 1, 1]


def test_busy_and_idle_workers_and_beat_outlive_a_redis_restart(site, server):
    three_steps(site, lock="x")
    site.write(
        "beat/jobs.toml",
        '[tick]\nevery = "1s"\ncommand = "true"\ncatch_up = "all"\noverlap = "queue"',
    )
    processes = [site.worker("-c1"), site.worker("-c1"), site.beat()]
    run = site.call("main")
    until(lambda: site.marks("analyze") and site.runs("tick"))
    server.kill()
    site.release("go")  # the step ends while there is nowhere to record it
    time.sleep(lease() + 1)
    server.start()
    restarted = time.time()
    assert (site.wait(run).output, counts(site)) == (3, [1, 1, 1])
    until(
        lambda: any(
            x.state == "succeeded" and x.slot.timestamp() > restarted for x in site.runs("tick")
        )
    )
    slots = [int(each.slot.timestamp()) for each in site.runs("tick")]
    assert slots == list(range(slots[0], slots[-1] + 1))
    assert [process.poll() for process in processes] == [None] * 3
    until(lambda: "2 nodes online" in site.celery("status", status=None).stdout)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_step_that_kills_its_process_fails_at_the_cap_with_the_reason(site, kind):
    site.flows(f"""
        @step(max_crashes=3)
        {kind} poison():
            mark("poison")
            os.kill(os.getpid(), signal.SIGSEGV)

        main = flow("main", poison.s())
    """)
    worker = site.worker()
    error = site.wait(site.call("main"), "failed").error
    assert "3 times" in error
    assert "SIGSEGV" in error
    assert (len(site.marks("poison")), worker.poll()) == (3, None)


def test_a_chords_body_runs_once_or_the_run_fails_whatever_befalls_a_branch(site):
    site.flows("""
        @step(time_limit=1)
        def part(fate):
            if fate == "hangs":
                time.sleep(600)
            if fate == "dies" and current_run().attempt == 1:
                os._exit(0)
            return fate

        @step
        def body(parts):
            mark("body")
            return parts

        mended = flow("mended", chord([part.s("fine"), part.s("dies")], body.s()))
        doomed = flow("doomed", chord([part.s("fine"), part.s("hangs")], body.s()))
    """)
    site.worker()
    mended, doomed = site.call("mended"), site.call("doomed")
    assert site.wait(mended).output == ["fine", "dies"]
    assert "TimeLimitExceeded" in site.wait(doomed, "failed").error
    assert len(site.marks("body")) == 1


def test_a_failure_deep_in_a_chord_ends_the_run_skips_dependants_and_is_handled_once(site):
    site.flows("""
        @step
        def work(x=None, fails=False):
            if fails:
                raise ValueError("deep")

        @step
        def handler(request, error, traceback):
            mark("handler", repr(error))

        def branch_():
            return work.s() | work.s(fails=True) | work.s()

        main = flow("main", chord([branch_(), branch_()], work.s()).on_error(handler.s()))
    """)
    site.worker()
    view = site.wait(site.call("main"), "failed")
    assert [detail for _, _, detail in site.marks("handler")] == ["ValueError('deep')"]
    assert [view.steps[n].state for n in (2, 5, 6)] == ["skipped"] * 3


def test_quick_steps_claimed_together_do_not_wait_behind_one_that_turns_slow(site):
    site.flows("""
        @step
        def item(n):
            if n == 1000:
                hold("go")
            return n

        main = flow("main", each(item.s()))
    """)
    site.worker("-c2")
    run = site.call("main", list(range(2000)))
    until(lambda: sum(each.state == "succeeded" for each in site.show(run).steps) == 1999)
    site.release("go")
    view = site.wait(run)
    assert (view.output, {each.attempts for each in view.steps}) == (list(range(2000)), {1})


def test_term_lets_the_step_in_hand_finish_and_takes_no_other(site):
    three_steps(site)
    worker = site.worker()
    run = site.call("main")
    until(lambda: site.marks("analyze"))
    members = family(worker)
    worker.terminate()
    time.sleep(lease() + 1)  # its lease must hold while it drains
    site.release("go")
    assert worker.wait(30) == 0
    assert [each.state for each in site.show(run).steps] == ["succeeded", "succeeded", "queued"]
    until(lambda: not any(alive(each.pid) for each in members))


def test_term_is_not_lost_while_an_executor_checks_its_memory(site):
    site.flows("""
        from duly.worker import memory

        @step
        def work():
            mark("work")
            memory.needs_recycling = lambda _: bool(signal.raise_signal(signal.SIGTERM))
            time.sleep(0.01)

        flow("main", work.s())
    """)
    site.worker()
    site.wait(site.call("main"))
    until(lambda: not alive(site.marks("work")[0][0]))


STAGES = """
@step
def release(value):
    mark("release")

@step(undo=release)
def book():
    mark("book")
    return "trip"

@step
def is_dear(value):
    mark("is_dear")
    hold("is_dear")
    return True

@step
def quote(value):
    mark("quote")
    hold("quote")
    return value

@step
def pay(value):
    mark("pay", value)
    raise ValueError("declined")

@step
def slow_release(value):
    mark("slow_release")
    hold("slow_release")

quoting = flow("quoting", quote.s())
asking = quoting.s() | approval() | sleep(2).set(undo=slow_release.s())
main = flow("main", book.s() | branch(is_dear.s(), asking) | pay.s())
"""


def test_a_flow_of_every_kind_of_node_survives_a_restart_of_everything_at_each_stage(site, server):
    site.flows(STAGES)
    workers = [site.worker("-c1")]

    def restart_everything():
        kill_family(workers.pop())
        server.kill()
        server.start()
        workers.append(site.worker("-c1"))

    def restart_during(name):
        until(lambda: site.marks(name))
        restart_everything()
        until(lambda: len(site.marks(name)) == 2)
        site.release(name)

    run = site.call("main")
    restart_during("is_dear")
    restart_during("quote")
    until(lambda: site.json("inbox"))
    restart_everything()
    site.duly("approve", run, "--edit", "cheaper trip")
    restart_everything()
    restart_during("slow_release")
    assert site.wait(run, "failed").error == "ValueError: declined"
    assert [detail for _, _, detail in site.marks("pay")] == ["cheaper trip"]
    assert [len(site.marks(name)) for name in ("book", "is_dear", "quote", "release")] == [
        1,
        2,
        2,
        1,
    ]


def test_a_crash_while_sending_puts_one_item_in_the_inbox_and_sends_nothing_more(site):
    site.flows("""
        def send():
            mark("sent")
            os.kill(os.getpid(), signal.SIGKILL)

        main = flow("main", step(lambda: current_run().once("hello", send), name="greet").s())
    """)
    site.worker()
    run = site.call("main")
    [item] = until(lambda: site.json("inbox"))
    site.duly("reject", item["id"])
    site.wait(run)
    assert (item["kind"], len(site.marks("sent"))) == ("effect", 1)


def test_steps_that_were_quick_and_are_now_slow_are_each_recorded_before_the_next_starts(site):
    site.flows("""
        @step
        def item(n):
            if n >= 500:
                mark("slow", n)
                time.sleep(0.03)
            if n == 510 and current_run().attempt == 1:
                os.kill(os.getpid(), signal.SIGKILL)

        main = flow("main", each(item.s()))
    """)
    site.worker("-c1")
    site.wait(site.call("main", list(range(520))))
    assert sorted(int(n) for _, _, n in site.marks("slow")) == sorted([*range(500, 520), 510])
