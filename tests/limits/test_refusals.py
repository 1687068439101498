"""Ten times each limit is refused by a process that has little memory and CPU time to do it in."""

# The caps are far above what a refusal takes, and far below what accepting the input would.
CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (900 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import workers
from duly.jobs.current import job_registry
from duly.errors import UsageError
from duly.operations import runs
from duly.operations.deployment import Deployment
from duly.testing.kit import Kit
from flows.main import *

def nested(depth):
    canvas = echo.s()
    for _ in range(depth):
        canvas = each(canvas)
    return canvas

def jobs(count):
    with open("beat/many.toml", "w") as file:
        file.writelines(f'[j{n}]\\ncommand = "true"\\n' for n in range(count))
    return job_registry(Deployment()).problems

with Kit(url=os.environ["DULY_REDIS_URL"]) as kit:
    for case in sys.argv[1:]:
        try:
            print(repr(eval(case))[:400])
        except UsageError as error:
            print(repr(error)[:400])
"""
CASES = {
    "echo.delay('x' * 160 * 2**20)": "DULY_MAX_VALUE_BYTES",
    "kit.run(text, 160 * 2**20).error": "DULY_MAX_VALUE_BYTES",
    "kit.run(fan, 5_000_000).error": "DULY_MAX_EACH_ITEMS",
    "flow('deep', nested(1000))": "DULY_MAX_CANVAS_DEPTH",
    "flow('deeper', nested(101))": "DULY_MAX_CANVAS_DEPTH",
    "runs.emit(kit.ledger, 'e', 'x' * 10 * 2**20)": "DULY_MAX_EVENT_BYTES",
    "jobs(1_000_000)": "DULY_MAX_JOBS",
    "echo.apply_async([1], task_id='x' * 10**6)": "1 to 200 printable",
}


def test_each_limit_refuses_under_a_cap_on_memory_and_time_and_names_its_setting(site):
    site.flows("""
        echo = step(lambda value: value, name="echo")
        text = step(lambda size: "x" * size, name="text")
        fan = flow("fan", step(lambda count: [0] * count, name="zeros").s() | each(echo.s()))
    """)
    lines = site.python("-c", CAPPED, *CASES).stdout.splitlines()
    for line, (case, setting) in zip(lines, CASES.items(), strict=True):
        assert setting in line, case
