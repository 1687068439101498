"""The errors that duly raises. Each message names the thing, the value and the fix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class DulyError(Exception):
    """The base of every error that duly raises on purpose."""

    exit_code = 1
    field: str | None = None  # the argument at fault, with dots for its parts, as in input.order

    def __init__(self, *args: object, field: str | None = None) -> None:
        super().__init__(*args)
        if field:
            self.field = field


class UsageError(DulyError):
    """Wrong usage or configuration: trying again cannot help."""

    exit_code = 2


class DefinitionError(UsageError, TypeError):
    """A step, flow or job cannot work as it is written."""

    path: Sequence[str] = ()  # the tables that lead to the option, and its own key

    def __init__(self, *args: object, option: str | None = None) -> None:
        super().__init__(*args, field=option)
        self.option = option  # the key at fault, for finding its line


class PluginError(UsageError):
    """An installed plug-in cannot be loaded, or clashes with another."""


class InvalidValue(UsageError, ValueError):
    """A value does not fit its annotation, cannot be stored, or is past a limit."""


class NotFound(UsageError, LookupError):
    """Nothing has that name or id."""


class Conflict(UsageError):
    """The id already belongs to a run of another flow, or with other input."""


class Stale(DulyError):
    """What a person was shown has been dealt with or has changed since, so nothing was done."""


class Forbidden(UsageError):
    """The caller's token does not allow that."""


class Unavailable(DulyError):
    """The ledger's server cannot be reached, or takes no writes for now."""


class Full(Unavailable):
    """The server's memory or disk is full. It finishes accepted runs, and takes no new ones."""


class HistoryUnavailable(Unavailable):
    """The database of finished runs is down, or is not one that this host can reach."""


class Migrating(Unavailable):
    """Another process is converting the ledger to a newer format."""


class LedgerFault(DulyError):
    """A run's records were damaged, so that the ledger could not go on with it."""


class Deadlock(DulyError):
    """A step waited for a lock whose holder was waiting for that step."""


class Nondeterminism(DulyError):
    """A function flow has made other calls in a replay than those that are recorded."""


class StateConflict(DulyError):
    """Two runs or steps changed one key of `current_run().state` at the same time."""


class StepExited(DulyError):
    """A step raised something that would end its caller's program, such as SystemExit."""


class Final(DulyError):
    """Another try would fail in the same way, so a job's `on_failure` gives it none."""


class Skip(Exception):
    """Raise it in a step to end the run as skipped, or inside `each` to leave one item out."""


@contextmanager
def blaming(field: str, kind: type[DulyError] = UsageError) -> Iterator[None]:
    """Have the block's errors of one kind name a field. One that they name already is a part of it."""
    try:
        yield
    except kind as error:
        error.field = f"{field}.{error.field}" if error.field else field
        raise


def format_error(error: Mapping[str, object]) -> str:
    """Put a recorded error on one line. The type is left out if it is just `Final`."""
    kind, message = error["type"], error["message"]
    return str(message) if kind == "Final" and message else f"{kind}: {message}".removesuffix(": ")


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that points from a wrong name to right ones."""
    names = sorted(choices)
    if nearest := get_close_matches(word.lower(), names, n=1):
        return f" Did you mean {nearest[0]!r}?"
    more = ", ..." if len(names) > 50 else ""
    return f" Choose from: {', '.join(names[:50])}{more}." if names else ""
