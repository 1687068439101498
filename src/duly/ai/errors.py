"""The errors of prompt jobs and `ask`."""

from duly.errors import DulyError, Final

SAY_NO_REPLY = "If it may have nothing to say, tell it in the prompt to answer NO_REPLY."


class ContextOverflow(Final):
    """A request is larger than its model can read."""


class ModelRefused(Final):
    """A call cannot be made as it is configured, or the provider will not take it."""


class ModelUnavailable(DulyError):
    """No model has answered, for a reason that may be temporary."""


class SearchRefused(Final):
    """The search engine cannot be used as it is configured."""


class AgentFailed(DulyError):
    """An agent ran, and gave no usable answer."""


PRIVATE_ERRORS = [AgentFailed, ContextOverflow, ModelRefused]  # they may quote a prompt or a reply
