"""Ordinary Python works inside a step, and what one step does to its process reaches no other."""

import pytest

from duly.operations import runs
from support import until

BOTH = pytest.mark.parametrize("kind", ["def", "async def"])
LOOK = """
import decimal, logging, socket, sys, sentry_sdk
sentry_sdk.set_tag("shared", "yes")

def look():
    os.umask(umask := os.umask(0))
    return {
        "folder": os.getcwd(), "umask": umask, "timeout": socket.getdefaulttimeout(),
        "env": [os.environ.get("MINE"), subprocess.getoutput("echo $MINE-$HOME")],
        "signal": str(signal.getsignal(signal.SIGUSR1)), "digits": decimal.getcontext().prec,
        "handlers": [len(logging.getLogger(x).handlers) for x in ("", __name__)],
        "tags": dict(sentry_sdk.get_isolation_scope()._tags), "stdout": type(sys.stdout).__name__,
    }

def meddle():
    os.chdir("/"), os.umask(0o777), socket.setdefaulttimeout(1), sentry_sdk.set_tag("user", "ann")
    os.environ["MINE"], decimal.getcontext().prec, sys.stdout = "mine", 2, open(os.devnull, "w")
    del os.environ["HOME"]
    signal.signal(signal.SIGUSR1, print), signal.alarm(1)
    for name in ("", __name__):
        logging.getLogger(name).addHandler(logging.StreamHandler())
"""


def log_of(site, run):
    return [line.text for line in runs.log(site.ledger, runs.find(site.ledger, run))]


@BOTH
def test_no_step_sees_what_another_has_changed(site, kind):
    site.flows(
        f"{LOOK}\n@step(name='looks')\n{kind} looks(): return look()\n"
        f"@step(name='meddles')\n{kind} meddles(): meddle(); return look()\n"
    )
    site.worker("-c1")
    before, meddled, after = (site.wait(site.call(x)).output for x in ("looks", "meddles", "looks"))
    assert after == before
    assert [name for name in before if meddled[name] == before[name]] == []


@pytest.mark.parametrize(
    "change",
    [
        "os.chdir('/')",
        "os.environ['MINE'] = '1'",
        "os.umask(0)",
        "await asyncio.to_thread(os.chdir, '/')",
    ],
)
def test_an_async_step_that_changes_the_process_gets_its_own(site, change):
    site.flows(
        f"""{LOOK}
@step(name="watches", max_crashes=1)
async def watches():
    mark("watching")
    seen = [look()]
    while not Path(__file__).parents[1].joinpath("go").exists():
        await asyncio.sleep(0.005)
        seen += [look()]
    return all(x == seen[0] for x in seen)

@step(name="changes", max_crashes=1)
async def changes():
    mark("changing")
    before = look()
    {change}
    await asyncio.sleep(0.1)
    return look() != before
"""
    )
    site.worker("-c1")
    watcher = site.call("watches")
    until(lambda: site.marks("watching"))
    assert [site.wait(site.call("changes")).output for _ in range(2)] == [True, True]
    site.release("go")
    assert site.wait(watcher).output is True
    assert (len(site.marks("watching")), len(site.marks("changing"))) == (1, 3)


def test_an_async_step_that_is_alone_changes_the_process_without_starting_again(site):
    site.flows("""
        @step(name="moves")
        async def moves():
            mark("moves")
            os.chdir("flows")
            await asyncio.to_thread(hold, "go")
            return Path.cwd().name

        @step(name="stays")
        async def stays():
            return Path.cwd().name
    """)
    site.worker("-c1")
    mover = site.call("moves")
    until(lambda: site.marks("moves"))
    assert site.wait(site.call("stays")).output == "site"
    site.release("go")
    assert (site.wait(mover).output, len(site.marks("moves"))) == ("flows", 1)
    assert site.wait(site.call("stays")).output == "site"


@BOTH
def test_setup_that_a_step_does_once_holds_in_each_of_its_runs(site, kind):
    site.flows(f"""
        import functools, logging, sys

        @functools.cache
        def audit():
            logging.getLogger("audit").addHandler(logging.FileHandler("audit.log"))
            return logging.getLogger("audit")

        @step(name="writes")
        {kind} writes():
            audit().warning("line")
            with open(sys.stdout.fileno(), "w") as own:
                own.write("through its descriptor")

        main = flow("main", writes.si() | writes.si() | writes.si())
    """)
    site.worker("-c1")
    run = site.wait(site.call("main"))
    assert (site.root / "audit.log").read_text() == "line\n" * 3
    assert log_of(site, run.id).count("through its descriptor") == 3


@BOTH
def test_all_that_a_step_writes_is_in_its_own_runs_log(site, kind):
    site.flows(f"""
        import io, logging, multiprocessing, sys, threading
        from concurrent.futures import ThreadPoolExecutor

        KEPT, POOL, AUDIT = sys.stdout, ThreadPoolExecutor(1), logging.getLogger("audit")
        AUDIT.addHandler(logging.StreamHandler()), AUDIT.setLevel("INFO")
        AUDIT.propagate = False

        @step(name="talks")
        {kind} talks(name):
            sys.stdout.reconfigure(encoding="utf-8")
            sys.stdout.buffer.write(f"buffer {{name}}\\n".encode())
            print("kept", name, file=KEPT)
            AUDIT.info("handler %s", name)
            POOL.submit(print, "pool", name).result()
            subprocess.run(["echo", "child", name])
            subprocess.run(["echo", "fileno", name], stdout=sys.stderr)
            os.system(f"echo system {{name}}")
            for kind, word in ((threading.Thread, "thread"), (multiprocessing.Process, "fork")):
                (other := kind(target=print, args=(word, name))).start()
                other.join()
            with multiprocessing.Pool(1) as pool:
                pool.apply(logging.warning, [f"forked pool {{name}}"])
            subprocess.Popen(f"sleep 0.3; echo left by {{name}}", shell=True)

        @step(name="wraps")
        {kind} wraps():
            sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
            print("never flushed")
    """)
    worker = site.worker("-c1")
    ways = ["buffer", "kept", "handler", "pool", "child", "fileno", "system", "thread", "fork"]
    ways += ["forked pool"]
    for name in ("one", "two"):
        run = site.wait(site.call("talks", name)).id
        assert sorted(log_of(site, run)) == sorted(f"{way} {name}" for way in ways)
    until(lambda: "left by two" in worker.log.read_text())
    assert "handler two" in worker.log.read_text()
    assert log_of(site, site.wait(site.call("wraps")).id) == ["never flushed"]


@BOTH
@pytest.mark.parametrize("ending", ["return 'child'", "sys.exit(0)", "raise KeyError"])
def test_a_fork_never_answers_for_its_step(site, kind, ending):
    site.flows(f"""
        import sys

        @step(name="forks")
        {kind} forks():
            if not (child := os.fork()):
                {ending}
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """)
    site.worker("-c1")
    assert site.wait(site.call("forks")).output == int("raise" in ending)


def test_a_step_that_blocks_the_loop_makes_no_other_time_out(site):
    site.flows("""
        async def until_blocked():
            mark("waiting")
            while not Path("blocked").exists():
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.1)

        @step(name="limited", time_limit=3)
        async def limited():
            await until_blocked()

        @step(name="impatient")
        async def impatient():
            await asyncio.wait_for(until_blocked(), 3)

        @step(name="blocks")
        async def blocks():
            await asyncio.sleep(0.1)
            Path("blocked").touch()
            time.sleep(3.2)

        main = flow("main", group(limited.s(), impatient.s(), blocks.s()))
    """)
    site.worker("-c1")
    run = site.wait(site.call("main"))
    assert {x.name: x.attempts for x in run.steps} == {
        "limited": 1,
        "impatient": 2,
        "blocks": 1,
    }


def test_a_thread_that_crashes_the_loop_fails_only_its_own_step(site):
    site.flows("""
        import ctypes

        @step(name="bystander", max_crashes=1)
        async def bystander():
            mark("waiting")
            await asyncio.to_thread(hold, "go")

        @step(name="crashes", max_crashes=1)
        async def crashes():
            await asyncio.to_thread(lambda: (time.sleep(0.3), ctypes.string_at(0)))
    """)
    site.worker("-c2")
    bystander = site.call("bystander")
    until(lambda: site.marks("waiting"))
    assert site.wait(site.call("crashes"), "failed").error.startswith("WorkerLostError")
    site.release("go")
    site.wait(bystander)


@pytest.mark.parametrize(
    "leak", ["b'x' * (200 * 2**20)", "[os.dup(1) for _ in range(int(LIMIT * 0.6))]"]
)
def test_a_process_that_a_step_has_used_up_is_replaced_before_the_next(site, leak):
    site.env["DULY_MAX_STEP_MEMORY_BYTES"] = str(400 * 2**20)
    site.flows(f"""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT := 512, LIMIT))
        KEPT = []
        leaks = step(lambda: KEPT.append({leak}) or len(KEPT), name="leaks", max_crashes=1)
        main = flow("main", leaks.si() | leaks.si() | leaks.si())
    """)
    site.worker("-c1")
    assert [x.output for x in site.wait(site.call("main")).steps] == [1, 1, 1]
