"""Jobs whose runs are in `format_1_jobs.json` and `format_1.jsonl.gz`, and the script that stored them.

It was run with commit 3cbd07a of duly and an empty server, in an empty folder:

    python - redis://127.0.0.1:PORT < stored_jobs.py > format_1_jobs.json

It also needs `stored_program.py` on the path. The other file is what it left in `.duly/archive`.
"""

import json
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

from duly import flow, sleep, step

FIRST_SLOT = datetime(2027, 1, 1, tzinfo=UTC)
REDBEAT = SimpleNamespace(key_prefix="redbeat:", schedule_key="redbeat::schedule")
FILES = {
    "policies/tries.toml": '[on_failure.patient]\ntries = 4\ndelay = "1h"\nbackoff = 3\nthen = "review"',
    "beat/jobs.toml": """
[flaky]
cron = "@daily"
command = "test -e mended && echo done"
on_failure = "patient"
report = false

[then]
after = "flaky"
command = "cat"
on_failure = "retry"
lock = "shop"
report = false

[slow]
cron = "0,1 0 * * *"
flow = "naps"
overlap = "queue"
report = false

[old]
command = "test -e mended && echo again"
lock = "shop"
report = false
""",
}


def define():
    limited = step(lambda: "woke", name="limited", rate_limit="1/h")
    flow("naps", sleep("30m") | limited.si())
    return flow("rated", limited.si())


def write_files(root):
    for name, text in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)


def store(kit):
    from duly.archive import Archive
    from duly.jobs.catalogue import Catalogue
    from duly.jobs.clock import Clock
    from duly.ledger.archiving import Archiver

    kit.now, rated = FIRST_SLOT - timedelta(minutes=5), define()
    ledger, catalogue = kit.ledger, Catalogue.read(kit.engine)
    assert kit.show(ledger.runs.submit(catalogue.launch("old"), "archived")).state == "failed"
    archiver = Archiver(ledger.link, ledger.values, Archive.under(Path.cwd()).folder)
    assert archiver.move(kit.now.timestamp(), 1e9, "format_1", None, sound=True).deleted == 1
    (clock := Clock(kit.engine, REDBEAT)).publish(catalogue)
    kit.now = FIRST_SLOT + timedelta(seconds=30)
    for _ in range(2):
        _, now, due, _ = clock.timetable.look(10)
        clock.fire(due, now)
        kit.advance(60)
    for name in ("first", "limited"):
        rated.apply_async(task_id=name)
    kit.advance(0)


if __name__ == "__main__":
    from stored_program import commands

    from duly.testing.kit import Kit

    write_files(Path.cwd())
    with Kit(url=sys.argv[1]) as kit:
        store(kit)
        lines = (json.dumps(x, ensure_ascii=False) for x in commands(kit.ledger.link))
        print("[\n" + ",\n".join(lines) + "\n]")
