"""`duly doctor`: checks that look for faults in a deployment, and say how to fix each."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from duly.errors import DulyError
from duly.operations.deployment import Deployment
from duly.plugins import ExtensionPoint

Level = Literal["ok", "warning", "error"]


@dataclass
class Finding:
    """One line of the report. If any is an error, `duly doctor` exits with status 1."""

    check: str  # the subject, in a word
    level: Level
    message: str
    fix: str | None = None

    def __post_init__(self) -> None:
        if self.level not in get_args(Level):
            raise ValueError(f"a finding's level is ok, warning or error, and not {self.level!r}")


Findings = Iterator[Finding]


@dataclass(frozen=True)
class Check:
    """A plug-in lists these in `checks.py`, as `CHECKS = [Check("printer", check_printer)]`.

    `run` yields any number of findings, and must change nothing. An exception becomes an
    error under `name`. Checks run by `order`, lowest first: job files are checked at
    10, the connection to the ledger at 20, and its server and the processes from 60 on.
    """

    name: str
    run: Callable[[Deployment], Findings]
    order: int = 50


CHECKS = ExtensionPoint[Check]("checks", "CHECKS", Check)


def doctor(deployment: Deployment) -> list[Finding]:
    findings: list[Finding] = []
    for check in sorted(CHECKS.items, key=lambda check: check.order):
        try:
            findings += check.run(deployment)
        except DulyError as error:
            # One cause, such as a server that is down, fails many checks. Report it once.
            if all(str(error) != finding.message for finding in findings):
                findings.append(Finding(check.name, "error", str(error)))
        except Exception as error:
            findings.append(Finding(check.name, "error", CHECKS.describe_failure(check, error)))
    return findings
