"""The `report` stage: a run's output as a file. The ledger has all that it was made from."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from duly import atomic
from duly.celery import registry
from duly.celery.steps import step
from duly.errors import DulyError
from duly.ledger import Ledger
from duly.ledger.spend import Total
from duly.policies.durations import in_words
from duly.policies.prompts import with_slot
from duly.policies.silence import is_silent
from duly.runtime.context import current_attempt
from duly.secrets import redact
from duly.stages import findings
from duly.stages.run_info import STAMP, RunInfo, here, stage_of, used_a_model

logger = logging.getLogger("duly")
STEP, _WRITTEN = findings.REPORT, "duly.written"
_MARKDOWN = (".md", ".markdown")


class ReportFailed(DulyError):
    """A report cannot be written where its job asks."""


@dataclass
class Report:
    text: str
    path: str | None  # None if it is only in the ledger
    host: str


@step(name=STEP)
def report(tz: str, path: str | None = None) -> dict[str, Any] | None:
    """Return what makes the report out of the step's input, so that no text is stored twice."""
    run_info, claim = RunInfo.current(tz), current_attempt().claim
    output = run_info.ledger.values.shown(claim.run, claim.input)
    if is_silent(output, from_model=used_a_model(run_info.ledger, run_info.run)):
        return None
    usual = f"reports/{run_info.run['name']}/{run_info.slot:{STAMP}}.md"
    wanted = Path(with_slot(path, run_info.slot) if path else usual).expanduser()
    footer = _footer(run_info) if wanted.suffix.lower() in _MARKDOWN else None
    made = {"footer": footer, "json": wanted.suffix == ".json", "path": None}
    made["host"] = current_attempt().context.program.home
    if run_info.is_trial or not (path or registry.current_engine().workspace):
        return made
    try:
        return made | {"path": str(_write(run_info, wanted, _text(output, made).encode()))}
    except OSError as error:
        fault = f"The report {wanted} cannot be written: {error.strerror or error}."
        if path:
            raise ReportFailed(f"{fault} Fix that, and `duly retry` writes it.") from None
        logger.warning("%s It is kept in the ledger.", fault)  # nobody asked for the file
        return made | {"fault": fault}


def of(ledger: Ledger, run: str) -> Report | None:
    """Return a run's report, on any host."""
    stage = stage_of(ledger, ledger.runs.get(run) | {"id": run}, STEP)
    if not stage or not (made := ledger.values.read(run, stage["output"])):
        return None
    return Report(_text(ledger.values.shown(run, stage["input"]), made), made["path"], made["host"])


def as_text(output: Any) -> str:
    if isinstance(output, str):
        return output.removeprefix("\ufeff")
    return json.dumps(output, indent=2, ensure_ascii=False)


def _text(output: Any, made: dict[str, Any]) -> str:
    text = as_text(output)
    if made["footer"]:
        body = text.rstrip() if isinstance(output, str) else f"```json\n{text}\n```"
        return f"{redact(body)}\n\n---\n{made['footer']}"
    if made["json"] and isinstance(output, str):
        try:
            json.loads(text)
        except ValueError:
            text = json.dumps(text, ensure_ascii=False)
    return redact(text)


def _footer(run_info: RunInfo) -> str:
    spent = Total.of(run_info.run.get("spend", {}))
    models = sorted(_models(run_info.ledger, run_info.run["id"])) if "spend" in run_info.run else []
    cost = "unknown" if spent.cost is None else f"${spent.cost:.{4 if spent.cost else 2}f}"
    runtime = in_words(round(run_info.seconds_running(), 2))
    facts = f"Cost: {cost} · Model: {', '.join(models) or 'none'} · Runtime: {runtime}"
    return facts + _signature(run_info)


def _signature(run_info: RunInfo) -> str:
    """End the footer with the run's id, which is a caller's text, and a mark to know it by."""
    shown = redact(run_info.run["id"]).replace("`", "'")
    return f" · Run: `{shown}` <!-- {run_info.mark} -->\n"


def _models(ledger: Ledger, run: str) -> set[str]:
    own = {use.model for charge in ledger.spend.charges(run) for use in charge.uses}
    return own.union(*(_models(ledger, child) for child in ledger.spend.children(run).values()))


def _write(run_info: RunInfo, wanted: Path, data: bytes) -> Path:
    """Write under the wanted name, unless another has it: then under one with the run's mark."""
    root = here().root
    first = root / wanted
    second = first.with_stem(f"{first.stem}-{run_info.mark}")
    # The top folder may be the owner's link to another disk. No link below it may lead out.
    if wanted.parts[2:] and not wanted.is_absolute():
        top = (root / wanted.parts[0]).resolve()
        if not first.parent.resolve().is_relative_to(top):
            raise PermissionError(f"a link leads out of {wanted.parts[0]}/")
    first.parent.mkdir(parents=True, exist_ok=True)
    is_own = _recognise(run_info, first, data)
    if not is_own and not os.path.lexists(second):
        with suppress(FileExistsError):
            atomic.write(first, data, replace=False)
            return wanted
    atomic.write(chosen := first if is_own else second, data)
    return wanted.with_name(chosen.name)


def _recognise(run_info: RunInfo, path: Path, data: bytes) -> bool:
    """Return whether this run wrote the file, and see to it that a rerun can tell of `data`."""
    there = path.read_bytes() if path.is_file() and not path.is_symlink() else None
    if path.suffix.lower() in _MARKDOWN:
        return there is not None and there.endswith(f"<!-- {run_info.mark} -->\n".encode())
    # With no footer, its digest goes into the ledger first, where no retry forgets it.
    attempt = current_attempt()
    client, claim = attempt.context.client, attempt.claim._replace(era=0)
    written: list[str] = json.loads(client.recall(claim, _WRITTEN) or b"[]")
    if there is not None and hashlib.sha256(there).hexdigest() not in written:
        return False
    written.append(hashlib.sha256(data).hexdigest())
    client.checkpoint(claim, _WRITTEN, json.dumps(written).encode())
    return there is not None
