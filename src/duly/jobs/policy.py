"""A job as its author writes it: a trigger, the work, and the policies between them."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from duly.config.durations import TimeLimit
from duly.config.extensible import Extensible
from duly.config.needs import Needs
from duly.config.schedules import Schedule
from duly.config.settings import Keep
from duly.graph.semaphores import Name, Template
from duly.graph.tags import Tags
from duly.jobs.stage_options import StageOptions
from duly.plugins import ExtensionPoint
from duly.schedule.slots import CatchUp

Overlap = Literal["skip", "queue", "replace", "allow"]


def _line(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("it must be a shell line, not empty and without NUL characters")
    return text


Line = Annotated[str, AfterValidator(_line)]


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


class JobPolicy(Extensible, Schedule, StageOptions):
    """A plug-in adds keys with a subclass, which its `settings.py` lists in `JOB_OPTIONS`."""

    work_keys: ClassVar[tuple[str, ...]] = ("command", "flow")  # a job has exactly one
    # Keys that give a job a trigger which supplies its input, each with a description to format.
    trigger_keys: ClassVar[Mapping[str, str]] = {}
    synonyms = {"enabled": "paused", "disabled": "paused", "retries": "on_failure"}

    description: str | None = None
    """A note for people."""
    tags: Tags = {}
    """Tags for each of its runs. The runs that those start get them too."""
    after: Name | None = None
    """A job whose success starts this one, and gives it its input.

    This one also gets its slot. Output that needs approval comes only once it has that, with any
    edit.
    """
    paused: bool = False
    """Skips its slots."""
    needs: Needs = ()
    """Variables, or tables of `policies/`, without which it stays off.

    `"A or B"` needs either, and `"oauth.work"` needs each `${NAME}` of that table. A job also needs
    what its steps, `env`, channels, hook, MCP servers, capsule and models do.
    """
    exact: bool = False
    """Exempts it from staggering."""
    imported: dict[str, str] | None = None
    """Where `duly import` found it."""

    when: Line | None = None
    """A shell line that skips the run by exiting with 1 and no output."""
    hydrate: Line | Annotated[dict[str, Line], Field(min_length=1)] | None = None
    """A shell line, or a table of sources, whose output the work gets. No output skips the run.

    So does a last line of `{"wakeAgent": false}`, and so do `[]`, `{}` and `null` if the work asks
    a model. In a table, a shell line's output is text unless it is a JSON list or table.
    """
    seen: Annotated[str, Field(min_length=1)] | Literal[True] | None = None
    """The field that identifies items, so that only new ones go on. `true` takes the whole item.

    The data is a JSON list, several pages of one, or JSON Lines. `"build.id"` looks inside an item,
    and an item with no id fails the run. Of several sources, each list is filtered by itself. It
    keeps 20,000 ids, and forgets first the oldest that are no longer listed.
    """
    remember: Annotated[int, Field(ge=0, le=20, strict=True)] = 0
    """How many of its last outputs its prompt gets. The most is 20.

    Silent outputs do not count. They share 56 kB, and a longer one is cut with a note.
    """
    flow: Name | None = None
    """The flow to run."""
    input: Any = None
    """The flow's input. A table names its arguments."""
    command: Line | None = None
    """The shell line to run. It gets `DULY_RUN`, `DULY_JOB`, `DULY_SLOT` and `DULY_STATE`.

    Its output is its stdout. If only people read that, other bytes than UTF-8 are shown as escapes,
    and past 16 MiB it is cut to 1 MiB. What the line leaves running in the background ends with the
    worker's process. `PATH` ends with duly's own folder.
    """
    stdin: str | None = None
    """Text for the command."""
    shell: Line = "/bin/sh"
    """The shell for its lines."""
    pipefail: bool | None = None
    """Fails a line when a command inside a pipe fails. It is on unless the job is imported.

    Debian's sh cannot tell, so bash runs a line that has a pipe. This does not reach into scripts,
    nor shells other than sh and bash.
    """
    user: Line | None = None
    """The Unix user that its shell lines must run as.

    A worker that is root becomes that user. Any other user's worker fails the run.
    """
    cwd: str | None = None
    """Its working folder, by default the workspace's root."""
    env: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, BeforeValidator(_as_text)]
    ] = {}
    """Variables for its shell lines. `${NAME}` is read on the worker, and stays out of the ledger."""
    inherit_env: bool = True
    """With `false`, its shell lines get only cron's few variables."""

    timeout: TimeLimit | None = None
    """The time limit of each attempt, by default 15 minutes or its tier's."""
    queue: Name | None = None
    """The queue for steps that name none."""
    lock: Template | None = None
    """A lock held for the whole run."""
    overlap: Overlap = "skip"
    """What a run does when the last is unfinished.

    This covers slots, and manual runs with equal input. It never drops an `after` or a flow's
    `.delay()`.
    """
    catch_up: CatchUp = "latest"
    """Which slots run after an outage.

    The others are recorded as missed. Waiting for a worker does not make a slot late.
    """
    max_late: TimeLimit | None = None
    """How late a slot may still run. By default there is no limit, except a day for `at`."""
    expect: TimeLimit | None = None
    """How long it may put nothing out before it is overdue."""
    keep: Keep = None
    """Overrides `keep` of `[retention]`."""
    on_failure: Name = "next"
    """A failure policy: `next`, `retry`, `review` or your own.

    With `review`, a job's failures share one item of the inbox. Approving it retries the latest
    slot, and each run that has input of its own.
    """
    harmless: bool = False
    """Says that its work changes nothing outside.

    A sample may then run it, and a crash may repeat a tool call.
    """

    @classmethod
    def parts(cls) -> Sequence[type[Self]]:
        return _plugins.items

    @classmethod
    @cache
    def kinds_of_work(cls) -> list[str]:
        added = (key for part in cls.parts() for key in part.work_keys)
        return list(dict.fromkeys([*JobPolicy.work_keys, *added]))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        kinds = self.kinds_of_work()
        if sum(bool(getattr(self, key)) for key in kinds) != 1:
            *others, last = (f"`{key}`" for key in kinds)
            raise ValueError(f"give it exactly one of {', '.join(others)} and {last}")
        if self.after and self.is_scheduled:
            raise ValueError("it has both `after` and a schedule. Keep one")
        if self.flow and self.cwd and not (self.when or self.hydrate or self.verify):
            raise ValueError("`cwd` is for commands; a flow's steps run in the workspace's root")
        if self.user and not self.command:
            raise ValueError("`user` is for a `command`; other work runs as the worker's user")
        if self.stdin is not None and (not self.command or self.hydrate):
            raise ValueError("`stdin` is for a `command` that has no `hydrate` to feed it")
        if self.seen and not (self.hydrate or self.after or self.trigger):
            raise ValueError("`seen` filters the data of `hydrate`, `after` or `on`, so give one")
        if self.remember and self.command:
            raise ValueError("`remember` is for a prompt. A command keeps its own in $DULY_STATE")
        return self

    @property
    def trigger(self) -> str | None:
        """Describe the plug-in's trigger that starts it, if one does."""
        keys = (x for part in self.parts() for x in part.trigger_keys.items())
        return next((words.format(x) for key, words in keys if (x := getattr(self, key))), None)

    def shell_options(self, *more: str) -> dict[str, object]:
        """Return the options of a `Command` that all of its shell lines share."""
        keys = {"shell", "user", "cwd", "env", "inherit_env", *more}
        pipefail = not self.imported if self.pipefail is None else self.pipefail
        return self.model_dump(include=keys, exclude_defaults=True) | {"pipefail": pipefail}

    @property
    def is_unattended(self) -> bool:
        """Whether its runs start by themselves, with no person present."""
        return bool(self.is_scheduled or self.after or self.trigger)

    def in_words(self) -> str:
        after = self.after and f"After {self.after} succeeds"
        return self.trigger or after or super().in_words()


_plugins = ExtensionPoint[Any]("settings", "JOB_OPTIONS", subclass_of=JobPolicy)
