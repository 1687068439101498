"""The `report` stage: writes a run's output to a file. Any host can rebuild it from the ledger."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from duly import atomic
from duly.celery.app import current_engine
from duly.celery.steps import step
from duly.config.durations import in_words
from duly.errors import DulyError
from duly.jobs.run_info import STAMP, RunInfo, current_workspace, stage_of, used_a_model, with_slot
from duly.jobs.silence import is_silent
from duly.jobs.stage_names import REPORT
from duly.ledger import Ledger, RunRecord
from duly.ledger.spend import Total
from duly.operations import runs
from duly.secrets import redact
from duly.worker.context import current_attempt

logger = logging.getLogger("duly")
WRITTEN = "duly.written"  # the checkpoint with the digests of the files that a run has written
_MARKDOWN = (".md", ".markdown")
_MOST_DRY_RUNS = 1000  # that are passed over to find a real one


class ReportFailed(DulyError):
    """A report cannot be written where its job asks."""


@dataclass
class Report:
    text: str
    path: str | None  # None if it is only in the ledger
    host: str


@step(name=REPORT)
def report(tz: str, path: str | None = None) -> dict[str, Any] | None:
    """Write the report. Return only its footer, format and place, since the ledger has its text."""
    run_info, claim = RunInfo.current(tz), current_attempt().claim
    output = run_info.ledger.values.shown(claim.run, claim.input)
    if is_silent(output, from_model=used_a_model(run_info.ledger, run_info.run)):
        return None
    default = f"reports/{run_info.run['name']}/{run_info.slot:{STAMP}}.md"
    wanted = Path(with_slot(path, run_info.slot) if path else default).expanduser()
    footer = _footer(run_info) if wanted.suffix.lower() in _MARKDOWN else None
    details = {"footer": footer, "json": wanted.suffix == ".json", "path": None}
    details["host"] = current_attempt().context.app.home
    if run_info.is_dry_run or not (path or current_engine().workspace):
        return details
    try:
        return details | {"path": str(_write(run_info, wanted, _text(output, details).encode()))}
    except OSError as error:
        fault = f"The report {wanted} cannot be written: {error.strerror or error}."
        if path:
            raise ReportFailed(f"{fault} Fix that, and `duly retry` writes it.") from None
        logger.warning("%s It is kept in the ledger.", fault)  # nobody asked for the file
        return details | {"fault": fault}


def find_run(ledger: Ledger, text: str) -> RunRecord:
    """Another job may read a report by its job's name, and must not be given that of a sample."""

    def is_dry(run: RunRecord) -> bool:
        return bool(run.get("sample") or run.get("shadow"))

    if (run := runs.find(ledger, text))["name"] != text or not is_dry(run):
        return run
    return next(filterfalse(is_dry, islice(ledger.history.runs(text), _MOST_DRY_RUNS)), run)


def of(ledger: Ledger, run: str) -> Report | None:
    """Return a run's report, on any host."""
    stage = stage_of(ledger, ledger.runs.get(run) | {"id": run}, REPORT)
    if not stage or not (details := ledger.values.read(run, stage["output"])):
        return None
    text = _text(ledger.values.shown(run, stage["input"]), details)
    return Report(text, details["path"], details["host"])


def as_text(output: object) -> str:
    if isinstance(output, str):
        return output.removeprefix("\ufeff")
    return json.dumps(output, indent=2, ensure_ascii=False)


def _text(output: object, details: dict[str, Any]) -> str:
    text = as_text(output)
    if details["footer"]:
        body = text.rstrip() if isinstance(output, str) else f"```json\n{text}\n```"
        return f"{redact(body)}\n\n---\n{details['footer']}"
    if details["json"] and isinstance(output, str):
        try:
            json.loads(text)
        except ValueError:
            text = json.dumps(text, ensure_ascii=False)
    return redact(text)


def _footer(run_info: RunInfo) -> str:
    spent = Total.of(run_info.run.get("spend", {}))
    models = sorted(_models(run_info.ledger, run_info.run["id"])) if "spend" in run_info.run else []
    cost = "unknown" if spent.cost is None else f"${spent.cost:.{4 if spent.cost else 2}f}"
    cost = f"up to {cost}" if spent.cost and spent.unconfirmed else cost
    runtime = in_words(round(run_info.seconds_running(), 2))
    facts = f"Cost: {cost} · Model: {', '.join(models) or 'none'} · Runtime: {runtime}"
    return facts + _run_marker(run_info)


def _run_marker(run_info: RunInfo) -> str:
    """End the footer with the run's id, and a comment by which a retry knows its own file."""
    shown = redact(run_info.run["id"]).replace("`", "'")
    return f" · Run: `{shown}` <!-- {run_info.short_id} -->\n"


def _models(ledger: Ledger, run: str) -> set[str]:
    own = {use.model for charge in ledger.spend.charges(run) for use in charge.uses}
    return own.union(*(_models(ledger, child) for child in ledger.history.children(run).values()))


def _write(run_info: RunInfo, wanted: Path, data: bytes) -> Path:
    """Write to `wanted` or, if that is not this run's file, add the run's short id to the name."""
    root = current_workspace().root
    first = root / wanted
    second = first.with_stem(f"{first.stem}-{run_info.short_id}")
    # The top folder may be a symlink to another disk. No symlink below it may lead outside.
    if wanted.parts[2:] and not wanted.is_absolute():
        top = (root / wanted.parts[0]).resolve()
        if not first.parent.resolve().is_relative_to(top):
            raise PermissionError(f"a link leads out of {wanted.parts[0]}/")
    first.parent.mkdir(parents=True, exist_ok=True)
    is_own = _is_own_file(run_info, first, data)
    if not is_own and not os.path.lexists(second):
        with suppress(FileExistsError):
            atomic.write(first, data, replace=False)
            return wanted
    atomic.write(chosen := first if is_own else second, data)
    return wanted.with_name(chosen.name)


def _is_own_file(run_info: RunInfo, path: Path, data: bytes) -> bool:
    """Return whether this run wrote the file. Record `data`, so that a retry will know it too."""
    existing = path.read_bytes() if path.is_file() and not path.is_symlink() else None
    if path.suffix.lower() in _MARKDOWN:
        return (existing or b"").endswith(f"<!-- {run_info.short_id} -->\n".encode())
    # With no footer, it is known by its digest, kept under generation 0 to outlast every retry.
    attempt = current_attempt()
    client, claim = attempt.context.client, attempt.claim._replace(input_generation=0)
    written: list[str] = json.loads(client.read_checkpoint(claim, WRITTEN) or b"[]")
    if existing is not None and hashlib.sha256(existing).hexdigest() not in written:
        return False
    written.append(hashlib.sha256(data).hexdigest())
    client.checkpoint(claim, WRITTEN, json.dumps(written).encode())
    return existing is not None
