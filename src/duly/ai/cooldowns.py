"""Once a provider refuses one worker, all stop calling it for a while. The ledger keeps a `Hold`."""

from duly.budgets.accounts import Hold
from duly.config.durations import in_words
from duly.secrets import storable

_DEFAULT_WAIT, _MIN_WAIT, _MAX_WAIT = 20.0, 1.0, 86_400.0  # seconds
# Each is a problem and its fix.
NO_QUOTA = ("its quota is used up", "Add credit or raise its limit")
BAD_KEY = ("it refuses the key", "Set a key that works and restart the workers")


def rate_limit(model: str, retry_after: float | None) -> Hold:
    wait = _DEFAULT_WAIT if retry_after is None else retry_after
    reason = f"waiting out the rate limit of {model}"
    return Hold(model, reason, min(max(wait, _MIN_WAIT), _MAX_WAIT))


def pause(name: str, cause: tuple[str, str], message: str, probe_every: float) -> Hold:
    """Pause a provider, or one of its models, until a probe gets an answer."""
    problem, fix = cause
    reason = f"{name} is paused, since {problem}"
    alert = (
        f"{reason}. {fix}; it is tried again every {in_words(probe_every)}, and its runs go on "
        f"when it answers. It said: {storable(message, 300)}"
    )
    return Hold(name, reason, probe_every, alert)
