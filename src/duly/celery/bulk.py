"""`delay_many()`: check every call, and only then record their runs, many to a request."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from duly import limits
from duly.celery import sending
from duly.celery.engine import Engine
from duly.celery.inputs import Call
from duly.errors import Conflict, InvalidValue
from duly.ledger import NewRun
from duly.ledger.runs import Submission, checked_id

Prepare = Callable[[Sequence[Any], Mapping[str, Any]], tuple[NewRun, sending.Headers]]


def calls_of(name: str, items: Iterable[object]) -> list[Call]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidValue(f'{name}.delay_many() takes a list, such as [{{"order": 1}}, ...].')
    given = list(islice(items, limits.BULK_RUNS.value + 1))
    limits.BULK_RUNS.check(len(given), f"The list for {name}")
    return [
        ((), x) if isinstance(x, Mapping) else (x if type(x) is tuple else (x,), {}) for x in given
    ]


def submit(
    engine: Engine, calls: list[Call], task_ids: Iterable[str] | None, prepare: Prepare
) -> list[str]:
    """Return the runs' ids, in the order of the calls."""
    prepared = []
    for index, call in enumerate(calls):
        with _naming(index):
            prepared.append(prepare(*call))
    ids = [None] * len(calls) if task_ids is None else _checked(engine, prepared, task_ids)
    runs = [
        sending.prepare(engine, x, y, headers)
        for (x, headers), y in zip(prepared, ids, strict=True)
    ]
    recorded = iter(engine.ledger.runs.submit_many([x for x in runs if isinstance(x, Submission)]))
    results = [run if isinstance(run, str) else next(recorded) for run in runs]
    started = [x for x in results if isinstance(x, str)]
    for index, error in enumerate(results):
        if isinstance(error, Exception):
            raise type(error)(
                f"Item {index} of {len(calls):,}: {error} At least {len(started):,} runs have "
                "started. With `task_ids`, the same call starts only the others."
            ) from error
    return started


def _checked(
    engine: Engine, prepared: list[tuple[NewRun, sending.Headers]], task_ids: Iterable[str]
) -> Sequence[str | None]:
    """Refuse ids that are wrong, or that belong to other runs."""
    given = [] if isinstance(task_ids, str) else list(islice(task_ids, len(prepared) + 1))
    if len(given) != len(prepared):
        raise InvalidValue(f"task_ids must have one id for each of the {len(prepared):,} items.")
    indexes: dict[str, int] = {}
    for index, run in enumerate(given):
        with _naming(index):
            if (first := indexes.setdefault(checked_id(run), index)) != index:
                raise InvalidValue(f"Item {first} has the id {run!r} too.")
    for index in sorted(map(indexes.__getitem__, engine.ledger.runs.taken(list(indexes)))):
        with _naming(index):
            engine.ledger.runs.compare(Submission(prepared[index][0], given[index]))
    return list(indexes)


@contextmanager
def _naming(index: int) -> Iterator[None]:
    try:
        yield
    except (InvalidValue, Conflict) as error:
        raise type(error)(f"Item {index}: {str(error).rstrip('.')}. Nothing was started.") from None
