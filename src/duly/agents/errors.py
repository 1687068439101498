"""How model work fails."""

from duly.errors import DulyError, Final


class BudgetExceeded(Final):
    """The next call could take a run, a job or the workspace past its budget."""


class ContextOverflow(Final):
    """A request is larger than its model can read."""


class ModelRefused(Final):
    """A call cannot be made as it is configured, or the provider will not take it."""


class ModelUnavailable(DulyError):
    """No model has answered, for a reason that may pass."""


class AgentFailed(DulyError):
    """An agent ran, and gave no usable answer."""
