"""User code that mypy must reject. Strict mypy reports an `ignore` that has no error to hide."""

from duly import adopt, current_run, each, flow, sleep, step


@step
def fetch(channel: str) -> list[str]:
    return [channel]


@step(bind=True)
async def score(self: object, title: str) -> float:
    return 1.0


fetch(5)  # type: ignore[arg-type]
fetch.delay(5)  # type: ignore[arg-type]
fetch.delay(chanel="news")  # type: ignore[call-arg]
fetch.delay_on_commit(5)  # type: ignore[arg-type]
fetch.si()  # type: ignore[call-arg]
fetch.apply_async(["news"], countdown="soon")  # type: ignore[arg-type]
score.delay("self", "title")  # type: ignore[call-arg]
unawaited: float = score("title")  # type: ignore[assignment]

step(time_limt=5)  # type: ignore[call-overload]
step(autoretry_for=OSError)  # type: ignore[call-overload]
flow("f", fetch.s(), overlap="never")  # type: ignore[call-overload]
flow("f", fetch.s(), corn="0 6 * * *")  # type: ignore[call-overload]
each(fetch.s(), errors="ignore")  # type: ignore[arg-type]
sleep([5])  # type: ignore[arg-type]

count: int = current_run().checkpoint("key", lambda: "text")  # type: ignore[assignment]

# These need celery-types.
titles: list[int] = current_run().result(fetch)  # type: ignore[arg-type]
flow("f", fetch)  # type: ignore[call-overload]
each([fetch.s()])  # type: ignore[arg-type]
adopt("proj")  # type: ignore[type-var]


@flow("titles")
def titles_of(channel: str) -> int:
    return fetch(channel)  # type: ignore[return-value]


titles_of.delay(5)  # type: ignore[arg-type]
