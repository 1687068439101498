"""The steps that run a job's shell lines: its `command`, and its `when` and `hydrate` gates."""

from duly.celery.steps import step
from duly.errors import Skip
from duly.runtime import sampling
from duly.runtime.commands import OUTPUT_CHARACTERS, Command, CommandFailed, run
from duly.runtime.context import current_attempt
from duly.stages.capsules import enclosed


@step(name="duly.command")
def command(spec: Command, in_capsule: bool = False) -> str:
    ending = run(enclosed(spec) if in_capsule else spec)
    ending.check("The command")
    return ending.output + f"\n[{ending.cut:,} more characters left out]" * bool(ending.cut)


@step(name="duly.when")
def when(spec: Command) -> None:
    """Only a silent exit 1 means no work. A check that is broken says something, and must fail."""
    ending = run(spec)
    if ending.status == 1 and not ending.output.strip() and not ending.complaint:
        raise Skip("its `when` check found no work")
    ending.check("The `when` check")


@step(name="duly.hydrate")
def hydrate(spec: Command) -> str:
    ending = run(spec)
    ending.check("The `hydrate` command")
    if ending.cut:  # the work would take part of the data for all of it
        raise CommandFailed(
            f"The `hydrate` command printed more than {OUTPUT_CHARACTERS:,} characters. "
            "Have it print less, or a path."
        )
    if not ending.output.strip():
        raise Skip("its `hydrate` command printed nothing")
    return sampling.first_of_text(current_attempt(), ending.output)
