"""Stops a model that repeats its tool calls, since every turn is paid for."""

import json
from collections.abc import Mapping

from duly.ai.errors import ModelRefused
from duly.secrets import storable

_WARN_AT, _STOP_AT = 2, 5  # calls in a row that only repeat earlier ones, and their results
_MAX_IDENTICAL = 20  # calls in a row with the same arguments, whatever their results


class LoopDetector:
    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._repeated = self._identical = 0
        self._last = ""

    def check(self, tool: str, arguments: Mapping[str, object], result: str) -> str | None:
        """Return a warning for the model, if one is due. Raise once it has ignored the warnings."""
        text = json.dumps(arguments, sort_keys=True, default=str)
        call, outcome = f"{tool} {text}", hash((tool, text, result))
        self._repeated = self._repeated + 1 if outcome in self._seen else 0
        self._identical = self._identical + 1 if call == self._last else 1
        self._seen.add(outcome)
        self._last = call
        if self._identical >= _MAX_IDENTICAL:
            raise ModelRefused(
                f"The model was stopped: it called {tool}({storable(text, 200)}) {_MAX_IDENTICAL} "
                "times in a row. If that is a poll, put the loop inside the tool."
            )
        if self._repeated >= _STOP_AT:
            raise ModelRefused(
                f"The model was stopped: {_STOP_AT} tool calls in a row only repeated earlier ones, "
                f"with the same results. The last was {tool}({storable(text, 200)}). Make the "
                "prompt say what to do when that does not help."
            )
        if self._repeated >= _WARN_AT:
            return (
                "You have made this call before, with the same result. Do something else, or "
                f"answer now. After {_STOP_AT - self._repeated} more such calls you will be stopped."
            )
        return None
