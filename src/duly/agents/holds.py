"""The holds that keep every worker from a model or a provider that has refused one of them."""

from duly.ledger.spend import Hold
from duly.policies.durations import in_words
from duly.secrets import storable

_UNTOLD_WAIT, _SHORTEST_WAIT, _LONGEST_WAIT = 20.0, 1.0, 86_400.0
NO_QUOTA = ("its quota is used up", "Add credit or raise its limit")
BAD_KEY = ("it refuses the key", "Set a key that works and restart the workers")


def rate_limit(model: str, retry_after: float | None) -> Hold:
    wait = _UNTOLD_WAIT if retry_after is None else retry_after
    reason = f"waiting out the rate limit of {model}"
    return Hold(model, reason, min(max(wait, _SHORTEST_WAIT), _LONGEST_WAIT))


def pause(provider: str, cause: tuple[str, str], said: str, probe_every: float) -> Hold:
    problem, fix = cause
    reason = f"{provider} is paused, since {problem}"
    alert = (
        f"{reason}. {fix}; it is tried again every {in_words(probe_every)}, and its runs go on "
        f"when it answers. It said: {storable(said, 300)}"
    )
    return Hold(provider, reason, probe_every, alert)
