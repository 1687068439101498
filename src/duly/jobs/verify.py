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
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from duly.celery.steps import step
from duly.errors import DulyError, Final
from duly.jobs import outputs
from duly.jobs.command import in_own_folder
from duly.jobs.extensions import WorkFolder
from duly.jobs.run_info import RunInfo, used_a_model, with_slot
from duly.jobs.silence import is_silent
from duly.jobs.stage_names import CHECK_RESULTS, VERIFY
from duly.jobs.stage_options import CHECKS, Check
from duly.secrets import storable
from duly.worker import commands
from duly.worker.commands import Command
from duly.worker.context import current_attempt, current_run

_CLOCK_SKEW = 2  # seconds, by which a file's time may be behind the clock


class CheckResult(TypedDict):
    name: str
    passed: bool
    detail: str | None


class CheckFailed(DulyError):
    """A job's output did not pass its `verify`."""


@step(name=VERIFY)
def verify(
    checks: list[Check], shell: Command, tz: str, in_capsule: bool = False
) -> list[CheckResult]:
    shell, folder = in_own_folder(shell) if in_capsule else (shell, None)
    checker = _Checker(RunInfo.current(tz), folder, shell, current_run().value)
    listed = [(check, kind) for check in checks for kind in CHECKS if getattr(check, kind)]
    found: dict[int, str | None] = {}
    # `unique` goes last, since only an output that passes is remembered.
    for index, (check, kind) in sorted(enumerate(listed), key=lambda x: x[1][1] == "unique"):
        found[index] = getattr(checker, kind)(getattr(check, kind))
        checker.has_failed |= bool(found[index])
    results = [_result(*listed[index], fault) for index, fault in sorted(found.items())]
    if faults := [f"{x['name']}: {x['detail']}" for x in results if not x["passed"]]:
        attempt = current_attempt()
        attempt.context.client.checkpoint(attempt.claim, CHECK_RESULTS, to_json(results))
        raise CheckFailed(f"{len(faults)} of {len(results)} checks failed. {'; '.join(faults)}")
    return results


def _result(check: Check, kind: str, fault: str | None) -> CheckResult:
    own = {"command": check.command, "unique": "not an earlier output"}.get(kind)
    label = own or f"{kind.replace('_', ' ')} {getattr(check, kind)}"
    if check.name:
        alone = sum(bool(getattr(check, other)) for other in CHECKS) == 1
        label = check.name if alone else f"{check.name}: {label}"
    detail = fault and storable(fault, 500)
    return {"name": storable(label, 200), "passed": not fault, "detail": detail}


@dataclass
class _Checker:
    """Has a method for each kind of check, which returns what is wrong or None."""

    run_info: RunInfo
    own_folder: WorkFolder | None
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
        except Exception as error:  # a retry of the work could not fix this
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
        """The file must be new: one that an earlier run has left does not pass."""
        path = self._folder / Path(with_slot(name, self.run_info.slot)).expanduser()
        if not path.is_file():
            return f"there is no file {path}"
        if not (status := path.stat()).st_size:
            return f"{path} is empty"
        if self.own_folder and self.own_folder.is_as_on_base(path):
            return f"{name} is as it was on {self.own_folder.base}"
        # By the ledger's clock and by this host's, in case the two are far apart.
        began = min(
            self.run_info.run["started"] / 1000, time.time() - self.run_info.seconds_running()
        )
        fresh = status.st_ctime >= began - _CLOCK_SKEW
        return None if fresh else f"{path} was last written before this run began"

    def fail_pattern(self, pattern: str) -> str | None:
        text = self.output if isinstance(self.output, str) else to_json(self.output).decode()
        text = text.replace("\r\n", "\n")
        if not (found := re.search(pattern, text, re.MULTILINE)):
            return None
        line = text[text.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
        return f"the output says: {line}"

    def unique(self, window: float) -> str | None:
        """Whitespace and the order of keys are ignored. A silent output always passes."""
        from_model = used_a_model(self.run_info.ledger, self.run_info.run)
        if is_silent(output := self.output, from_model=from_model):
            return None
        same = " ".join(output.split()) if isinstance(output, str) else output
        digest = hashlib.sha256(json.dumps(same, sort_keys=True).encode()).hexdigest()[:32]
        run, keep = (
            self.run_info.run,
            None if self.run_info.is_dry_run or self.has_failed else window,
        )
        earlier = outputs.earlier(
            self.run_info.ledger.connection, run["name"], run["id"], digest, keep
        )
        return earlier and f"run {earlier} gave the same output"
