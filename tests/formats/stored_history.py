"""Flows whose runs are in `format_1_backup.tar.gz`, and the script that stored them.

It was run with commit 3cbd07a of duly and an empty server, in a folder that `duly init` had made:

    DULY_REDIS_URL=redis://127.0.0.1:PORT python - < stored_history.py
    DULY_REDIS_URL=redis://127.0.0.1:PORT duly backup format_1_backup.tar && gzip format_1_backup.tar
"""

import os
from datetime import UTC, datetime
from pathlib import Path

from duly import each, flow, record_spend, sleep, step
from duly.testing.kit import Kit

STORED_AT = datetime(2027, 1, 1, tzinfo=UTC)
BROKEN = set()


def define():
    @step(name="echo")
    def echo(value):
        print("saw", str(value)[:5])
        return value

    @step(name="plan")
    def plan(text):
        record_spend(0.25, "speech")
        return flow("inner", echo.s()).si(text) | flaky.s()

    @step(name="flaky")
    def flaky(text):
        if text[0] in BROKEN:
            raise ValueError(f"not yet: {text[0]}")
        return text

    flows = [
        flow("outer", plan.s()),
        flow("wide", each(echo.s())),
        flow("naps", sleep("30d") | echo.s()),
    ]
    return {each.name: each for each in flows}


def store(kit):
    from duly.archive import Archive
    from duly.ledger.archiving import Archiver

    ledger, flows, kit.now = kit.ledger, define(), STORED_AT
    ledger.archive.folder = Archive.under(Path.cwd()).folder
    archiver = Archiver(ledger.link, ledger.values, ledger.archive.folder)

    def archive(day):
        kit.advance("1h")
        while archiver.move(kit.now.timestamp() - 600, 1e9, day, None, sound=True).deleted:
            pass

    BROKEN.update("bc")
    for name, letter in {"large": "é", "retried": "b", "failed": "c"}.items():
        flows["outer"].apply_async([letter * 3000], task_id=name)
    flows["wide"].apply_async([list(range(300))], task_id="wide")
    flows["naps"].apply_async(["later"], task_id="open")
    archive("2027-01-02")
    BROKEN.remove("b")
    ledger.runs.retry("retried")
    archive("2027-01-01")  # so that its later copy is read first
    flows["outer"].apply_async(["c"], task_id="recent")
    kit.advance(0)


if __name__ == "__main__":
    with Kit(url=os.environ["DULY_REDIS_URL"]) as kit:
        store(kit)
