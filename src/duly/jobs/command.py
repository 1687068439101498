"""The steps that run a job's shell lines: its `command`, and its `when` and `hydrate` gates."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from duly.celery.steps import step
from duly.errors import Final, Skip
from duly.jobs.extensions import WorkFolder, current_folder
from duly.jobs.silence import is_empty, is_silent, lets_agent_sleep
from duly.jobs.state_folder import run
from duly.worker import sampling
from duly.worker.commands import Command
from duly.worker.context import current_attempt, current_run


def in_own_folder(spec: Command) -> tuple[Command, WorkFolder]:
    """Return a command as it runs in the folder that its job's setup has made, and that folder."""
    if not (folder := current_folder()):
        raise Final("This run works in a folder of its own, and the plug-in for that is missing.")
    return spec.model_copy(update=folder.options(spec.env)), folder


@step(name="duly.command")
def command(spec: Command, in_capsule: bool = False, is_data: bool = False) -> str:
    """With `is_data` a program reads the output, which must be whole. Else it may be truncated."""
    current_attempt().hides_secrets = True
    ending = run(in_own_folder(spec)[0] if in_capsule else spec)
    ending.check("The command")
    if not is_data:
        return ending.truncated()
    ending.check_size("The command")
    ending.check_text("The command")
    return ending.output


@step(name="duly.when")
def when(spec: Command) -> None:
    """Exit 1 with no output skips the run. With output, the check itself is broken, and fails."""
    ending = run(spec)
    if ending.status == 1 and _is_blank(ending.output) and not ending.last_error:
        raise Skip("its `when` check found no work")
    ending.check("The `when` check")


@step(name="duly.hydrate")
def hydrate(spec: Command, for_model: bool = False, whole: bool = False) -> str:
    """To a program `[]` may well be news, but a model is not paid to read it.

    With `whole`, a later stage shortens the output for a sample.
    """
    if _is_blank(output := _data(spec, "`hydrate`")):
        raise Skip("its `hydrate` command printed nothing")
    if for_model and is_empty(output):
        raise Skip("its `hydrate` command found nothing")
    return output if whole else sampling.first_of_text(current_attempt(), output)


@step(name="duly.source")
def source(spec: Command, name: str) -> Any:
    """One of several named sources. A JSON list or table joins the others as data, not as text."""
    output = _data(spec, f"`hydrate.{name}`")
    with suppress(ValueError):
        value = from_json(output.removeprefix("\ufeff"), allow_inf_nan=False)
        if isinstance(value, list | dict):
            return value
    return output


def _data(spec: Command, key: str) -> str:
    current_attempt().hides_secrets = True
    ending = run(spec)
    for check in (ending.check, ending.check_size, ending.check_text):
        check(f"The {key} command")
    if lets_agent_sleep(ending.output):
        raise Skip(f"its {key} command said that there is no work")
    return ending.output


@step(name="duly.has_data")
def has_data() -> None:
    """Keep a model from being asked about the empty output of the job before."""
    if is_empty(value := current_run().value) or is_silent(value, from_model=False):
        raise Skip("the job that it runs after put nothing out")


@step(name="duly.recorded_input")
def recorded_input(run: str, value: str) -> Any:
    """Give one of an earlier run's values, for a trial."""
    attempt = current_attempt()
    attempt.hides_secrets = True
    return attempt.context.ledger.values.read(run, value)


def _is_blank(output: str) -> bool:
    return not output.removeprefix("\ufeff").strip()
