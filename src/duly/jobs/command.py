"""The steps that run a job's shell lines: its `command`, and its `when` and `hydrate` gates."""

from duly.celery.steps import step
from duly.errors import Skip
from duly.runtime import sampling
from duly.runtime.commands import Command, run
from duly.runtime.context import current_attempt
from duly.stages.capsules import enclosed


@step(name="duly.command")
def command(spec: Command, in_capsule: bool = False, is_data: bool = False) -> str:
    """Output that `is_data` goes to a check or another job. The rest is only shown to people."""
    current_attempt().conceals = True
    ending = run(enclosed(spec) if in_capsule else spec)
    ending.check("The command")
    if not is_data:
        return ending.for_people()
    ending.check_size("The command")
    ending.check_text("The command")
    return ending.output


@step(name="duly.when")
def when(spec: Command) -> None:
    """Only a silent exit 1 means no work. A check that is broken says something, and must fail."""
    ending = run(spec)
    if ending.status == 1 and _is_blank(ending.output) and not ending.complaint:
        raise Skip("its `when` check found no work")
    ending.check("The `when` check")


@step(name="duly.hydrate")
def hydrate(spec: Command) -> str:
    current_attempt().conceals = True
    ending = run(spec)
    for check in (ending.check, ending.check_size, ending.check_text):
        check("The `hydrate` command")
    if _is_blank(ending.output):
        raise Skip("its `hydrate` command printed nothing")
    return sampling.first_of_text(current_attempt(), ending.output)


def _is_blank(output: str) -> bool:
    return not output.removeprefix("\ufeff").strip()
