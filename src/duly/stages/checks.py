"""The `verify` stage. Every check is run, and each one's result is kept with the step."""

import asyncio
import hashlib
import inspect
import json
import re
import time
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kombu.utils.imports import symbol_by_name
from pydantic_core import to_json

from duly.celery.steps import step
from duly.errors import DulyError, Final
from duly.ledger import Record, outputs
from duly.policies.prompts import with_slot
from duly.policies.silence import is_silent
from duly.policies.stages import CHECKS, Check
from duly.runtime import commands
from duly.runtime.commands import Command
from duly.runtime.context import current_attempt, current_run
from duly.secrets import storable
from duly.stages import findings
from duly.stages.capsules import Capsule, current_capsule
from duly.stages.run_info import RunInfo, used_a_model

STEP = findings.VERIFY
_CLOCKS_DIFFER = 2  # seconds, by which a file's time may trail the clock


class CheckFailed(DulyError):
    """A job's output did not pass its `verify`."""


@step(name=STEP)
def verify(checks: list[Check], shell: Command, tz: str, in_capsule: bool = False) -> list[Record]:
    capsule = current_capsule() if in_capsule else None
    shell = shell.model_copy(update=capsule.options(shell.env)) if capsule else shell
    trial = _Trial(RunInfo.current(tz), capsule, shell, current_run().value)
    listed = [(check, kind) for check in checks for kind in CHECKS if getattr(check, kind)]
    found: dict[int, str | None] = {}
    # `unique` goes last, since only an output that passes is remembered.
    for place, (check, kind) in sorted(enumerate(listed), key=lambda x: x[1][1] == "unique"):
        found[place] = getattr(trial, kind)(getattr(check, kind))
        trial.has_failed |= bool(found[place])
    results = [_result(*listed[place], fault) for place, fault in sorted(found.items())]
    if faults := [f"{x['name']}: {x['detail']}" for x in results if not x["passed"]]:
        attempt = current_attempt()
        attempt.context.client.checkpoint(attempt.claim, findings.RESULTS, to_json(results))
        raise CheckFailed(f"{len(faults)} of {len(results)} checks failed. {'; '.join(faults)}")
    return results


def _result(check: Check, kind: str, fault: str | None) -> Record:
    own = {"command": check.command, "unique": "not an earlier output"}.get(kind)
    label = own or f"{kind.replace('_', ' ')} {getattr(check, kind)}"
    if check.name:
        alone = sum(bool(getattr(check, other)) for other in CHECKS) == 1
        label = check.name if alone else f"{check.name}: {label}"
    detail = fault and storable(fault, 500)
    return {"name": storable(label, 200), "passed": not fault, "detail": detail}


@dataclass
class _Trial:
    """Each kind of check returns what is wrong, or None."""

    run_info: RunInfo
    capsule: Capsule | None
    shell: Command
    output: Any
    has_failed: bool = False

    @property
    def _folder(self) -> Path:
        return Path(self.shell.cwd or ".").expanduser()

    def command(self, line: str) -> str | None:
        try:
            commands.run(self.shell.model_copy(update={"line": line})).check("it")
        except commands.CommandFailed as error:
            return str(error)
        return None

    def python(self, path: str) -> str | None:
        """Only a true answer passes: a function that ends in a search gives None for no match."""
        try:
            function = symbol_by_name(path)
        except Exception as error:  # new work would fare no better
            raise Final(f"The check {path!r} cannot be imported: {error}") from None
        try:
            with chdir(self._folder):
                answer = function(self.output)
                answer = asyncio.run(answer) if inspect.iscoroutine(answer) else answer
        except Exception as error:
            return f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(answer, str):
            return f"it returned {answer!r}, and not True"
        return None if answer else f"it returned {answer!r}"

    def file(self, name: str) -> str | None:
        """What an earlier run has left proves nothing about this one."""
        path = self._folder / Path(with_slot(name, self.run_info.slot)).expanduser()
        if not path.is_file():
            return f"there is no file {path}"
        if not (status := path.stat()).st_size:
            return f"{path} is empty"
        if self.capsule and self.capsule.is_as_on_base(path):
            return f"{name} is as it was on {self.capsule.base}"
        # By the ledger's clock and by this host's, in case the two are far apart.
        began = min(
            self.run_info.run["started"] / 1000, time.time() - self.run_info.seconds_running()
        )
        fresh = status.st_ctime >= began - _CLOCKS_DIFFER
        return None if fresh else f"{path} was last written before this run began"

    def fail_pattern(self, pattern: str) -> str | None:
        text = self.output if isinstance(self.output, str) else to_json(self.output).decode()
        text = text.replace("\r\n", "\n")
        if not (found := re.search(pattern, text, re.MULTILINE)):
            return None
        line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
        return f"the output says: {line}"

    def unique(self, window: float) -> str | None:
        """Spacing and the order of keys make no output new. Saying nothing twice is no repeat."""
        from_model = used_a_model(self.run_info.ledger, self.run_info.run)
        if is_silent(output := self.output, from_model=from_model):
            return None
        same = " ".join(output.split()) if isinstance(output, str) else output
        digest = hashlib.sha256(json.dumps(same, sort_keys=True).encode()).hexdigest()[:32]
        run, keep = self.run_info.run, None if self.run_info.is_trial or self.has_failed else window
        earlier = outputs.earlier(self.run_info.ledger.link, run["name"], run["id"], digest, keep)
        return earlier and f"run {earlier} gave the same output"
